use std::fs;

use super::*;
use crate::record::Record;

/// Of `folder`, for a trainer that is not known. Each file is an image, or a table after `=` with `;` between its rows.
fn facts(files: &str, folder: &str) -> Result<ImageFacts> {
    let root = tempfile::tempdir()?;
    for file in files.split(' ') {
        let (name, content) = file.split_once('=').unwrap_or((file, "P5 1 1 255 a"));
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap())?;
        fs::write(path, content.replace(';', "\n"))?;
    }
    let request = DataRequest {
        place: DataPlace::Given(DataSource::Path(root.path().join(folder))),
        splits: Vec::new(),
        classes: None,
        class_map: None,
        folder_rule: FolderRule::Unknown,
        may_split_labels: true,
    };
    Ok(ImageReader { trainer: Record::EMPTY.trainer, run_folder: None, cache_bytes: 0 }.open(&request)?.1)
}

#[test]
fn only_a_name_calls_images_validation() {
    const KAGGLE: &str = "d/train_images/a.png d/train_images/b.png d/test_images/c.png d/train.csv=id,label;a,x;b,y";
    for (files, folder, expected) in [
        ("d/a/1.png d/b/1.png", "d", false),
        ("d/a/1.png d/train/1.png", "d", false),
        ("d/train/a/1.png d/train/b/1.png", "d", false),
        ("d/train/a/1.png d/train/b/1.png", "d/train", false),
        ("test/train/a/1.png test/train/b/1.png", "test", false),
        ("test/images/a/1.png test/images/b/1.png", "test/images", false),
        ("d/a.png d/b.png d/labels.csv=id,label;a,x;b,y", "d", false),
        (KAGGLE, "d", false),
        (&format!("{KAGGLE} d/val.csv=id,label;a,x;b,y"), "d", true),
        ("d/a.png d/b.png d/val.csv=id,label;a,x;b,y", "d", true),
        ("val/a.png val/b.png val/labels.csv=id,label;a,x;b,y", "val", true),
        ("d/val/a/1.png d/val/b/1.png", "d", true),
        ("valid_images/a/1.png valid_images/b/1.png", "valid_images", true),
        ("val/images/a/1.png val/images/b/1.png", "val/images", true),
    ] {
        assert_eq!(facts(files, folder).unwrap().is_called_validation, expected, "{folder} of {files}");
    }
}

#[test]
fn a_folder_is_ambiguous_if_a_loader_that_can_read_it_finds_other_images() {
    for (files, expected) in [
        ("val/a/1.png val/b/1.JPG val/b/notes.txt=x val/b/._1.png=x", Some("timm also reads b/._1.png")),
        ("val/a/1.png val/b/1.JPG val/b/notes.txt=x val/b/.DS_Store=x", None),
        ("val/a/1.webp val/b/1.tif", None),
        ("val/a/old/1.png val/a/new/1.png val/b/1.png", None),
        ("val/a/1.png val/b/1.png val/b/2.gif", Some("torchvision skips b/2.gif")),
        ("val/a/1.png val/b/1.png val/b/2.bmp", Some("timm skips b/2.bmp")),
        ("val/a/1.png val/b/1.png val/b/a/2.png", Some("timm gives another class to b/a/2.png")),
        ("val/a/1.png val/b/1.png val/b/.ipynb_checkpoints/1.png", Some("torchvision also reads b/.ipynb")),
    ] {
        let found = facts(files, "").unwrap().ambiguity;
        let is_expected = found.as_ref().zip(expected).is_some_and(|(found, expected)| found.contains(expected));
        assert!(is_expected || (found.is_none() && expected.is_none()), "{files}: {found:?}");
    }
}
