//! Training batches, made ahead on other threads. A batch depends only on the seed and its step,
//! so a resumed run sees the batches that an uninterrupted one would.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::{DataSource, RunConfig};
use dawnwatch_core::progress::EVERY_RANK;
use dawnwatch_core::units::Step;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::augment::{Randomness, training_view};
use super::cache::Cache;
use super::images::{Example, ReadError, SharedImages};

const BATCHES_AHEAD: usize = 1;
/// One training image in this many may be undecodable; a smaller data set may have one.
const BAD_IMAGE_RATIO: usize = 100;

#[derive(Clone)]
pub struct Batch {
    /// The side of each image, in pixels.
    pub size: usize,
    /// `[images, size, size, 3]`.
    pub pixels: Vec<f32>,
    pub labels: Vec<usize>,
}

impl Batch {
    /// Removes and returns the images from `at` on.
    pub fn split_off(&mut self, at: usize) -> Self {
        let size = self.size;
        Self { size, pixels: self.pixels.split_off(at * size * size * 3), labels: self.labels.split_off(at) }
    }
}

pub struct Loader<T> {
    batches: Receiver<Result<T>>,
}

pub struct LoaderInput {
    pub config: RunConfig,
    pub images: SharedImages,
    pub small_copies: Option<SharedImages>,
    pub cache_bytes: usize,
    /// The first batch is the one that follows this step.
    pub steps_taken: Step,
    /// Of each batch, only these images are made.
    pub rows: Range<usize>,
}

impl<T: Send + 'static> Loader<T> {
    /// The threads end when the loader is dropped. `deliver` runs on one of them too, so that a copy to a device
    /// overlaps the step before.
    pub fn start(input: LoaderInput, deliver: impl Fn(Batch, &RunConfig) -> T + Send + 'static) -> Result<Self> {
        let LoaderInput { config, images, small_copies, cache_bytes, steps_taken, rows } = input;
        let (sender, batches) = sync_channel(BATCHES_AHEAD);
        // A pool of its own: in the kernels' pool a long decode would hold up a training step.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build()?;
        std::thread::spawn(move || {
            let mut maker = BatchMaker::new(images.clone(), cache_bytes, rows.clone());
            for step in (steps_taken.0..config.total_steps.0).map(Step) {
                let size = config.phases.size_after(step);
                let wanted = match &small_copies {
                    Some(small_copies) if config.phases.takes_small_copies(size) => small_copies,
                    _ => &images,
                };
                if !Arc::ptr_eq(&maker.images, wanted) {
                    maker = BatchMaker::new(wanted.clone(), cache_bytes, rows.clone());
                }
                let batch = pool.install(|| maker.batch(&config, step));
                if sender.send(batch.map(|batch| deliver(batch, &config))).is_err() {
                    return;
                }
            }
        });
        Ok(Self { batches })
    }

    pub fn next(&self) -> Result<T> {
        self.batches.recv().context("the image loader stopped")?
    }
}

/// In place of an epoch or a position, for random numbers that do not depend on it.
const ANY: u64 = u64::MAX;

/// Random numbers that depend on nothing but the arguments.
fn generator(seed: u64, epoch: u64, position: u64) -> Pcg64Mcg {
    let key = [epoch.to_le_bytes(), position.to_le_bytes()];
    Pcg64Mcg::seed_from_u64(xxh3_64_with_seed(key.as_flattened(), seed))
}

/// Makes the batches of one set of images.
struct BatchMaker {
    images: SharedImages,
    /// The part of each batch that this process trains on.
    rows: Range<usize>,
    decoded: Cache<Example>,
    bad_images: Mutex<BTreeSet<usize>>,
    /// The epoch that `order` is for.
    epoch: Option<u64>,
    /// The images' indices, shuffled.
    order: Vec<usize>,
    /// With noise as data, one batch is repeated for as long as the size stays.
    noise_batch: Option<Batch>,
}

