//! The validation images, and one pass of a classifier over them.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::{FloatType, ImageSize, InputShape, Preprocessing, Tta};
use dawnwatch_core::run::conditions::{DataId, ScoredBy};
use dawnwatch_core::run::tally::Tally;
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_data::snapshot::TrainersSet;
use dawnwatch_data::{DataSet, Format, ReadError, SharedImages, crop_and_resize, evenly_spaced_indices};
use dawnwatch_metrics::{Answer, Answers, Label, Problem, USUAL_THRESHOLD, unmasked};
use dawnwatch_models::checkpoint::logits::TrainerLogits;
use dawnwatch_runs::flags::DataSettings;
use rayon::prelude::*;

use super::batches::{Classified, classify_all};
use super::counting;
use super::expected_classes::ExpectedClasses;
use super::image_pool::{ImagePool, OpenImages};
use super::resized::{Resized, ResizedImage};
use super::slices::Slices;
use super::trainers_images::{SetSource, TrainersImages};
use super::views;
use crate::classifier::Classifier;
use crate::settings::ScoringSettings;

/// 512 MiB. A pass that has more gets no AUROC, mAP or temperature, which need them all at once.
const MOST_LOGITS: usize = 1 << 27;

/// Copies of the images that stand in for them at small sizes.
pub struct SmallCopies {
    images: SharedImages,
    up_to: ImageSize,
}

impl SmallCopies {
    pub fn of(data: DataSet, up_to: ImageSize) -> Option<Self> {
        data.validation.map(|images| Self { images, up_to })
    }
}

/// An image's index and its label.
type Labelled = (usize, Label);

pub struct Validation {
    pub description: String,
    pub images: SharedImages,
    small: Option<SmallCopies>,
    /// If `images` are the trainer's own, which need no `preprocessing`.
    trainers: Option<TrainersImages>,
    preprocessing: Preprocessing,
    pub tta: Tta,
    /// Only in a multi-label run: the probability from which a class counts as predicted.
    threshold: Option<f64>,
    most_logits: usize,
    slices: Option<Slices>,
    /// As far as the data names them.
    pub class_names: Vec<String>,
    class_count: Option<ExpectedClasses>,
    /// The indices of the images that are scored.
    chosen: Vec<usize>,
    skip_bad_images: bool,
    pool: ImagePool,
    /// What `images` are in the pool, if they are shared.
    shared: Option<Arc<OpenImages>>,
    /// Only one size is cached, since a run does not go back to an earlier one.
    resized: Option<Arc<Resized>>,
}

impl Validation {
    pub fn new(
        data: DataSet,
        small: Option<SmallCopies>,
        preprocessing: Preprocessing,
        tta: Tta,
        data_settings: &DataSettings,
        settings: &ScoringSettings,
    ) -> Result<Self> {
        let images = data.validation.clone().filter(|images| images.len() > 0).with_context(|| {
            format!("{} has no validation images; give --data_dir a data set that has some", data.description)
        })?;
        if let Some(small) = &small {
            ensure!(
                small.images.len() == images.len(),
                "--data_dir_small has {} validation images and --data_dir has {}; it must hold a copy of each",
                small.images.len(),
                images.len()
            );
        }
        let class_count = ExpectedClasses::of(&data, data_settings)?;
        let mut slices = None;
        if let Some(path) = &settings.slices {
            let names: Vec<_> = (0..images.len()).map(|index| images.name(index)).collect();
            slices = Some(Slices::read(path, &names)?);
        }
        let wanted = settings.max_batches.map_or(usize::MAX, |batches| batches.saturating_mul(settings.batch_size));
        Ok(Self {
            description: data.description,
            // They are spread out, because folders list their images class by class.
            chosen: evenly_spaced_indices(images.len(), wanted).collect(),
            threshold: (!images.problem().is_single_label()).then_some(USUAL_THRESHOLD),
            most_logits: MOST_LOGITS,
            images,
            small,
            trainers: None,
            preprocessing,
            tta,
            slices,
            class_names: data.classes,
            class_count,
            skip_bad_images: settings.skip_bad_images,
            pool: ImagePool::new(data_settings.cache_bytes),
            shared: None,
            resized: None,
        })
    }

