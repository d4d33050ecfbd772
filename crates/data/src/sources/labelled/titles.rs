//! What a column's title says that it holds. Each list is in order of preference.

use dawnwatch_core::table::key;

const NAMES: [&str; 14] = [
    "filename",
    "filepath",
    "imagepath",
    "imagename",
    "file",
    "path",
    "image",
    "imageid",
    "img",
    "imgname",
    "imgid",
    "idcode",
    "name",
    "id",
];
const LABELS: [&str; 20] = [
    "label",
    "labels",
    "finelabel",
    "class",
    "target",
    "classname",
    "labelname",
    "category",
    "classid",
    "labelid",
    "categoryid",
    "cls",
    "breed",
    "species",
    "diagnosis",
    "synset",
    "wnid",
    "noisylabels0",
    "findinglabels",
    LABELS_AND_BOXES,
];
/// In ImageNet's tables on Kaggle, each label is followed by the corners of a box.
pub const LABELS_AND_BOXES: &str = "predictionstring";
const SPLITS: [&str; 6] = ["split", "subset", "set", "dataset", "partition", "phase"];
const VALIDATION_MARKS: [&str; 3] = ["isvalid", "isval", "isvalidation"];
/// Never taken for labels, even where a table has no other column. pandas writes its index with no title.
const OTHERS: [&str; 9] = ["", "unnamed0", "index", "text", "caption", "slice", "fold", "url", "size"];

fn rank(title: &str, known: &[&str]) -> Option<usize> {
    let key = key(title);
    known.iter().position(|known| *known == key)
}

pub fn name_rank(title: &str) -> Option<usize> {
    rank(title, &NAMES)
}

pub fn label_rank(title: &str) -> Option<usize> {
    rank(title, &LABELS)
}

pub fn is_split(title: &str) -> bool {
    rank(title, &SPLITS).is_some()
}

pub fn is_validation_mark(title: &str) -> bool {
    rank(title, &VALIDATION_MARKS).is_some()
}

pub fn could_be_labels(title: &str) -> bool {
    !is_split(title) && !is_validation_mark(title) && rank(title, &OTHERS).is_none()
}
