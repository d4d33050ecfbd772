//! Our TFLite interpreter as a classifier.

use anyhow::Result;

use crate::eval::classifier::{Batching, Classifier};
use crate::tflite::Interpreter;

impl Classifier for Interpreter {
    fn engine(&self) -> &'static str {
        "tflite"
    }

    fn classes(&self) -> usize {
        Interpreter::classes(self)
    }

    fn batching(&self) -> Batching {
        Batching { images: 4, workers: rayon::current_num_threads() }
    }

    fn logits(&self, pixels: Vec<f32>, _dims: [usize; 4]) -> Result<Vec<f32>> {
        self.run(pixels, &mut |_, _| {})
    }
}