    /// From now on it has its images in common with the other runs. The rest is for [`ImagePool::share`].
    pub fn join(&mut self, pool: &ImagePool, read_by: &str, since: Instant) -> Result<()> {
        let shared = pool.share(self.images.clone(), format!("{}, by {read_by}", self.description), since)?;
        (self.images, self.pool, self.shared) = (shared.images.clone(), pool.clone(), Some(shared));
        Ok(())
    }

    pub fn of_trainer(
        set: &ValidationSet,
        source: SetSource,
        classes: &[String],
        tta: Tta,
        data_settings: &DataSettings,
        settings: &ScoringSettings,
    ) -> Result<Self> {
        let trainers = TrainersImages::open(set, source);
        let takes_logits = trainers.source.takes_logits;
        let slices = settings.slices.clone().filter(|_| {
            trainers.current.snapshot().inspect_err(|error| log::warn!("--slices is unused: {error}")).is_ok()
        });
        let max_batches = settings.max_batches.filter(|_| !takes_logits);
        let data = DataSet {
            format: Format::Snapshot,
            description: "the trainer's own validation set".into(),
            classes: classes.to_vec(),
            train: None,
            validation: Some(trainers.current.clone()),
            val_split: None,
            role: None,
        };
        let settings = ScoringSettings { slices, max_batches, ..settings.clone() };
        let validation = Self::new(data, None, Preprocessing::TORCHVISION, tta, data_settings, &settings)?;
        Ok(Self { trainers: Some(trainers), ..validation })
    }

    /// Goes on with the snapshot that a checkpoint names, if the images are the trainer's own.
    pub fn turn_to(&mut self, set: Option<&ValidationSet>) -> Result<()> {
        let was_partial = self.is_partial();
        let Some(trainers) = &mut self.trainers else { return Ok(()) };
        trainers.turn_to(set)?;
        self.images = trainers.current.clone();
        let wanted = if was_partial { self.chosen.len() } else { usize::MAX };
        self.chosen = evenly_spaced_indices(self.images.len(), wanted).collect();
        Ok(())
    }

    pub fn input_shape(&self, size: ImageSize) -> Result<InputShape> {
        let Some(trainers) = &self.trainers else { return Ok(InputShape::rgb(size)) };
        let shape = trainers.current.snapshot()?.shape();
        ensure!(shape.size == size, "its snapshot has {} pixels, and not {size}; give --data_dir", shape.size);
        Ok(shape)
    }

    /// `None` unless the images are the trainer's own.
    pub fn trainers_set(&self) -> Option<&Arc<TrainersSet>> {
        self.trainers.as_ref().map(|trainers| &trainers.current)
    }

    /// As [`Self::input_shape`], for a size that need not be the snapshot's.
    pub fn shape_at(&self, size: ImageSize) -> InputShape {
        let snapshot = self.trainers_set().and_then(|set| set.snapshot().ok());
        InputShape { size, channels: snapshot.map_or(InputShape::RGB_CHANNELS, |it| it.shape().channels) }
    }

    pub fn scored_by(&self, dtype: FloatType) -> ScoredBy {
        match &self.trainers {
            Some(trainers) if trainers.source.takes_logits => ScoredBy::Trainer,
            Some(_) => ScoredBy::Snapshot { tta: self.tta, dtype },
            None => ScoredBy::BuiltIn { preprocessing: self.preprocessing, tta: self.tta, dtype },
        }
    }

    /// The same images, or some of them, prepared in another way and without a cache.
    pub fn trial(&self, preprocessing: Preprocessing, most_images: usize) -> Self {
        Self {
            description: self.description.clone(),
            images: self.images.clone(),
            small: None,
            trainers: None,
            preprocessing,
            tta: Tta::None,
            threshold: self.threshold,
            most_logits: 0,
            slices: None,
            class_names: Vec::new(),
            class_count: None,
            chosen: evenly_spaced_indices(self.images.len(), most_images).collect(),
            skip_bad_images: self.skip_bad_images,
            pool: ImagePool::default(),
            shared: None,
            resized: None,
        }
    }

    pub fn set_preprocessing(&mut self, preprocessing: Preprocessing) {
        self.preprocessing = preprocessing;
    }

