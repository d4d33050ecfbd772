//! An adapter and its base model as one plain model, for an export. peft does the merging.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use dawnwatch_core::config::InputShape;
use dawnwatch_formats::onnx::ExternalFile;
use dawnwatch_models::checkpoint::NetworkRecipe;
use dawnwatch_models::checkpoint::binding::BoundWeights;
use dawnwatch_models::export;
use serde::Deserialize;
use serde_json::{Value, json};

use super::store::Contents;
use super::tracing;
use super::worker::{Blueprint, Worker};
use crate::settings::NetworkSettings;

#[derive(Deserialize)]
struct Merged {
    contents: Contents,
    config: Value,
}

pub fn merged(
    adapted: &Blueprint,
    settings: &NetworkSettings,
    weights: BoundWeights,
    shape: InputShape,
) -> Result<export::Described> {
    let (mut worker, _) = Worker::build(adapted, settings, "cpu")?;
    let request = json!({"do": "merge", "shape": shape.dims()});
    let answer = worker.ask(request, Arc::new(ExternalFile::of_tensors(weights.values).into_bytes()));
    let answer = answer.map_err(|error| anyhow!("cannot merge the adapter: {error}"))?;
    let Merged { contents: Contents { slots, .. }, config } =
        serde_json::from_value(answer.fields).context("Python's answer cannot be read")?;
    ensure!(answer.bytes.len() == size_of::<f32>() * slots.count(), "Python's answer is cut short");
    let mut rest = &answer.bytes[..];
    let bytes = slots.slots.iter().filter_map(|slot| rest.split_off(..size_of::<f32>() * slot.count()));
    let values = bytes.map(bytemuck::pod_collect_to_vec).collect();

    let plain = Blueprint { recipe: NetworkRecipe::HuggingFace { config }, shapes: Value::Null };
    let (name, mut worker) = (plain.recipe.to_string(), Some(worker));
    let mut start = || worker.take().map_or_else(|| Ok(Worker::build(&plain, settings, "cpu")?.0), Ok);
    let graph = tracing::graph(&name, &slots, shape, &mut start)?.map(|proven| proven.0[..].into());
    let weights = BoundWeights { values, unbound: Default::default(), weight_set: weights.weight_set };
    Ok(export::Described {
        name,
        recipe: Some(plain.recipe),
        is_built_for_a_size: false,
        slots: slots.slots,
        weights,
        graph,
    })
}
