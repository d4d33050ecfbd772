//! Burn's reports of a device's failure, made short.

use dawnwatch_models::device::DeviceFailure;

/// Burn's messages nest their causes, and may end with a backtrace.
const LINES_KEPT: usize = 8;

pub fn device_failure(message: &str) -> DeviceFailure {
    log::debug!("the device failed: {message}");
    let lines = message.lines().map(str::trim).filter(|line| !line.is_empty() && *line != "Caused by:");
    DeviceFailure(lines.take(LINES_KEPT).collect::<Vec<_>>().join(": "))
}
