//! Why a checkpoint got no score this time. The evaluator decides what follows from each reason.

use dawnwatch_models::checkpoint::FormatError;
use dawnwatch_models::checkpoint::weights::ReadError;

pub enum CheckpointError {
    /// It has been deleted since the listing.
    Gone,
    /// It is damaged, or its writer has not finished.
    Damaged(String),
    /// It is whole, but not something that can be scored.
    Unsuitable(String),
    /// The same, for a reason that the run's later checkpoints need not share.
    UnsuitableAlone(String),
    /// The files that describe it, such as `config.json`, have not been written yet.
    ConfigPending,
    /// `--eval_command` gave no score.
    CommandFailed(String),
    /// The storage failed. That may pass.
    StorageFailed(anyhow::Error),
    /// Trying again is not expected to help, so the evaluator exits.
    Fatal(anyhow::Error),
}

impl From<FormatError> for CheckpointError {
    fn from(error: FormatError) -> Self {
        match error {
            FormatError::Damaged(cause) => Self::Damaged(cause),
            FormatError::Unsuitable(cause) => Self::Unsuitable(cause),
        }
    }
}

impl From<ReadError> for CheckpointError {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Gone => Self::Gone,
            ReadError::Format(error) => error.into(),
            ReadError::Unreadable(error) => Self::StorageFailed(error),
        }
    }
}
