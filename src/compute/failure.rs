//! A failure of a device, which is no fault of what it was given.

/// Burn's messages nest their causes, and may end with a backtrace.
const LINES_KEPT: usize = 8;

/// Lack of memory is the usual cause. Burn does not always say so: after a failed allocation, wgpu reports only that
/// the buffer is missing.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceFailure(pub String);

impl DeviceFailure {
    pub fn from_burn(message: &str) -> Self {
        log::debug!("the device failed: {message}");
        let lines = message.lines().map(str::trim).filter(|line| !line.is_empty() && *line != "Caused by:");
        Self(lines.take(LINES_KEPT).collect::<Vec<_>>().join(": "))
    }
}
