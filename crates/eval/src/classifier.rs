//! What scoring needs of a model: logits for a batch of pixels. The implementations are in `engines`.

use anyhow::Result;
use dawnwatch_core::config::FloatType;

/// How a classifier wants the images divided.
#[derive(Clone, Copy)]
pub struct Batching {
    pub images: usize,
    /// Batches in flight at once, each on its own thread.
    pub workers: usize,
}

/// What computes the logits. Scores store this.
#[derive(Clone, Copy)]
pub struct ComputedBy {
    pub engine: &'static str,
    /// What its products are really computed in.
    pub dtype: FloatType,
    /// Whether its products in f32 may round their operands to TF32.
    pub has_tf32: bool,
}

impl ComputedBy {
    /// The engine of logits that the trainer computed itself, in a type that is not known.
    pub const TRAINER: &str = "trainer";
}

pub trait Classifier: Sync {
    fn computed_by(&self) -> ComputedBy;

    fn classes(&self) -> usize;

    fn batching(&self) -> Batching;

    /// Takes `[images, height, width, channels]`, and returns `[images, classes]`.
    fn logits(&self, pixels: Vec<f32>, dims: [usize; 4]) -> Result<Vec<f32>>;

    /// Also the input of its last layer, for each image. Where that is not at hand, the logits stand for it.
    fn logits_and_features(&self, pixels: Vec<f32>, dims: [usize; 4]) -> Result<[Vec<f32>; 2]> {
        let logits = self.logits(pixels, dims)?;
        Ok([logits.clone(), logits])
    }
}
