//! Measuring latency: one image at a time, with every core.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::Result;
use dawnwatch_core::config::InputShape;

use crate::classifier::{Batching, Classifier, ComputedBy};

/// Untimed images, which leave a GPU its time to compile and tune.
const WARM_UP_IMAGES: usize = 10;

pub struct TimedClassifier {
    classifier: Box<dyn Classifier>,
    is_on_the_cpu: bool,
    seconds: Mutex<Vec<f64>>,
}

impl TimedClassifier {
    pub fn warmed_up(classifier: Box<dyn Classifier>, shape: InputShape, is_on_the_cpu: bool) -> Result<Self> {
        let timed = Self { classifier, is_on_the_cpu, seconds: Mutex::default() };
        for _ in 0..WARM_UP_IMAGES {
            timed.logits(vec![0.0; shape.len()], shape.batch_dims(1))?;
        }
        Ok(Self { seconds: Mutex::default(), ..timed })
    }

    /// For each image, from its pixels in memory to its logits in memory.
    pub fn seconds(self) -> Vec<f64> {
        self.seconds.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Classifier for TimedClassifier {
    fn computed_by(&self) -> ComputedBy {
        self.classifier.computed_by()
    }

    fn classes(&self) -> usize {
        self.classifier.classes()
    }

    fn batching(&self) -> Batching {
        Batching { images: 1, workers: 1 }
    }

    fn logits(&self, pixels: Vec<f32>, dims: [usize; 4]) -> Result<Vec<f32>> {
        let began = Instant::now();
        // From inside the pool a kernel starts at once, instead of waking a thread and sleeping.
        let classify = || self.classifier.logits(pixels, dims);
        let logits = if self.is_on_the_cpu { rayon::scope(|_| classify()) } else { classify() };
        self.seconds.lock().unwrap_or_else(PoisonError::into_inner).push(began.elapsed().as_secs_f64());
        logits
    }
}
