//! Finding the file that a table's cell names.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::data::classes::canonical;
use crate::data::files::{Listing, has_image_extension};
use crate::data::sources::labelled::roles::Role;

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

/// A folder's images, by their names in lower case and without an extension. `None` where several have one name.
type Stems = HashMap<Box<str>, Option<Box<str>>>;

pub struct Finder {
    bases: Vec<Base>,
    stems: HashMap<PathBuf, Stems>,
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
        let stems = self.stems.entry(folder).or_insert_with_key(|folder| list_stems(folder));
        let found = stems.get(stem(file).as_str())?.as_ref()?;
        Some(format!("{folders}{found}"))
    }
}

fn stem(file: &str) -> String {
    let without_extension = file.rsplit_once('.').filter(|_| has_image_extension(Path::new(file)));
    canonical(without_extension.map_or(file, |(stem, _)| stem)).to_lowercase()
}

fn list_stems(folder: &Path) -> Stems {
    let mut stems = Stems::new();
    for path in Listing::of(folder).map(|listing| listing.files).unwrap_or_default() {
        if let Some(name) = path.file_name().and_then(|name| name.to_str()).filter(|_| has_image_extension(&path)) {
            stems.entry(stem(name).into()).and_modify(|one| *one = None).or_insert_with(|| Some(name.into()));
        }
    }
    stems
}
