//! The validation images of a run that our trainer made.

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::{DataSource, ImageSize};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::Step;
use dawnwatch_data::{ClassList, DataSet, FolderRule, Purpose, Request};

use crate::flags::{DataSettings, check_class_order};

pub struct OwnImages<'a> {
    pub run: &'a RunFile,
    pub settings: &'a DataSettings,
}

impl OwnImages<'_> {
    pub fn validation(&self) -> Result<DataSet> {
        match &self.settings.source {
            Some(source) => self.validation_set(source),
            None => self
                .validation_set(&self.run.config.data.source)
                .context("cannot use the data that run.json names (if it has moved, give --data_dir)"),
        }
    }

    fn trained_classes(&self) -> ClassList {
        ClassList { names: self.run.classes.clone(), origin: "the run".to_owned() }
    }

    fn open(&self, source: &DataSource, classes: &ClassList, val_split: Option<f64>) -> Result<DataSet> {
        DataSet::open(&Request {
            source,
            purpose: Purpose::Scoring,
            classes: Some(classes),
            folder_rule: FolderRule::default(),
            may_split_labels: false,
            class_count: None,
            val_split,
            seed: self.run.config.seed,
            memory_bytes: self.settings.cache_bytes,
        })
    }

    /// Whether `source` is where the run's training images were.
    fn is_training_source(&self, source: &DataSource) -> bool {
        match (source, &self.run.config.data.source) {
            (DataSource::Path(given), DataSource::Path(trained_on)) => {
                given == trained_on || dawnwatch_storage::is_same_file(given, trained_on)
            }
            _ => self.settings.source.is_none(),
        }
    }

    /// A bare folder of classes is split as the trainer split it, if it holds the same images. Otherwise all of it
    /// is the validation set.
    fn validation_set(&self, source: &DataSource) -> Result<DataSet> {
        let classes = self.settings.classes.clone().unwrap_or_else(|| self.trained_classes());
        let trained_on = &self.run.config.data;
        let is_training_source = self.is_training_source(source);
        let mut data = match self.open(source, &classes, trained_on.val_split) {
            Err(_) if !is_training_source => self.open(source, &classes, None)?,
            data => data?,
        };
        if let (Some(_), Some(train)) = (data.val_split, &data.train)
            && train.quick_fingerprint()? != trained_on.fingerprint
        {
            if is_training_source {
                bail!(
                    "{} has changed since training, so the images that were held out cannot be told from the \
                     rest; restore it, or give --data_dir a folder of validation images",
                    data.description
                );
            }
            log::warn!("{} is not the folder that the run was split from, so all of it is scored", data.description);
            data = self.open(source, &classes, None)?;
        }
        ensure!(
            data.classes.len() == self.run.classes.len(),
            "{} has {} classes and the model has {}; check --data_dir and --classes",
            data.description,
            data.classes.len(),
            self.run.classes.len()
        );
        check_class_order(&data.classes, &self.run.classes)?;
        Ok(data)
    }

    /// The copies that stand in for the images during the first phase, if there are any, and that phase's size.
    pub fn small_copies(&self, val_split: Option<f64>) -> Result<Option<(DataSet, ImageSize)>> {
        let config = &self.run.config;
        let first_size = config.phases.size_after(Step(0));
        if !config.phases.takes_small_copies(first_size) {
            return Ok(None);
        }
        // The run's own small copies are of the run's images, and not of any other `--data_dir`.
        let has_other_images = self.settings.source.as_ref().is_some_and(|given| *given != config.data.source);
        let recorded = if has_other_images { None } else { config.data.small_copies.as_ref() };
        let Some(path) = self.settings.small_copies.as_ref().or(recorded) else { return Ok(None) };
        let data = self.open(&DataSource::Path(path.clone()), &self.trained_classes(), val_split)?;
        Ok(Some((data, ImageSize::square(first_size))))
    }
}
