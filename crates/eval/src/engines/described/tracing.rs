//! Having Python trace a network at one size.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use dawnwatch_core::config::InputShape;
use dawnwatch_models::checkpoint::binding::Slots;
use serde_json::json;

use super::descriptions::ProvenGraph;
use super::probe::Probe;
use super::worker::Worker;

/// The older of PyTorch's exporters is several times as fast, so the newer is for what that cannot do.
const USES_DYNAMO: [bool; 2] = [false, true];

/// `start` gives a process that has built the network. The log explains why there is no graph, if there is none.
pub fn graph(
    name: &str,
    slots: &Slots,
    shape: InputShape,
    start: &mut dyn FnMut() -> Result<Worker>,
) -> Result<ProvenGraph> {
    let mut causes = Vec::new();
    for uses_dynamo in USES_DYNAMO {
        // A tracer can leave a network changed, and a crash leaves no process.
        let mut worker = start()?;
        let look = worker.ask(json!({"do": "look", "shape": shape.dims()}), Arc::default());
        look.map_err(|error| anyhow!("{name} fails at {} pixels: {error}", shape.size))?;
        match describe(worker, slots, shape, uses_dynamo) {
            Ok(proven) => return Ok(Some(Arc::new(proven))),
            Err(error) => causes.push(format!("{error:#}")),
        }
    }
    causes.dedup();
    log::warn!(
        "PyTorch will score {name}, because it cannot be described: {}",
        causes.join("; and by the newer exporter: ")
    );
    Ok(None)
}

fn describe(mut worker: Worker, slots: &Slots, shape: InputShape, uses_dynamo: bool) -> Result<(Vec<u8>, Probe)> {
    let answer = worker.ask(json!({"do": "describe", "shape": shape.dims(), "dynamo": uses_dynamo}), Arc::default())?;
    // The probe needs the memory.
    drop(worker);
    let probe: Probe = serde_json::from_value(answer.fields)?;
    probe.check(&answer.bytes, slots, shape.size)?;
    Ok((answer.bytes, probe))
}
