//! The model directory: all that the trainer and the evaluator share.

pub mod averaging;
pub mod basis;
pub mod check;
pub mod clock;
pub mod conditions;
pub mod edits;
pub mod eval_folder;
pub mod events;
pub mod gaps;
pub mod hyperparameters;
pub mod image_place;
pub mod journal;
pub mod lineage;
pub mod logits;
pub mod metrics_table;
pub mod mistakes;
pub mod names;
mod npz;
pub mod overlap;
pub mod pickles;
pub mod private;
pub mod results;
pub mod run_file;
pub mod score;
pub mod shared_table;
pub mod table_file;
pub mod tally;
pub mod validation_set;
pub(crate) mod versioned;
pub mod watched;

pub use versioned::{JsonError, MAX_JSON_BYTES, parse_versioned, versioned};
