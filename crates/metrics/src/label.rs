//! What an image is.

use serde::{Deserialize, Serialize};

/// The probability from which a class counts as predicted in a multi-label run, unless its trainer has another.
pub const USUAL_THRESHOLD: f64 = 0.5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Problem {
    #[default]
    SingleLabel,
    MultiLabel,
}

impl Problem {
    pub fn is_single_label(&self) -> bool {
        *self == Self::SingleLabel
    }

    pub fn of<'a>(labels: impl IntoIterator<Item = &'a Label>) -> Self {
        let has_set = labels.into_iter().any(|label| matches!(label, Label::Several(_)));
        if has_set { Self::MultiLabel } else { Self::SingleLabel }
    }
}

/// It is stored as a number, or as a list.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Label {
    One(usize),
    /// Any number of classes, in rising order.
    Several(Vec<usize>),
}

impl Label {
    pub fn classes(&self) -> &[usize] {
        match self {
            Self::One(class) => std::slice::from_ref(class),
            Self::Several(classes) => classes,
        }
    }

    pub fn into_set(self) -> Self {
        match self {
            Self::One(class) => Self::Several(vec![class]),
            set => set,
        }
    }
}
