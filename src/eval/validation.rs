//! The validation images, and one pass of a classifier over them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;

use super::Settings;
use super::classifier::{Batching, Classifier};
use super::predictions::{self, Prediction};
use super::slices::Slices;
use crate::compute::on_this_thread;
use crate::config::{Preprocessing, Tta};
use crate::data::{Cache, DataSet, Format, Pixels, ReadError, SharedImages, frame, mirror, spread};
use crate::run::score::Tally;

/// Copies of the images that stand in for them at small sizes.
pub struct SmallCopies {
    images: SharedImages,
    up_to: usize,
}

impl SmallCopies {
    pub fn of(data: DataSet, up_to: usize) -> Option<Self> {
        data.validation.map(|images| Self { images, up_to })
    }
}

/// An image ready but for normalising, and its label; `None` if it is bad and may be skipped.
type Framed = Option<(Pixels, usize)>;

pub struct Validation {
    pub description: String,
    pub images: SharedImages,
    small: Option<SmallCopies>,
    pub preprocessing: Preprocessing,
    pub tta: Tta,
    pub slices: Option<Slices>,
    /// As far as the data names them.
    pub class_names: Vec<String>,
    /// How many classes the model must have, if anything tells, and what does.
    classes: Option<(usize, String)>,
    /// The images that are scored.
    chosen: Vec<usize>,
    skip_bad_images: bool,
    cache_bytes: usize,
    /// For the size last used: a run does not go back to an earlier one.
    cache: (usize, Cache<Framed>),
}

impl Validation {
    pub fn new(
        data: DataSet,
        small: Option<SmallCopies>,
        preprocessing: Preprocessing,
        settings: &Settings,
    ) -> Result<Self> {
        let images = data.validation.filter(|images| images.len() > 0).with_context(|| {
            format!("{} has no validation images; give --data_dir a data set that has some", data.description)
        })?;
        if let Some(copies) = small.as_ref().map(|small| small.images.len()).filter(|&copies| copies != images.len()) {
            bail!(
                "--data_dir_small has {copies} validation images and --data_dir has {}; it must hold a copy of each",
                images.len()
            );
        }
        // Spread out, because folders list their images class by class.
        let wanted = settings.batches.map_or(usize::MAX, |batches| batches.saturating_mul(settings.batch_size));
        // Labels that are numbers need not reach the last class, but a folder too few shifts all later labels.
        let shows_all = !matches!(data.format, Format::Idx | Format::Records) || settings.classes.is_some();
        let classes = match settings.told.class_count.filter(|&count| !shows_all || count != data.classes.len()) {
            Some(count) if shows_all => bail!(
                "--num_label_classes is {count}, but {} has {} classes; name all {count} with --classes FILE",
                data.description,
                data.classes.len()
            ),
            Some(count) => Some((count, "--num_label_classes".to_owned())),
            None => shows_all.then(|| (data.classes.len(), data.description.clone())),
        };
        let names = || Vec::from_iter((0..images.len()).map(|index| images.name(index)));
        Ok(Self {
            slices: settings.slices.as_deref().map(|path| Slices::read(path, &names())).transpose()?,
            class_names: data.classes,
            classes,
            description: data.description,
            chosen: spread(images.len(), wanted).collect(),
            images,
            small,
            preprocessing,
            tta: settings.tta,
            skip_bad_images: settings.skip_bad_images,
            cache_bytes: settings.cache_bytes,
            cache: (0, Cache::new(0, 0)),
        })
    }

    pub fn len(&self) -> usize {
        self.chosen.len()
    }

    pub fn is_partial(&self) -> bool {
        self.len() < self.images.len()
    }

    pub fn fingerprint(&self) -> Result<String> {
        let full = self.images.fingerprint(true)?;
        Ok(match &self.small {
            Some(small) => format!("{full}, small copies {}", small.images.fingerprint(true)?),
            None => full,
        })
    }

    fn images_at(&self, size: usize) -> &SharedImages {
        self.small.as_ref().filter(|small| size <= small.up_to).map_or(&self.images, |small| &small.images)
    }

    pub fn name(&self, index: usize, size: usize) -> String {
        self.images_at(size).name(index)
    }

    pub fn check_classes(&self, classes: usize) -> Result<()> {
        if let Some((count, origin)) = self.classes.as_ref().filter(|(count, _)| *count != classes) {
            bail!(
                "it has {} classes, but {origin} has {count}. Check the data, or give --classes a file that names \
                 all the model's classes in label order",
                classes
            );
        }
        Ok(())
    }

