//! The preprocessing and the classes of a checkpoint that has no `run.json`, and the validation images that suit it.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use dawnwatch_storage::Storage;

use crate::checkpoint::Kind;
use crate::checkpoint::native::{self, Metadata};
use crate::checkpoint::sidecar::Sidecar;
use crate::config::{DataSource, Framing, Normalization, Preprocessing};
use crate::data::{ClassList, DataSet, Format, Purpose, Request};
use crate::eval::open::Expected;
use crate::eval::run_directory::labels::check_class_order;
use crate::eval::scoring::{SmallCopies, Validation};
use crate::eval::settings::{DataSettings, PreprocessingFlags, ScoringSettings};

pub struct ModelConfig {
    /// What the JSON files beside the checkpoint say.
    pub sidecar: Sidecar,
    /// If our trainer wrote it.
    pub native: Option<Metadata>,
    pub preprocessing: Preprocessing,
    /// With `--eval_command`, the checkpoint and the files beside it are left to that program.
    is_opaque: bool,
    ignores_saved_preprocessing: bool,
}

/// What was saved with the checkpoint wins over the flags, unless `--ignore_saved_preprocessing` is given.
fn saved_preprocessing(
    native: Option<&Metadata>,
    sidecar: &Sidecar,
    flags: &PreprocessingFlags,
) -> Option<Preprocessing> {
    if flags.ignore_saved {
        return None;
    }
    let (preprocessing, origin) =
        native.map(|saved| (saved.preprocessing, "the checkpoint")).or(sidecar.preprocessing)?;
    log::info!("the preprocessing comes from {origin}");
    if flags.crop_pct.is_some() || flags.interpolation.is_some() || flags.mean.is_some() || flags.std.is_some() {
        log::warn!("--interpolation, --crop_pct, --mean and --std are unused without --ignore_saved_preprocessing");
    }
    Some(preprocessing)
}

fn preprocessing_from_flags(usual: Preprocessing, flags: &PreprocessingFlags) -> Result<Preprocessing> {
    let [usual_mean, usual_std] = Normalization::IMAGENET_MOMENTS;
    let normalization = Normalization::checked(flags.mean.unwrap_or(usual_mean), flags.std.unwrap_or(usual_std));
    Ok(Preprocessing {
        framing: flags.crop_pct.map_or(usual.framing, |crop_pct| Framing::Centre { crop_pct }),
        interpolation: flags.interpolation.unwrap_or(usual.interpolation),
        normalization: normalization.map_err(anyhow::Error::msg).context("--mean and --std")?,
        ..usual
    })
}

fn open_data(source: &DataSource, classes: Option<&ClassList>, settings: &DataSettings) -> Result<DataSet> {
    DataSet::open(&Request {
        source,
        purpose: Purpose::Scoring,
        classes,
        class_count: None,
        val_split: None,
        seed: 0,
        memory_bytes: settings.cache_bytes,
    })
}

impl ModelConfig {
    pub fn read(
        storage: &dyn Storage,
        name: &str,
        flags: &PreprocessingFlags,
        scoring: &ScoringSettings,
    ) -> Result<Self> {
        let is_opaque = scoring.command.is_some();
        let sidecar = if is_opaque { Sidecar::default() } else { Sidecar::of(storage, name, flags.ignore_saved)? };
        let native = native::metadata(storage, name)?;
        let preprocessing = match saved_preprocessing(native.as_ref(), &sidecar, flags) {
            Some(preprocessing) => preprocessing,
            None => {
                let kind = Kind::of(name);
                if !is_opaque {
                    let framework = if kind == Kind::TensorFlow { "tensorflow/tpu" } else { "torchvision" };
                    log::info!(
                        "the preprocessing is {framework}'s, but for any --interpolation, --crop_pct, --mean and --std"
                    );
                }
                preprocessing_from_flags(kind.usual_preprocessing(), flags)?
            }
        };
        Ok(Self { sidecar, native, preprocessing, is_opaque, ignores_saved_preprocessing: flags.ignore_saved })
    }

