//! Where the images of a run come from.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DataSource {
    /// The built-in generated shapes.
    Synthetic,
    Noise(Noise),
    Path(PathBuf),
}

/// Random pixels in the place of a data set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Noise {
    pub images: usize,
    pub size: usize,
    pub classes: usize,
}

/// What a run was trained on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DataRecord {
    pub source: DataSource,
    pub small_copies: Option<PathBuf>,
    /// The share of each class held out, by the run's seed, where the data has no validation set.
    pub val_split: Option<f64>,
    pub classes: usize,
    pub train_images: usize,
    /// The shorter side of a typical image.
    pub image_size: usize,
    /// Of the training images; it does not depend on where they are stored.
    pub fingerprint: String,
}
