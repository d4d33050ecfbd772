//! Finding the file that a table's cell names.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use crate::classes::canonical;
use crate::files::{Listing, has_image_extension};
use crate::roles::Role;

/// A folder that names may be relative to.
#[derive(Clone)]
pub struct Base {
    pub folder: PathBuf,
    pub role: Option<Role>,
}

pub struct FoundImage {
    pub base: PathBuf,
    /// As the file system spells it.
    pub name: String,
    /// What the folders on its way say.
    pub role: Option<Role>,
}

/// A folder's images, sorted by the hash of their [`stem`]. A map would take twice the memory.
struct StemIndex(Vec<(u64, Box<str>)>);

pub struct Finder {
    bases: Vec<Base>,
    stems: HashMap<PathBuf, StemIndex>,
}

impl Finder {
    pub fn new(mut bases: Vec<Base>) -> Self {
        bases.sort_by_key(|base| base.role);
        Self { bases, stems: HashMap::new() }
    }

    /// `role` is that of the row or its table, and `own_folder` is the table's.
    pub fn find(&mut self, cell: &str, role: Option<Role>, own_folder: &Path) -> Option<FoundImage> {
        let cell = cell.replace('\\', "/");
        let name = cell.trim_start_matches("./");
        let bases = self.bases_for(role, own_folder);
        let is_exact = |base: &&Base| has_image_extension(Path::new(name)) && base.folder.join(name).is_file();
        let (base, name) = match bases.iter().find(is_exact) {
            Some(base) => (base, name.to_owned()),
            None => bases.iter().find_map(|base| Some((base, self.find_by_stem(&base.folder, name)?)))?,
        };
        let first_folder = name.split_once('/').and_then(|(folder, _)| Role::of(folder));
        Some(FoundImage { base: base.folder.clone(), role: base.role.or(first_folder), name })
    }

    /// Parts often number their images alike, so a name that is missing from one is not looked for in another.
    fn bases_for(&self, role: Option<Role>, own_folder: &Path) -> Vec<Base> {
        let has_folder = |role| self.bases.iter().any(|base| base.role == Some(role));
        let is_allowed = |base: &&Base| match (role, base.role) {
            (_, None) => true,
            (Some(role), Some(of_base)) if has_folder(role) => role == of_base,
            (_, Some(of_base)) => of_base != Role::Test || !has_folder(Role::Training),
        };
        let mut bases: Vec<Base> = self.bases.iter().filter(is_allowed).cloned().collect();
        bases.sort_by_key(|base| (base.folder != own_folder, role.is_some() && base.role != role));
        bases
    }

    /// Tables often leave the extension out, or have it in another letter case.
    fn find_by_stem(&mut self, base: &Path, name: &str) -> Option<String> {
        let (folders, file) = name.split_at(name.rfind('/').map_or(0, |slash| slash + 1));
        let folder = base.join(folders);
        if file.is_empty() || !(self.stems.contains_key(&folder) || folder.is_dir()) {
            return None;
        }
        let stems = self.stems.entry(folder).or_insert_with_key(|folder| StemIndex::of(folder));
        Some(format!("{folders}{}", stems.only_image(&stem(file))?))
    }
}

/// In lower case, and without an extension.
fn stem(file: &str) -> String {
    let without_extension = file.rsplit_once('.').filter(|_| has_image_extension(Path::new(file)));
    canonical(without_extension.map_or(file, |(stem, _)| stem)).to_lowercase()
}

impl StemIndex {
    fn of(folder: &Path) -> Self {
        let entry = |path: PathBuf| {
            let name = path.file_name()?.to_str().filter(|_| has_image_extension(&path))?;
            Some((xxh3_64(stem(name).as_bytes()), name.into()))
        };
        let files = Listing::of(folder).map(|listing| listing.files).unwrap_or_default();
        let mut images: Vec<_> = files.into_iter().filter_map(entry).collect();
        images.sort_unstable();
        Self(images)
    }

    /// `None` also if several have that stem.
    fn only_image(&self, wanted: &str) -> Option<&str> {
        let hash = xxh3_64(wanted.as_bytes());
        let from_first = &self.0[self.0.partition_point(|(other, _)| *other < hash)..];
        let of_hash = from_first.iter().take_while(|(other, _)| *other == hash);
        let mut names = of_hash.map(|(_, name)| &**name).filter(|name| stem(name) == wanted);
        names.next().filter(|_| names.next().is_none())
    }
}
