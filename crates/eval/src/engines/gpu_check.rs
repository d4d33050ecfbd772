//! Comparing a GPU's first batch with the CPU's before it is trusted. A faulty driver or kernel raises no error.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use dawnwatch_core::config::FloatType;
use dawnwatch_models::device::DeviceFailure;

use crate::classifier::ComputedBy;

/// Copies share the outcome, so it holds for later checkpoints too.
#[derive(Clone, Default)]
pub struct GpuCheck {
    has_passed: Arc<AtomicBool>,
}

/// How far rounding may take an output, as a share of the largest.
fn tolerance(computed_by: ComputedBy) -> f32 {
    match computed_by.dtype {
        FloatType::Fp32 if computed_by.has_tf32 => 0.02,
        FloatType::Fp32 => 0.002,
        FloatType::Fp16 => 0.05,
        FloatType::Bf16 => 0.15,
    }
}

impl GpuCheck {
    pub fn has_passed(&self) -> bool {
        self.has_passed.load(Ordering::Relaxed)
    }

    /// `outputs` are the GPU's for these pixels, and `on_cpu` computes the same.
    pub fn check(
        &self,
        pixels: &[f32],
        outputs: &[f32],
        computed_by: ComputedBy,
        on_cpu: impl FnOnce() -> Result<Vec<f32>>,
    ) -> Result<()> {
        // The blank image that finds a network's shape proves little.
        if self.has_passed() || pixels.iter().all(|&value| value == 0.0) {
            return Ok(());
        }
        let expected = on_cpu()?;
        let pairs = || expected.iter().zip(outputs).filter(|(expected, _)| expected.is_finite());
        let largest = pairs().map(|(expected, _)| expected.abs()).fold(f32::MIN_POSITIVE, f32::max);
        let is_close =
            |(expected, found): &(&f32, &f32)| (*expected - *found).abs() <= tolerance(computed_by) * largest;
        let first_wrong =
            pairs().find(|pair| !is_close(pair)).map(|(expected, found)| format!("{found} for {expected}"));
        ensure!(
            first_wrong.is_none() && expected.len() == outputs.len(),
            DeviceFailure(format!(
                "the GPU's first batch differs from the CPU's ({}), so its scores cannot be trusted. Give --device cpu, \
                 or try another driver or --dtype",
                first_wrong.as_deref().unwrap_or("in its length")
            ))
        );
        // Weights that have diverged prove nothing either.
        self.has_passed.fetch_or(pairs().next().is_some(), Ordering::Relaxed);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_core::config::{ImageSize, InputShape};
    use dawnwatch_formats::onnx::{self, Axis, ValueInfo};
    use dawnwatch_graph::{Network, Plan, Precision, Weights};
    use dawnwatch_models::device::{Backend, Device, LoadedNetwork};

    use super::*;
    use crate::classifier::Classifier;
    use crate::engines::{Onnx, Planner};

    /// Our kernels, with the last output of each batch multiplied by a factor.
    struct FakeGpu(f32);
    struct Loaded(Network, f32);

    impl Backend for FakeGpu {
        fn load(&self, plan: Arc<Plan>, weights: Weights, _dtype: FloatType) -> Box<dyn LoadedNetwork> {
            Box::new(Loaded(Network::new(plan, weights, Precision::F32), self.0))
        }

        fn release_memory(&self) {}
    }

    impl LoadedNetwork for Loaded {
        fn run(&self, input: Vec<f32>) -> Result<Vec<f32>> {
            let mut outputs = self.0.run(&input);
            *outputs.last_mut().unwrap() *= self.1;
            Ok(outputs)
        }
    }

    /// Whether a blank batch gets through, and then a real one.
    fn passes(factor: f32, dtype: FloatType) -> [bool; 2] {
        let backend = Some(Arc::new(FakeGpu(factor)) as Arc<dyn Backend>);
        let device = Device { dtype, has_tf32: false, gpu: Some("a fake".into()), backend };
        let shape = InputShape::rgb(ImageSize::square(4));
        let axes = vec![Axis::named("batch"), Axis::with_extent(3), Axis::with_extent(4), Axis::with_extent(4)];
        let mut graph = onnx::Graph::new("test", ValueInfo::floats("x", axes), ValueInfo::floats("y", Vec::new()));
        graph.add_node("GlobalAveragePool", vec!["x".into()], Vec::new(), "y".into());
        let model = Onnx::with_weights(&onnx::Model::new(graph, 8, 18).to_bytes(), Vec::new(), 3).unwrap();
        let classifier = model.into_classifier(&mut Planner::new(&device, 4), shape).unwrap();
        [0.0, 1.0].map(|value| classifier.logits(vec![value; 3 * shape.len()], shape.batch_dims(3)).is_ok())
    }

    #[test]
    fn a_gpu_is_trusted_only_as_far_as_rounding_explains() {
        assert_eq!(passes(1.0001, FloatType::Fp32), [true, true]);
        assert_eq!(passes(1.02, FloatType::Fp32), [true, false]);
        assert_eq!(passes(1.02, FloatType::Bf16), [true, true]);
        assert_eq!(passes(f32::NAN, FloatType::Bf16), [true, false]);
    }
}
