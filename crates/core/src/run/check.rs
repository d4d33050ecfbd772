//! What speaks for or against one score, besides the way it was made. Its serialised names are a stored format.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Check {
    /// `None` if the trainer has no number that should be the same.
    pub trainer: Option<Comparison>,
    pub label_order: LabelOrder,
}

/// A score beside the trainer's own validation of the same checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub accuracy: Agreement,
    /// `None` if either has no loss.
    pub loss: Option<Agreement>,
    /// The odds of these numbers under a preprocessing that is a little wrong, against those under the right one.
    pub odds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Agreement {
    Same,
    /// A trainer that computes in 16 bits may differ by this much.
    Close,
    Different,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LabelOrder {
    /// Each class's images go to its own output more than to any other.
    Fits,
    #[default]
    Unclear,
    /// Another pairing of outputs and classes scores far better.
    Other,
}

impl Check {
    pub fn accuracy(&self) -> Option<Agreement> {
        self.trainer.map(|comparison| comparison.accuracy)
    }
}
