//! What a name says of a file's or a folder's part in a data set.

use std::path::Path;

use crate::files::{VALIDATION_FOLDERS, lower_name};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Training,
    Validation,
    Test,
}

/// Words in the names of folders that hold images of any class.
const GENERIC_WORDS: [&str; 12] =
    ["images", "image", "imgs", "img", "data", "dataset", "photos", "pictures", "jpg", "jpeg", "png", "files"];

impl Role {
    /// `None` unless the words of `name` speak of exactly one role.
    pub fn of(name: &str) -> Option<Self> {
        let words = words(name);
        let mut roles = words.iter().filter_map(|word| Self::of_word(word));
        let first = roles.next()?;
        roles.all(|role| role == first).then_some(first)
    }

    pub fn of_path(path: &Path) -> Option<Self> {
        Self::of(&path.file_name()?.to_string_lossy())
    }

    /// By the folder's name, or that of what it links to. `val/images` is called what the folder above it is.
    pub fn of_folder(folder: &Path) -> Option<Self> {
        let of_part_above = |folder: &Path| {
            let part = folder.parent().filter(|_| is_wrapper(folder))?;
            // A whole project may be called `test` or `dev`.
            let is_part = lower_name(part).starts_with("val") || part.with_file_name("train").is_dir();
            Self::of_path(part).filter(|_| is_part)
        };
        let of_name = |folder: &Path| Self::of_part(folder).or_else(|| of_part_above(folder));
        of_name(folder).or_else(|| of_name(&folder.canonicalize().ok()?))
    }

    /// As [`Self::of_path`], but `test_project`, `eval_demo` and `dev` are more likely to hold a whole data set.
    pub fn of_part(path: &Path) -> Option<Self> {
        let words = words(&path.file_name()?.to_string_lossy());
        let last = words.iter().rfind(|word| !GENERIC_WORDS.contains(&word.as_str()) && *word != "set")?;
        let is_a_part = Self::of_word(last).is_some() && last != "dev";
        let is_plain = words.iter().any(|word| ["train", "val", "valid", "validation"].contains(&word.as_str()));
        Self::of_path(path).filter(|_| is_a_part || is_plain)
    }

    fn of_word(word: &str) -> Option<Self> {
        let stem = ["set", "data", "images", "labels"].iter().find_map(|suffix| word.strip_suffix(suffix));
        match stem.unwrap_or(word) {
            "train" | "training" | "trainval" => Some(Self::Training),
            "val" | "valid" | "validation" | "dev" | "eval" | "evaluation" => Some(Self::Validation),
            "test" | "testing" => Some(Self::Test),
            _ => None,
        }
    }
}

/// The runs of letters in a name, in lower case. A capital after a small letter begins another.
pub fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut follows_small_letter = false;
    for character in name.chars() {
        if follows_small_letter && character.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if character.is_alphabetic() { character } else { ' ' });
        follows_small_letter = character.is_lowercase();
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}

/// `name` is in lower case.
pub fn is_usual_part_name(name: &str) -> bool {
    ["train", "training"].iter().chain(&VALIDATION_FOLDERS).any(|usual| *usual == name)
}

/// Whether a folder's name, such as `images` or `val`, is not that of a class.
pub fn is_generic(folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    Role::of(&name).is_some() || words(&name).iter().any(|word| GENERIC_WORDS.contains(&word.as_str()))
}

/// Whether a folder that is alone in a part only wraps its images. A part may also have just one class.
pub fn is_wrapper(folder: &Path) -> bool {
    ["images", "imgs", "img", "data"].contains(&lower_name(folder).as_str())
}

const TABLE_EXTENSIONS: [&str; 4] = ["csv", "tsv", "txt", "jsonl"];
/// Words in the names of tables whose labels are guesses.
const OTHER_TABLES: [&str; 6] = ["submission", "prediction", "predictions", "preds", "readme", "slices"];

pub fn has_table_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.extension().is_some_and(|found| TABLE_EXTENSIONS.iter().any(|known| found.eq_ignore_ascii_case(known)))
        && !words(&name).iter().any(|word| OTHER_TABLES.contains(&word.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_is_not_taken_for_a_part() {
        for name in ["val", "test", "seg_test", "test_images", "test_set", "val_blurred", "ILSVRC2012_img_val", "eval"]
        {
            assert!(Role::of_part(Path::new(name)).is_some(), "{name}");
        }
        for name in ["test_project_photos", "eval_demo", "dev"] {
            assert_eq!(Role::of_part(Path::new(name)), None, "{name}");
        }
    }

    #[test]
    fn whole_words_give_the_role() {
        for (name, role) in [
            ("trainLabels.csv", Some(Role::Training)),
            ("seg_train", Some(Role::Training)),
            ("LOC_val_solution.csv", Some(Role::Validation)),
            ("imagenet1k-validation-07.tar", Some(Role::Validation)),
            ("val2017", Some(Role::Validation)),
            ("TESTSET", Some(Role::Test)),
            ("train_val_split.txt", None),
            ("valley", None),
            ("latest", None),
        ] {
            assert_eq!(Role::of(name), role, "{name}");
        }
    }
}