impl BatchMaker {
    fn new(images: SharedImages, cache_bytes: usize, rows: Range<usize>) -> Self {
        let cache_bytes = if images.is_decoded() { 0 } else { cache_bytes };
        Self {
            decoded: Cache::new(images.len(), cache_bytes),
            images,
            rows,
            bad_images: Mutex::default(),
            epoch: None,
            order: Vec::new(),
            noise_batch: None,
        }
    }

    fn batch(&mut self, config: &RunConfig, step: Step) -> Result<Batch> {
        let size = config.phases.size_after(step);
        if !matches!(config.data.source, DataSource::Noise(_)) {
            return self.assemble(config, step, size);
        }
        if let Some(batch) = &self.noise_batch
            && batch.size == size
        {
            return Ok(batch.clone());
        }
        let batch = self.assemble(config, Step(0), size)?;
        self.noise_batch = Some(batch.clone());
        Ok(batch)
    }

    fn assemble(&mut self, config: &RunConfig, step: Step, size: usize) -> Result<Batch> {
        let epoch = step.0 / config.steps_per_epoch;
        if self.epoch != Some(epoch) {
            self.epoch = Some(epoch);
            self.order = (0..self.images.len()).collect();
            self.order.shuffle(&mut generator(config.seed, epoch, ANY));
        }
        let first_position = (step.0 % config.steps_per_epoch) as usize * config.batch_size + self.rows.start;
        let image_len = size * size * 3;
        let mut pixels = vec![0.0; self.rows.len() * image_len];
        let mut labels = vec![0; self.rows.len()];
        let rows = pixels.par_chunks_mut(image_len).zip(&mut labels).enumerate();
        rows.try_for_each(|(row, (output, label))| {
            let position = first_position + row;
            let example = self.example_at(position, config.preprocessing.exif_transpose)?;
            let randomness = self.randomness(config.seed, epoch, position);
            training_view(&example.image, config.augmentation, &config.preprocessing, size, randomness, output);
            *label = example.label;
            anyhow::Ok(())
        })?;
        Ok(Batch { size, pixels, labels })
    }

    fn randomness(&self, seed: u64, epoch: u64, position: usize) -> Randomness {
        // Each image is mirrored in either the even or the odd epochs, so that half of every batch is.
        let mirrors_in_even_epochs: bool = generator(seed, ANY, self.order[position] as u64).random();
        Randomness {
            random: generator(seed, epoch, position as u64),
            is_mirrored_turn: mirrors_in_even_epochs == epoch.is_multiple_of(2),
        }
    }

    /// The image at `position` in this epoch's order or, if that is bad, the next sound one.
    fn example_at(&self, position: usize, exif_transpose: bool) -> Result<Arc<Example>> {
        let (before, after) = self.order.split_at(position);
        for &index in after.iter().chain(before) {
            let load = || {
                let example = self.images.read(index, exif_transpose)?;
                let bytes = example.image.len();
                Ok((example, bytes))
            };
            match self.decoded.get_or_load(index, load) {
                Ok(example) => return Ok(example),
                Err(ReadError::Failed(error)) => return Err(error),
                Err(bad_image) => self.note_bad_image(index, &bad_image)?,
            }
        }
        bail!("no training image can be decoded; check --data_dir")
    }

    /// Warns once for each image, and fails when there are too many.
    fn note_bad_image(&self, index: usize, error: &ReadError) -> Result<()> {
        let mut bad = self.bad_images.lock().unwrap_or_else(PoisonError::into_inner);
        let allowed = (self.images.len() / BAD_IMAGE_RATIO).max(1);
        if bad.insert(index) {
            log::warn!(target: EVERY_RANK, "skipping a training image: {error}");
        }
        ensure!(
            bad.len() <= allowed,
            "more than {allowed} of the {} training images cannot be decoded (the limit is 1%); replace or \
             remove the files named above",
            self.images.len()
        );
        Ok(())
    }
}