    /// Makes the run multi-label, if its data has not.
    pub fn set_threshold(&mut self, threshold: f64) {
        self.threshold = Some(threshold);
    }

    pub fn problem(&self) -> Problem {
        if self.threshold.is_some() { Problem::MultiLabel } else { Problem::SingleLabel }
    }

    /// Lets a model have more outputs than the data has classes.
    pub fn allow_spare_outputs(&mut self) {
        self.class_count = None;
    }

    /// How many images are scored.
    pub fn len(&self) -> usize {
        self.chosen.len()
    }

    pub fn is_partial(&self) -> bool {
        self.len() < self.images.len()
    }

    pub fn preprocessing(&self) -> Preprocessing {
        self.preprocessing
    }

    /// The fingerprint of `--slices`.
    pub fn sliced_by(&self) -> Option<String> {
        self.slices.as_ref().map(|slices| slices.fingerprint.clone())
    }

    pub fn data_id(&self) -> Result<DataId> {
        let known = self.shared.as_ref().map(|shared| Ok(shared.fingerprint.clone()));
        let fingerprint = known.unwrap_or_else(|| self.images.thorough_fingerprint())?;
        let small_copies = self.small.as_ref().map(|small| small.images.thorough_fingerprint()).transpose()?;
        let of_small = self.small.as_ref().map(|small| small.images.checksum()).transpose()?.flatten();
        let sums: Vec<_> =
            self.images.checksum()?.into_iter().chain(of_small).map(|sum| format!("{sum:016x}")).collect();
        Ok(DataId::Images { fingerprint, small_copies, checksum: (!sums.is_empty()).then(|| sums.concat()) })
    }

    fn images_at(&self, size: ImageSize) -> &SharedImages {
        match &self.small {
            Some(small) if size.fits_within(small.up_to) => &small.images,
            _ => &self.images,
        }
    }

    pub fn image_name(&self, index: usize, size: ImageSize) -> String {
        self.images_at(size).name(index)
    }

    pub fn check_classes(&self, classes: usize) -> Result<()> {
        let Some(ExpectedClasses { count, origin }) = &self.class_count else { return Ok(()) };
        ensure!(
            classes == *count,
            "it has {classes} classes, but {origin} has {count}. Check the data, or give --classes a file that names \
             all the model's classes in label order"
        );
        Ok(())
    }

    /// Gives only the counts, which [`Self::measured`] completes. `on_progress` is told how many images have been started on.
    pub fn score(
        &mut self,
        classifier: &dyn Classifier,
        size: ImageSize,
        on_progress: &(dyn Fn(usize) + Sync),
    ) -> Result<(Tally, Answers)> {
        self.resized =
            self.trainers.is_none().then(|| self.pool.resized(self.images_at(size), self.preprocessing, size));
        let keeps_logits = self.len() * classifier.classes() <= self.most_logits;
        let classify = |batch: &[usize]| self.classify_batch(classifier, batch, size);
        let answers = classify_all(classifier, &self.chosen, keeps_logits, &classify, on_progress)?;
        ensure!(answers.len() > 0, "no image of {} can be decoded; check --data_dir", self.description);
        Ok((self.count(&answers), answers))
    }

    /// What [`Self::score`] gives, from the logits that the trainer computed.
    pub fn count_logits(&self, TrainerLogits { labels, classes, logits }: TrainerLogits) -> Result<(Tally, Answers)> {
        let fits = labels.len() == self.len() && Problem::of(&labels) == self.problem();
        ensure!(fits, "its logits are not of the images that its record names");
        let logits = logits.into_iter().map(unmasked).collect();
        let answers = Answers::of_logits(&labels, classes, logits, self.threshold.unwrap_or_default());
        Ok((self.count(&answers), answers))
    }

    fn count(&self, answers: &Answers) -> Tally {
        let bad_images = (self.len() - answers.len()) as u64;
        Tally { bad_images, partial: self.is_partial(), ..counting::count(answers, self.threshold) }
    }

    pub fn measured(&self, counts: Tally, answers: &Answers) -> Tally {
        self.sliced(counting::measured(counts, answers), answers)
    }

