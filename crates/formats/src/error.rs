//! Why a file cannot be read.

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    /// The file is broken, or is still being written.
    #[error("{0}")]
    Damaged(String),
    /// The file is complete, but holds something that cannot be used.
    #[error("{0}")]
    Unsuitable(String),
}

impl FormatError {
    pub fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string())
    }

    pub fn unsuitable(cause: impl ToString) -> Self {
        Self::Unsuitable(cause.to_string())
    }
}
