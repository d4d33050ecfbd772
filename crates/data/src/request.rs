//! What the trainer or the evaluator asks of a data set.

use anyhow::{Result, ensure};
use dawnwatch_core::config::DataSource;

use crate::classes::ClassList;
use crate::folder_rule::FolderRule;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Training,
    /// Leaves the training images unread. Every image of an unsplit folder is for validation, unless
    /// [`Request::val_split`] is given.
    Scoring,
}

/// Which data set to open, and how.
#[derive(Clone)]
pub struct Request<'a> {
    pub source: &'a DataSource,
    pub purpose: Purpose,
    pub classes: Option<&'a ClassList>,
    pub folder_rule: FolderRule,
    /// Whether a label such as `haze primary` may be a list of classes. Our own trainer takes it for one.
    pub may_split_labels: bool,
    /// `--num_label_classes`.
    pub class_count: Option<usize>,
    pub val_split: Option<f64>,
    /// Decides which images are held out for validation.
    pub seed: u64,
    /// `--cache_mb`, for the formats that are read whole.
    pub memory_bytes: usize,
}

impl Request<'_> {
    pub fn is_for_training(&self) -> bool {
        self.purpose == Purpose::Training
    }
}

/// What a data set's labels show about its number of classes.
#[derive(Clone, Copy)]
pub(super) enum ClassCount {
    Exactly(usize),
    /// The labels that were read may lack the last classes.
    AtLeast(usize),
}

impl ClassCount {
    fn allows(self, count: usize) -> bool {
        match self {
            Self::Exactly(needed) => count == needed,
            Self::AtLeast(needed) => count >= needed,
        }
    }
}

/// Class names for data whose labels are numbers: those of the request, or else the data's own, or else the numbers.
pub(super) fn classes_of_numeric_labels(
    request: &Request,
    own: Option<ClassList>,
    count: ClassCount,
) -> Result<Vec<String>> {
    let (ClassCount::Exactly(needed) | ClassCount::AtLeast(needed)) = count;
    let Some(list) = request.classes.cloned().or(own) else {
        let classes = request.class_count.filter(|&requested| count.allows(requested)).unwrap_or(needed);
        return Ok((0..classes).map(|label| label.to_string()).collect());
    };
    let ClassList { names, origin } = if list.names.len() > needed { list.without_title(&[]) } else { list };
    ensure!(
        count.allows(names.len()),
        "{origin} names {} classes, but the data has {needed}; write one name a line, without a title",
        names.len()
    );
    Ok(names)
}
