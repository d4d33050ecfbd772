//! One module for each trainer, with all that is particular to it. Each is written against that trainer's source.
//!
//! To support another, implement [`Trainer`] in a module here and add it to [`TRAINERS`].

mod accelerate;
pub mod classes;
pub mod dawnwatch;
pub mod hugging_face;
mod imagenet_example;
pub mod interface;
mod keras;
mod lightning;
pub mod logs;
pub mod metric_names;
pub mod metrics;
mod own_loop;
pub mod python_run;
pub mod tensorflow_tpu;
pub mod timm;
mod torchvision;
pub mod ultralytics;
pub mod unsupported;

use interface::Trainer;

/// The first that claims a checkpoint has it.
pub const TRAINERS: [&dyn Trainer; 12] = [
    &dawnwatch::Dawnwatch,
    &python_run::PythonRun,
    &python_run::Watched,
    &timm::Timm,
    &hugging_face::HuggingFace,
    &accelerate::Accelerate,
    &lightning::Lightning,
    &torchvision::Torchvision,
    &imagenet_example::ImagenetExample,
    &ultralytics::Ultralytics,
    &keras::Keras,
    &tensorflow_tpu::TensorflowTpu,
];

/// For a checkpoint that none of those claims.
pub const UNKNOWN: &dyn Trainer = &own_loop::OwnLoop;