    pub fn sliced(&self, tally: Tally, answers: &Answers) -> Tally {
        // Without its snapshot, a pass's images have no names.
        let has_names = self.trainers.as_ref().is_none_or(|trainers| trainers.current.snapshot().is_ok());
        let slices = self.slices.as_ref().filter(|_| has_names).map(|slices| slices.measure(answers));
        Tally { slices: slices.unwrap_or_default(), sliced_by: self.sliced_by(), ..tally }
    }

    fn classify_batch(&self, classifier: &dyn Classifier, batch: &[usize], size: ImageSize) -> Result<Classified> {
        let has_spare_cores = classifier.batching().workers < rayon::current_num_threads();
        let (labelled, values) = self.inputs(batch, size, has_spare_cores)?;
        if labelled.is_empty() {
            return Ok(Classified::default());
        }
        let classes = classifier.classes();
        for (index, label) in &labelled {
            if let Some(label) = label.classes().iter().find(|&&label| label >= classes) {
                bail!(
                    "the image {} has label {label}, but the model has only {classes} classes; check --data_dir and --classes",
                    self.image_name(*index, size),
                );
            }
        }
        let logits = views::logits(classifier, self.tta, values, self.input_shape(size)?)?;
        let (rows, threshold) = (labelled.iter().zip(logits.chunks(classes)), self.threshold.unwrap_or_default());
        Ok((rows.map(|((index, label), logits)| Answer::new(*index, label, logits, threshold)).collect(), logits))
    }

    /// `own` is the one that the image was read with.
    fn label(&self, index: usize, own: Label) -> Label {
        match self.images.classes_of(index) {
            Some(classes) => Label::Several(classes.to_vec()),
            None if self.threshold.is_some() => own.into_set(),
            None => own,
        }
    }

    /// The images that can be read, and their values as a network is given them.
    fn inputs(&self, batch: &[usize], size: ImageSize, is_parallel: bool) -> Result<(Vec<Labelled>, Vec<f32>)> {
        let mut labelled = Vec::new();
        let mut values = Vec::with_capacity(batch.len() * self.input_shape(size)?.len());
        if let Some(trainers) = &self.trainers {
            let snapshot = trainers.current.snapshot()?;
            for &index in batch {
                values.extend(snapshot.read(index)?);
                labelled.push((index, self.label(index, snapshot.labels()[index].clone())));
            }
            return Ok((labelled, values));
        }
        let resized: Vec<_> = if is_parallel {
            batch.par_iter().map(|&index| self.resized(index, size)).collect::<Result<_>>()?
        } else {
            batch.iter().map(|&index| self.resized(index, size)).collect::<Result<_>>()?
        };
        for (index, image) in batch.iter().zip(&resized).filter_map(|(&index, it)| Some((index, (**it).as_ref()?))) {
            image.pixels.append_normalized(self.preprocessing.normalization, &mut values);
            labelled.push((index, self.label(index, Label::One(image.label))));
        }
        Ok((labelled, values))
    }

    /// Passes on each image as a network is given it, and its label.
    pub fn for_each_input(
        &mut self,
        size: ImageSize,
        mut visit: impl FnMut(&[f32], usize) -> Result<()>,
    ) -> Result<()> {
        ensure!(self.problem().is_single_label(), "{} is multi-label; give data with one class each", self.description);
        self.resized = None;
        for &index in &self.chosen {
            let (labelled, values) = self.inputs(&[index], size, false)?;
            labelled.into_iter().try_for_each(|(_, label)| visit(&values, label.classes()[0]))?;
        }
        Ok(())
    }

    fn resized(&self, index: usize, size: ImageSize) -> Result<Arc<Option<ResizedImage>>> {
        let prepare = || match self.images_at(size).read(index, self.preprocessing.exif_transpose) {
            Ok(example) => {
                let pixels = crop_and_resize(&example.image, &self.preprocessing, size);
                Ok(Some(ResizedImage { pixels, label: example.label }))
            }
            Err(ReadError::Failed(error)) => Err(error),
            Err(error) if self.skip_bad_images => {
                log::warn!("skipping a validation image: {error}");
                Ok(None)
            }
            Err(error) => bail!("{error}. Replace or remove it, or score without it with --skip_bad_images"),
        };
        match &self.resized {
            Some(resized) => resized.get(index, prepare),
            None => prepare().map(Arc::new),
        }
    }
}
