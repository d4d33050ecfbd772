//! A device's failures, which Burn reports when a result is read back.

use anyhow::{Context, Result};
use burn::tensor::Tensor;
use dawnwatch_models::device::DeviceFailure;

/// Burn's messages nest their causes, and may end with a backtrace.
const LINES_KEPT: usize = 8;

pub fn device_failure(message: &str) -> DeviceFailure {
    log::debug!("the device failed: {message}");
    let lines = message.lines().map(str::trim).filter(|line| !line.is_empty() && *line != "Caused by:");
    DeviceFailure(lines.take(LINES_KEPT).collect::<Vec<_>>().join(": "))
}

/// A tensor's values, in order, on the host.
pub fn read_back<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>> {
    let data = tensor.try_into_data().map_err(|error| device_failure(&error.to_string()));
    let data = data.context("cannot read a result back from the device")?;
    Ok(data.as_slice::<f32>().context("the device gave a result that is not f32")?.to_vec())
}
