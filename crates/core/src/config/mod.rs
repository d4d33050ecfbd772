//! Recipes, phases, steps and epochs: plain types.

mod cache;
mod choice;
mod data_source;
mod epochs;
mod framing;
mod hardware;
mod image_size;
mod input_shape;
pub mod json;
mod layout;
mod model_name;
mod numbers;
mod origin;
mod phases;
mod preprocessing;
mod rate;
mod recipe;
mod run_config;
pub mod text;
mod weight_set;

pub use cache::{cache_folder, cached_folder};
pub use choice::name_of;
pub use data_source::{DataRecord, DataSource, Noise};
pub(crate) use epochs::deserialize_epoch;
pub use epochs::{UNKNOWN_EPOCH, format_epoch, known_epoch, step_at};
pub use framing::{CROP_PCTS, Crop, Fit, Framing, Resizing};
pub use hardware::{DeviceChoice, FloatType, GpuSharing, Hardware, Kernels, Share, Strategy, Unsupported};
pub use image_size::ImageSize;
pub use input_shape::InputShape;
pub use layout::{BlockLayout, ConvLayout, Layout, MAX_BLOCKS, MAX_STAGES, ModelSpec, Place, stride_of};
pub use model_name::{Family, ModelName};
pub use numbers::parse_non_negative;
pub use origin::{Origin, Sourced};
pub use phases::{PhaseBoundary, PhaseList, Phases};
pub use preprocessing::{Augmentation, Interpolation, LUMA, Normalization, Preprocessing, Tta};
pub use rate::{LearningRate, RateSchedule};
pub use recipe::{Optimizer, Recipe, RecipeName};
pub use run_config::{Overrides, RunConfig};
pub use weight_set::WeightSet;

/// The most classes a model may have.
pub const MAX_CLASSES: usize = 100_000;