    /// How to open a checkpoint that has this configuration beside it.
    pub fn expected<'a>(&self, sidecar: &'a Sidecar) -> Expected<'a> {
        if self.is_opaque { Expected::Opaque } else { Expected::AnyFormat(sidecar) }
    }

    /// If we trained or exported it.
    pub fn run_id(&self) -> Option<&str> {
        self.native.as_ref().map(|saved| &*saved.run_id).or(self.sidecar.run_id.as_deref())
    }

    /// The model's own class names, in label order.
    pub fn classes(&self) -> Option<&[String]> {
        self.native.as_ref().map(|saved| &saved.classes[..]).or(self.sidecar.classes.as_deref())
    }

    /// Reads the configuration of a later checkpoint, which must ask for the same images as the first did.
    pub fn matching_sidecar(&self, storage: &dyn Storage, name: &str) -> Result<Sidecar> {
        if self.is_opaque {
            return Ok(Sidecar::default());
        }
        let sidecar = Sidecar::of(storage, name, self.ignores_saved_preprocessing)?;
        let preprocessing_of = |sidecar: &Sidecar| sidecar.preprocessing.map(|(preprocessing, _origin)| preprocessing);
        let is_alike = preprocessing_of(&sidecar) == preprocessing_of(&self.sidecar)
            && sidecar.image_size == self.sidecar.image_size
            && sidecar.classes == self.sidecar.classes;
        ensure!(
            is_alike,
            "its configuration gives other preprocessing or classes than the first checkpoint's did; score it with --checkpoint"
        );
        Ok(sidecar)
    }

    /// Labels follow `--classes`; else the model's own names, if the folders have them; else the data's order.
    fn labelled_data(&self, source: &DataSource, settings: &DataSettings) -> Result<DataSet> {
        let data = open_data(source, settings.classes.as_ref(), settings)?;
        if settings.classes.is_some() {
            if let Some(saved) = &self.native {
                check_class_order(&data.classes, &saved.classes)?;
            }
            return Ok(data);
        }
        let Some(own_names) = self.classes() else { return Ok(data) };
        if !self.should_match_by_name(own_names, &data) {
            log::info!("labels follow the data's own order, as it does not bear the checkpoint's class names");
            return Ok(data);
        }
        log::info!("labels follow the checkpoint's class names");
        let classes = ClassList { names: own_names.to_vec(), origin: "the checkpoint".into() };
        open_data(source, Some(&classes), settings)
    }

    fn should_match_by_name(&self, own_names: &[String], data: &DataSet) -> bool {
        let has_folders = data.format.has_class_folders();
        // Our export of another trainer's model has only numbers for names.
        let are_numbers = own_names.iter().enumerate().all(|(label, name)| *name == label.to_string());
        let are_our_names = self.run_id().is_some() && !are_numbers;
        let lower_names: HashSet<_> = own_names.iter().map(|name| name.to_lowercase()).collect();
        let is_any_a_folder = data.classes.iter().any(|folder| lower_names.contains(&folder.to_lowercase()));
        has_folders && (are_our_names || is_any_a_folder)
    }

    /// `small_up_to` is the largest size that `--data_dir_small` is used for.
    pub fn validation(&self, settings: &ScoringSettings, small_up_to: Option<usize>) -> Result<Validation> {
        let source = settings.data.source.as_ref();
        let source = source.context("another trainer's checkpoints do not name their data; give --data_dir")?;
        let mut small = None;
        if let (Some(path), Some(up_to)) = (&settings.data.small_copies, small_up_to) {
            let copies = self.labelled_data(&DataSource::Path(path.clone()), &settings.data);
            small = SmallCopies::of(copies.context("--data_dir_small")?, up_to);
        }
        let data = self.labelled_data(source, &settings.data)?;
        if data.format == Format::BareFolder && self.run_id().is_some() {
            log::warn!(
                "all of {} is scored: without its run.json, images that it was trained on cannot be left out",
                data.description
            );
        }
        Validation::new(data, small, self.preprocessing, settings)
    }
}
