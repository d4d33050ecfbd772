//! Training batches, made ahead on other threads. A batch depends only on the seed and its step,
//! so a resumed run sees the batches that an uninterrupted one would.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::augment::{Chance, training_view};
use super::{Cache, Example, ReadError, SharedImages};
use crate::config::{DataSource, RunConfig};
use crate::progress::EVERY_RANK;

const BATCHES_AHEAD: usize = 1;
/// One training image in this many may be undecodable; a smaller data set may have one.
const BAD_IMAGE_RATIO: usize = 100;

#[derive(Clone)]
pub struct Batch {
    pub size: usize,
    /// `[images, size, size, 3]`.
    pub pixels: Vec<f32>,
    pub labels: Vec<usize>,
}

impl Batch {
    /// Takes the images from `at` on.
    pub fn split_off(&mut self, at: usize) -> Self {
        let size = self.size;
        Self { size, pixels: self.pixels.split_off(at * size * size * 3), labels: self.labels.split_off(at) }
    }
}

pub struct Loader<T> {
    batches: Receiver<Result<T>>,
}

impl<T: Send + 'static> Loader<T> {
    /// Starts on the batch that follows `steps_taken`. The threads end when the loader is dropped.
    /// `deliver` runs on one of them too, so that a copy to a device overlaps the step before.
    /// Of each batch, only the images at `rows` are made.
    pub fn start(
        config: RunConfig,
        (images, small_copies): (SharedImages, Option<SharedImages>),
        cache_bytes: usize,
        (steps_taken, rows): (u64, Range<usize>),
        deliver: impl Fn(Batch, &RunConfig) -> T + Send + 'static,
    ) -> Result<Self> {
        let (sender, batches) = sync_channel(BATCHES_AHEAD);
        // A pool of its own: in the kernels' pool a long decode would hold up a training step.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build()?;
        std::thread::spawn(move || {
            let mut current: Option<Source> = None;
            for step in steps_taken..config.total_steps {
                let small =
                    small_copies.as_ref().filter(|_| config.phases.takes_small_copies(config.phases.size_after(step)));
                let wanted = small.unwrap_or(&images);
                current.take_if(|source| !Arc::ptr_eq(&source.images, wanted));
                let source = current.get_or_insert_with(|| Source::new(wanted.clone(), cache_bytes, rows.clone()));
                let batch = pool.install(|| source.batch(&config, step));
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

fn generator(seed: u64, epoch: u64, position: u64) -> Pcg64Mcg {
    Pcg64Mcg::seed_from_u64(xxh3_64_with_seed([epoch, position].map(u64::to_le_bytes).as_flattened(), seed))
}

struct Source {
    images: SharedImages,
    rows: Range<usize>,
    decoded: Cache<Example>,
    bad: Mutex<BTreeSet<usize>>,
    /// An epoch, and its order of the images.
    order: (Option<u64>, Vec<usize>),
    /// Of noise, the one batch that a size has.
    repeated: Option<Batch>,
}

impl Source {
    fn new(images: SharedImages, cache_bytes: usize, rows: Range<usize>) -> Self {
        let cache_bytes = if images.is_decoded() { 0 } else { cache_bytes };
        Self {
            decoded: Cache::new(images.len(), cache_bytes),
            images,
            rows,
            bad: Mutex::default(),
            order: (None, Vec::new()),
            repeated: None,
        }
    }

    fn batch(&mut self, config: &RunConfig, step: u64) -> Result<Batch> {
        let size = config.phases.size_after(step);
        if !matches!(config.data.source, DataSource::Noise(_)) {
            return self.assemble(config, step, size);
        }
        let batch = match self.repeated.take().filter(|batch| batch.size == size) {
            Some(batch) => batch,
            None => self.assemble(config, 0, size)?,
        };
        Ok(self.repeated.insert(batch).clone())
    }

    fn assemble(&mut self, config: &RunConfig, step: u64, size: usize) -> Result<Batch> {
        let (epoch, first) = (
            step / config.steps_per_epoch,
            (step % config.steps_per_epoch) as usize * config.batch_size + self.rows.start,
        );
        if self.order.0 != Some(epoch) {
            self.order = (Some(epoch), (0..self.images.len()).collect());
            self.order.1.shuffle(&mut generator(config.seed, epoch, u64::MAX));
        }
        let mut pixels = vec![0.0; self.rows.len() * size * size * 3];
        let labels = pixels.par_chunks_mut(size * size * 3).enumerate().map(|(offset, output)| {
            let example = self.example_at(first + offset, config.preprocessing.upright)?;
            let chance = Chance {
                random: generator(config.seed, epoch, (first + offset) as u64),
                // Each image keeps its own phase, so that half of a batch is mirrored.
                is_mirrored_turn: generator(config.seed, u64::MAX, self.order.1[first + offset] as u64)
                    .random::<bool>()
                    == (epoch % 2 == 0),
            };
            training_view(&example.image, (config.augmentation, &config.preprocessing), size, chance, output);
            Ok(example.label)
        });
        let labels = labels.collect::<Result<_>>()?;
        Ok(Batch { size, pixels, labels })
    }

    /// The image at `position` in this epoch's order or, if that is bad, the next sound one.
    fn example_at(&self, position: usize, upright: bool) -> Result<Arc<Example>> {
        let (before, after) = self.order.1.split_at(position);
        for &index in after.iter().chain(before) {
            let load = || {
                self.images.read(index, upright).map(|example| {
                    let bytes = example.image.len();
                    (example, bytes)
                })
            };
            match self.decoded.get_or_load(index, load) {
                Ok(example) => return Ok(example),
                Err(ReadError::Failed(error)) => return Err(error),
                Err(error) => self.note_bad(index, &error)?,
            }
        }
        bail!("no training image can be decoded; check --data_dir")
    }

    fn note_bad(&self, index: usize, error: &ReadError) -> Result<()> {
        let mut bad = self.bad.lock().unwrap_or_else(PoisonError::into_inner);
        let allowed = (self.images.len() / BAD_IMAGE_RATIO).max(1);
        if bad.insert(index) {
            log::warn!(target: EVERY_RANK, "skipping a training image: {error}");
        }
        ensure!(
            bad.len() <= allowed,
            "more than {allowed} of the {} training images cannot be decoded (the limit is 1%); repair or \
             remove the files named above",
            self.images.len()
        );
        Ok(())
    }
}
