//! Whether the usual loaders read the same images from a folder, for a trainer whose own is not known.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::Path;

use super::tree::{FoundFile, Tree};
use crate::folder_rule::FolderRule;

/// The first difference from `images`, which are to be scored, and the remedy.
pub fn find(tree: &Tree, images: &[&FoundFile]) -> Option<String> {
    let ours: BTreeSet<(&OsStr, &Path)> = images.iter().map(|file| (file.top_folder(), &*file.path)).collect();
    let classes: BTreeSet<&OsStr> = ours.iter().map(|(class, _)| *class).collect();
    let difference = |rule: FolderRule| {
        let in_classes = tree.images(rule).into_iter().filter(|file| classes.contains(file.top_folder()));
        let theirs: BTreeSet<(&OsStr, &Path)> = in_classes.map(|file| (file.class(rule), &*file.path)).collect();
        // A network that was trained on other classes does not have as many outputs as we have classes.
        let has_other_classes = match rule {
            FolderRule::Keras => classes.iter().any(|class| class.as_encoded_bytes().starts_with(b".")),
            _ => rule.labels_by_own_folder() && BTreeSet::from_iter(theirs.iter().map(|(class, _)| *class)) != classes,
        };
        if has_other_classes {
            return None;
        }
        let (_, path) = ours.symmetric_difference(&theirs).next()?;
        let has = |images: &BTreeSet<(&OsStr, &Path)>| images.iter().any(|(_, other)| other == path);
        let verb = match (has(&ours), has(&theirs)) {
            (true, true) => "gives another class to",
            (true, false) => "skips",
            (false, _) => "also reads",
        };
        Some(format!(
            "The run does not say how its trainer lists images, and loaders differ here: {} {verb} {}. Move away the \
             files that the trainer did not read, and keep the others as PNG or JPEG files directly in their classes' \
             folders.",
            rule.loader_name(),
            path.display()
        ))
    };
    FolderRule::LIBRARIES.into_iter().filter(|&rule| tree.is_readable_by(rule)).find_map(difference)
}
