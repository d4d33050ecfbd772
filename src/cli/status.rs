//! Exit statuses.

pub const SUCCESS: u8 = 0;
pub const FAILURE: u8 = 1;
pub const BAD_USAGE: u8 = 2;
/// Some checkpoint was unconfirmed or corrupt, or vanished.
pub const INCOMPLETE: u8 = 3;
pub const TIMED_OUT: u8 = 4;
/// A target, a bound or a baseline was not reached.
pub const MISSED: u8 = 5;

/// Flags that cannot work together, whatever the files hold. It gives [`BAD_USAGE`].
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

impl Usage {
    pub fn from_error(error: anyhow::Error) -> Self {
        Self(format!("{error:#}"))
    }
}
