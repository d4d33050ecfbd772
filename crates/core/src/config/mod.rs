//! Recipes, phases, steps and epochs: plain types.

mod choice;
mod goal;
mod hardware;
pub mod json;
mod layout;
mod model_name;
mod origin;
mod phases;
mod preprocessing;
mod rate;
mod recipe;
mod run_config;
pub mod text;
mod weight_set;

use std::path::PathBuf;

use anyhow::Context;

pub use choice::{Choice, write_name};
pub use goal::{Metric, Target};
pub use hardware::{DeviceChoice, FloatType, GpuSharing, Hardware, Kernels, Share, Strategy, Unsupported};
pub use layout::{BlockLayout, ConvLayout, Layout, MAX_BLOCKS, MAX_STAGES, ModelSpec, Place, stride_of};
pub use model_name::{Family, ModelName};
pub use origin::{Origin, Sourced};
pub use phases::{PhaseBoundary, PhaseList, Phases, parse_image_size};
pub use preprocessing::{Augmentation, Crop, Framing, Interpolation, LUMA, Normalization, Preprocessing, Tta};
pub use rate::{LearningRate, RateSchedule};
pub use recipe::{Optimizer, Recipe, RecipeName};
pub use run_config::{DataRecord, DataSource, Noise, Overrides, RunConfig};
pub use weight_set::WeightSet;

use crate::units::Step;

/// The most classes a model may have.
pub const MAX_CLASSES: usize = 100_000;

/// The step in which an epoch, perhaps fractional, begins.
pub fn step_at(epoch: f64, steps_per_epoch: f64) -> Step {
    // 0.29 × 100 is just under 29 in binary.
    Step((epoch * steps_per_epoch + 1e-7).floor() as u64)
}

/// A number to at most four decimals, without trailing zeros.
pub fn format_epoch(epoch: f64) -> String {
    format!("{epoch:.4}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Splits `a:b,c:d` into its pairs; `None` if it has another form.
fn pairs(text: &str) -> Option<Vec<(&str, &str)>> {
    let mut pairs = Vec::new();
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let (left, right) = item.split_once(':')?;
        pairs.push((left.trim(), right.trim()));
    }
    if pairs.is_empty() { None } else { Some(pairs) }
}

pub fn parse_non_negative(text: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| (0.0..=1e9).contains(number));
    number.ok_or_else(|| format!("`{text}` is not a number from 0 to 1e9"))
}

/// Where downloads are kept.
pub fn cache_folder() -> anyhow::Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(folder) = variable("DAWNWATCH_CACHE") {
        return Ok(folder);
    }
    let in_home = std::env::home_dir().map(|home| home.join(".cache"));
    let caches = variable("XDG_CACHE_HOME").or(in_home);
    Ok(caches.context("there is no home folder to keep downloads in; set DAWNWATCH_CACHE")?.join("dawnwatch"))
}
