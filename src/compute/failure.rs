//! A failure of a device, which is no fault of what it was given.

/// How Burn's backends and their drivers say it, in lower case.
const WORDS_FOR_NO_MEMORY: [&str; 5] =
    ["out of memory", "out-of-memory", "out_of_memory", "out of device memory", "can't allocate buffer"];
/// Burn's messages nest their causes, and may end with a backtrace.
const LINES_KEPT: usize = 8;

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct DeviceFailure {
    pub cause: String,
    pub is_out_of_memory: bool,
}

impl DeviceFailure {
    /// Burn's errors have no kind for memory, only words.
    pub fn from_burn(message: &str) -> Self {
        log::debug!("the device failed: {message}");
        let lower = message.to_lowercase();
        let lines = message.lines().map(str::trim).filter(|line| !line.is_empty() && *line != "Caused by:");
        Self {
            cause: lines.take(LINES_KEPT).collect::<Vec<_>>().join(": "),
            is_out_of_memory: WORDS_FOR_NO_MEMORY.iter().any(|words| lower.contains(words)),
        }
    }
}
