//! How another trainer's checkpoint wants its images, and which images those are.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use dawnwatch_storage::Storage;

use crate::checkpoint::Kind;
use crate::checkpoint::native::{self, Metadata};
use crate::checkpoint::sidecar::Sidecar;
use crate::config::{DataSource, Framing, Normalization, Preprocessing};
use crate::data::{ClassList, DataSet, Format, Purpose, Request};
use crate::eval::Settings;
use crate::eval::own_run::check_order;
use crate::eval::validation::{SmallCopies, Validation};

/// torchvision's, and TensorFlow's.
pub const USUAL_SIZE: usize = 224;

pub struct Treatment {
    pub sidecar: Sidecar,
    pub image_size: Option<usize>,
    /// If our trainer wrote it.
    pub native: Option<Metadata>,
    pub preprocessing: Preprocessing,
    pub classes: Option<Vec<String>>,
    reads_sidecars: bool,
    ignores_saved: bool,
}

/// Empty, or ending in `/`.
pub fn folder_of(name: &str) -> &str {
    &name[..name.rfind('/').map_or(0, |slash| slash + 1)]
}

fn from_flags(usual: Preprocessing, settings: &Settings) -> Result<Preprocessing> {
    let (told, [mean, std]) = (&settings.told, Normalization::IMAGENET_MOMENTS);
    let normalization = Normalization::checked(told.mean.unwrap_or(mean), told.std.unwrap_or(std));
    Ok(Preprocessing {
        framing: told.crop_pct.map_or(usual.framing, |crop_pct| Framing::Centre { crop_pct }),
        interpolation: told.interpolation.unwrap_or(usual.interpolation),
        normalization: normalization.map_err(anyhow::Error::msg).context("--mean and --std")?,
        ..usual
    })
}

impl Treatment {
    pub fn of(storage: &dyn Storage, name: &str, settings: &Settings) -> Result<Self> {
        let (told, kind, reads_sidecars) = (&settings.told, Kind::of(name), settings.command.is_none());
        let sidecar = if reads_sidecars {
            Sidecar::of(storage, name, told.ignore_saved_preprocessing)?
        } else {
            Sidecar::default()
        };
        let native = native::metadata(storage, name)?;
        let saved = native.as_ref().map(|saved| (saved.preprocessing, "the checkpoint")).or(sidecar.preprocessing);
        let is_told =
            told.crop_pct.is_some() || told.interpolation.is_some() || told.mean.is_some() || told.std.is_some();
        let preprocessing = match saved.filter(|_| !told.ignore_saved_preprocessing) {
            Some((preprocessing, origin)) => {
                log::info!("the preprocessing comes from {origin}");
                if is_told {
                    log::warn!(
                        "--interpolation, --crop_pct, --mean and --std are unused without --ignore_saved_preprocessing"
                    );
                }
                preprocessing
            }
            None => {
                let framework = if kind == Kind::TensorFlow { "tensorflow/tpu" } else { "torchvision" };
                if reads_sidecars {
                    log::info!(
                        "the preprocessing is {framework}'s, but for any --interpolation, --crop_pct, --mean and --std"
                    );
                }
                from_flags(kind.usual_preprocessing(), settings)?
            }
        };
        Ok(Self {
            image_size: sidecar.image_size,
            classes: native.as_ref().map(|saved| saved.classes.clone()).or(sidecar.classes.clone()),
            native,
            sidecar,
            preprocessing,
            reads_sidecars,
            ignores_saved: told.ignore_saved_preprocessing,
        })
    }

    /// If we wrote it.
    pub fn run_id(&self) -> Option<&str> {
        self.native.as_ref().map(|saved| &*saved.run_id).or(self.sidecar.run_id.as_deref())
    }

    /// Another checkpoint's configuration, which must not ask for other images.
    pub fn sidecar_alike(&self, storage: &dyn Storage, name: &str) -> Result<Sidecar> {
        if !self.reads_sidecars {
            return Ok(Sidecar::default());
        }
        let sidecar = Sidecar::of(storage, name, self.ignores_saved)?;
        let wishes = |sidecar: &Sidecar| {
            (sidecar.preprocessing.map(|(wish, _)| wish), sidecar.image_size, sidecar.classes.clone())
        };
        ensure!(
            wishes(&sidecar) == wishes(&self.sidecar),
            "its configuration gives other preprocessing or classes than the first checkpoint's did; score it with --checkpoint"
        );
        Ok(sidecar)
    }

    /// Labels follow `--classes`, else the model's own names if the folders bear them, else the data's order.
    fn data(&self, source: &DataSource, settings: &Settings) -> Result<DataSet> {
        let open = |classes| {
            DataSet::open(&Request {
                source,
                purpose: Purpose::Scoring,
                classes,
                class_count: None,
                val_split: None,
                seed: 0,
                memory_bytes: settings.cache_bytes,
            })
        };
        let (Some(own), None) = (&self.classes, &settings.classes) else {
            let data = open(settings.classes.as_ref())?;
            self.classes
                .as_ref()
                .filter(|_| self.native.is_some())
                .map_or(Ok(()), |own| check_order(&data.classes, own))?;
            return Ok(data);
        };
        let (list, data) = (ClassList { names: own.clone(), origin: "the checkpoint".into() }, open(None)?);
        let names: HashSet<_> = own.iter().map(|name| name.to_lowercase()).collect();
        let has_folders = matches!(data.format, Format::Folders | Format::BareFolder);
        // An export of another trainer's model has only numbers for names.
        let is_named =
            self.run_id().is_some() && own.iter().enumerate().any(|(label, name)| *name != label.to_string());
        if has_folders && (is_named || data.classes.iter().any(|folder| names.contains(&folder.to_lowercase()))) {
            log::info!("labels follow the checkpoint's class names");
            return open(Some(&list));
        }
        log::info!("labels follow the data's own order, as it does not bear the checkpoint's class names");
        Ok(data)
    }

    pub fn validation(&self, settings: &Settings, small_up_to: Option<usize>) -> Result<Validation> {
        let source = settings
            .source
            .as_ref()
            .context("another trainer's checkpoints do not name their data; give --data_dir")?;
        let small = match settings.small_copies.clone().zip(small_up_to) {
            Some((path, up_to)) => {
                SmallCopies::of(self.data(&DataSource::Path(path), settings).context("--data_dir_small")?, up_to)
            }
            None => None,
        };
        let data = self.data(source, settings)?;
        if data.format == Format::BareFolder && self.run_id().is_some() {
            log::warn!(
                "all of {} is scored: without its run.json, images that it was trained on cannot be left out",
                data.description
            );
        }
        Validation::new(data, small, self.preprocessing, settings)
    }
}