    /// `on_progress` is told how many images have been taken up.
    pub fn score(
        &mut self,
        classifier: &dyn Classifier,
        size: usize,
        on_progress: &(dyn Fn(usize) + Sync),
    ) -> Result<(Tally, Vec<Prediction>)> {
        if self.cache.0 != size {
            self.cache = (size, Cache::new(self.images.len(), self.cache_bytes));
        }
        let Batching { images, workers } = classifier.batching();
        let (batches, next) = (self.chosen.chunks(images).collect::<Vec<_>>(), AtomicUsize::new(0));
        let work = || {
            let mut predictions = Vec::new();
            loop {
                let number = next.fetch_add(1, Ordering::Relaxed);
                let Some(batch) = batches.get(number) else { return anyhow::Ok(predictions) };
                on_progress(number * images);
                let stop_the_others = |_: &anyhow::Error| next.store(batches.len(), Ordering::Relaxed);
                predictions.extend(self.classify(classifier, batch, size).inspect_err(stop_the_others)?);
            }
        };
        // Not rayon's threads: one that waited inside a kernel would start another batch meanwhile.
        let parts: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..workers.min(batches.len())).map(|_| scope.spawn(work)).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|_| Err(anyhow!("scoring crashed"))))
                .collect()
        });
        let mut predictions = parts.into_iter().collect::<Result<Vec<_>>>()?.concat();
        predictions.sort_unstable_by_key(|prediction| prediction.index);
        ensure!(!predictions.is_empty(), "no image of {} can be decoded; check --data_dir", self.description);
        let (bad_images, partial) = ((self.len() - predictions.len()) as u64, self.is_partial());
        let slices = self.slices.as_ref().map(|slices| slices.count(&predictions)).unwrap_or_default();
        let sliced_by = self.slices.as_ref().map(|slices| slices.fingerprint.clone());
        Ok((
            Tally { bad_images, partial, slices, sliced_by, ..predictions::tally(&predictions, classifier.classes()) },
            predictions,
        ))
    }

    fn classify(&self, classifier: &dyn Classifier, batch: &[usize], size: usize) -> Result<Vec<Prediction>> {
        let framed: Vec<_> = match classifier.batching().workers < rayon::current_num_threads() {
            true => batch.par_iter().map(|&index| self.framed(index, size)).collect::<Result<_>>()?,
            false => batch.iter().map(|&index| self.framed(index, size)).collect::<Result<_>>()?,
        };
        let sound: Vec<_> =
            batch.iter().zip(&framed).filter_map(|(&index, framed)| Some((index, (**framed).as_ref()?))).collect();
        if sound.is_empty() {
            return Ok(Vec::new());
        }
        let (classes, mut values) = (classifier.classes(), vec![0.0; sound.len() * size * size * 3]);
        for ((index, (pixels, label)), output) in sound.iter().zip(values.chunks_mut(size * size * 3)) {
            ensure!(
                *label < classes,
                "the image {} has label {label}, but the model has only {classes} classes; check --data_dir and --classes",
                self.name(*index, size)
            );
            pixels.normalize_into(self.preprocessing.normalization, output);
        }
        let (dims, mirrored) = ([sound.len(), size, size, 3], (self.tta == Tta::Flip).then(|| values.clone()));
        // Several workers fill the cores by themselves.
        let logits_of = |values| match classifier.batching().workers {
            1 => classifier.logits(values, dims),
            _ => on_this_thread(|| classifier.logits(values, dims)),
        };
        let mut logits = logits_of(values)?;
        if let Some(mut values) = mirrored {
            mirror(&mut values, size);
            logits.iter_mut().zip(logits_of(values)?).for_each(|(logit, other)| *logit = (*logit + other) / 2.0);
        }
        let rows = sound.iter().zip(logits.chunks(classes));
        Ok(rows.map(|((index, (_, label)), logits)| Prediction::new(*index, *label, logits)).collect())
    }

    /// Passes on each image as a network is given it, and its label.
    pub fn for_each_input(&mut self, size: usize, mut visit: impl FnMut(&[f32], usize) -> Result<()>) -> Result<()> {
        self.cache = (size, Cache::new(self.images.len(), 0));
        let mut values = vec![0.0; size * size * 3];
        for &index in &self.chosen {
            if let Some((pixels, label)) = &*self.framed(index, size)? {
                pixels.normalize_into(self.preprocessing.normalization, &mut values);
                visit(&values, *label)?;
            }
        }
        Ok(())
    }

    fn framed(&self, index: usize, size: usize) -> Result<Arc<Framed>> {
        self.cache.1.get_or_load(index, || match self.images_at(size).read(index, self.preprocessing.upright) {
            Ok(example) => {
                let pixels = frame(&example.image, &self.preprocessing, size);
                let bytes = pixels.memory();
                Ok((Some((pixels, example.label)), bytes))
            }
            Err(ReadError::Failed(error)) => Err(error),
            Err(error) if self.skip_bad_images => {
                log::warn!("skipping a validation image: {error}");
                Ok((None, 0))
            }
            Err(error) => bail!("{error}. Repair or remove it, or score without it with --skip_bad_images"),
        })
    }
}
