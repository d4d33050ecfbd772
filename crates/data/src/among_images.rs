//! Whether a folder that is written to lies among a data set's images.

use std::path::{Path, PathBuf};

use crate::files::holds_images;
use crate::roles::is_generic;

/// ImageNet has a thousand, and a few tell as much.
const FOLDERS_LOOKED_AT: usize = 64;

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.is_dir()).take(FOLDERS_LOOKED_AT)
}

/// A project's folder may have several of plots, but it has the data's parts too.
fn is_folder_of_classes(folder: &Path) -> bool {
    let (parts, others): (Vec<_>, Vec<_>) = subfolders(folder).partition(|inner| is_generic(inner));
    let has_images = |part: &PathBuf| holds_images(part) || subfolders(part).any(|class| holds_images(&class));
    others.iter().filter(|class| holds_images(class)).nth(1).is_some() && !parts.iter().any(has_images)
}

/// The folder of classes in `data` that `folder` is, or is in. A folder made there would be one more class, or a part
/// of one. `folder` need not exist.
pub fn classes_around(folder: &Path, data: &Path) -> Option<PathBuf> {
    let data = data.canonicalize().ok()?;
    let nearest = std::path::absolute(folder).ok()?.ancestors().find_map(|above| above.canonicalize().ok())?;
    let mut within_data = nearest.ancestors().take_while(|above| above.starts_with(&data));
    within_data.find(|above| is_folder_of_classes(above)).map(Path::to_owned)
}
