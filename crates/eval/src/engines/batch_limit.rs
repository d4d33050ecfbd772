//! Halving the batch when a GPU runs out of memory, as it may beside the trainer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use dawnwatch_models::device::DeviceFailure;

/// The most images that the device is given at once. Copies share it, so it holds for later checkpoints too.
#[derive(Clone)]
pub struct BatchLimit(Arc<AtomicUsize>);

impl Default for BatchLimit {
    fn default() -> Self {
        Self(Arc::new(usize::MAX.into()))
    }
}

/// The least that a network takes at once.
#[derive(Clone, Copy)]
pub struct Item {
    pub images: usize,
    pub floats: usize,
}

impl BatchLimit {
    /// The outputs of `run` for all the items in `pixels`, in as many parts as the memory needs.
    pub fn run(&self, mut pixels: &[f32], item: Item, run: impl Fn(&[f32]) -> Result<Vec<f32>>) -> Result<Vec<f32>> {
        let mut outputs = Vec::new();
        while !pixels.is_empty() {
            let items = (self.0.load(Ordering::Relaxed) / item.images).clamp(1, pixels.len() / item.floats);
            let (part, rest) = pixels.split_at(items * item.floats);
            match run(part) {
                Ok(values) => {
                    outputs.extend(values);
                    pixels = rest;
                }
                Err(error) if !error.is::<DeviceFailure>() => return Err(error),
                Err(_) if items > 1 => self.lower_to(items.div_ceil(2) * item.images),
                Err(error) => {
                    return Err(error.context(
                        "the device fails on even the smallest batch, and may be full (name another in --device, or \
                         give --device cpu)",
                    ));
                }
            }
        }
        Ok(outputs)
    }

    fn lower_to(&self, images: usize) {
        if self.0.fetch_min(images, Ordering::Relaxed) > images {
            log::warn!("the device seems to be out of memory, so scoring goes on in batches of {images}");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use anyhow::{anyhow, ensure};
    use proptest::prelude::*;

    use super::*;

    fn no_memory() -> DeviceFailure {
        DeviceFailure("out of device memory allocating 64 bytes".into())
    }

    proptest! {
        #![proptest_config(dawnwatch_testing::seeded(100))]

        #[test]
        fn every_item_is_run_once_and_the_limit_is_remembered(items in 1..70usize, room in 1..70usize, images in 1..4usize) {
            let item = Item { images, floats: 2 * images };
            let pixels: Vec<_> = (0..items * item.floats).map(|index| index as f32).collect();
            let failures = Cell::new(0);
            let device = |part: &[f32]| {
                let fits = part.len() <= room * item.floats;
                failures.set(failures.get() + u32::from(!fits));
                ensure!(fits, no_memory());
                Ok(part.to_vec())
            };
            let limit = BatchLimit::default();
            prop_assert_eq!(&limit.run(&pixels, item, device).unwrap(), &pixels);
            prop_assert!(failures.take() <= items.next_power_of_two().ilog2());
            prop_assert_eq!(&limit.clone().run(&pixels, item, device).unwrap(), &pixels);
            prop_assert_eq!(failures.get(), 0);
        }
    }

    #[test]
    fn other_failures_and_a_full_device_are_errors() {
        let run = |failure: fn() -> anyhow::Error| {
            let outcome = BatchLimit::default().run(&[0.0; 8], Item { images: 1, floats: 1 }, |_| Err(failure()));
            outcome.unwrap_err()
        };
        assert_eq!(run(|| anyhow!("Python has ended")).to_string(), "Python has ended");
        let full = run(|| no_memory().into());
        assert!(full.to_string().contains("--device cpu") && full.is::<DeviceFailure>());
    }
}
