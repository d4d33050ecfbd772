//! All that is recorded of a checkpoint that has no `run.json`, and the validation images that suit it.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::{DataSource, Origin, Sourced, Tta, WeightSet};
use dawnwatch_core::run::basis::{Statement, Topic};
use dawnwatch_models::checkpoint::Kind;
use dawnwatch_models::checkpoint::native::{self, Metadata};
use dawnwatch_models::checkpoint::sidecar::{CONFIG, Sidecar};
use dawnwatch_models::device::Device;
use dawnwatch_runs::trainers::{Description, Record, RecordedView, Trainer};
use dawnwatch_storage::{Storage, local_path};

use super::labelling::{LabelledData, Labelling};
use super::network::{self, Evidence};
use super::view::{ImageSizes, View};
use crate::engines::described::{DescribedNetwork, NamedBy, Store};
use crate::open::{Expected, USUAL_IMAGE_SIZE};
use crate::scoring::{SmallCopies, Validation};
use crate::settings::{DataSettings, Engine, RunSettings, ScoringSettings};

pub struct ModelConfig {
    /// What the JSON files beside the checkpoint say.
    pub sidecar: Sidecar,
    /// If our trainer wrote it.
    pub native: Option<Metadata>,
    pub trainer: &'static dyn Trainer,
    pub description: Description,
    /// If it is no ResNet of ours.
    pub network: Option<Sourced<Arc<DescribedNetwork>>>,
    /// What `--network` names, if that is a ResNet of ours.
    named_resnet: Option<String>,
    /// The size that the checkpoint holds, if it can differ from the next one's.
    pub own_size: Option<usize>,
    /// From the flags and the records. [`Self::validation`] improves on what is assumed.
    pub view: View,
    /// If a flag or the trainer chooses between several sets.
    pub weight_set: Option<Sourced<WeightSet>>,
    /// The weights that the trainer's own accuracy is of.
    validated_weights: WeightSet,
    pub kind: Kind,
    run_folder: Option<PathBuf>,
    /// With `--eval_command`, the checkpoint and the files beside it are left to that program.
    is_opaque: bool,
    ignores_saved_preprocessing: bool,
}

/// The validation images, with what is known of them.
pub struct Prepared {
    pub validation: Validation,
    /// Of the data and the classes.
    pub statements: [Statement; 2],
    pub image_sizes: ImageSizes,
}

fn recorded_view(native: Option<&Metadata>, sidecar: &Sidecar, by_trainer: &RecordedView) -> RecordedView {
    if let Some(saved) = native {
        return RecordedView::of(
            saved.preprocessing,
            Some(saved.image_size),
            &Origin::Recorded("the checkpoint".into()),
        );
    }
    let Some((preprocessing, file)) = sidecar.preprocessing else { return by_trainer.clone() };
    let origin = match sidecar.is_known_processor {
        Some(false) => {
            log::warn!(
                "{file} is of a type that dawnwatch does not know, so its keys are taken at their usual meaning"
            );
            Origin::Assumed
        }
        _ => Origin::Recorded(file.into()),
    };
    RecordedView {
        size: sidecar.image_size.map(|size| Sourced::recorded(size, file)),
        // Many training scripts save a processor, but validate with transforms of their own.
        is_only_likely: sidecar.is_known_processor.is_some(),
        ..RecordedView::of(preprocessing, None, &origin)
    }
}

impl ModelConfig {
    /// The checkpoint `name` is read from `files`. The run's other records are read from `store.model_dir`.
    pub fn read(
        store: Store,
        files: &dyn Storage,
        name: &str,
        settings: &RunSettings,
        scoring: &ScoringSettings,
    ) -> Result<Self> {
        let run = &*store.model_dir.clone();
        let flags = &settings.preprocessing;
        let is_opaque = scoring.command.is_some();
        let sidecar = if is_opaque { Sidecar::default() } else { Sidecar::of(files, name, flags.ignore_saved)? };
        let native = native::metadata(files, name)?;
        let record = files.stat(name)?.map(|file| Record::read(files, &file)).transpose()?.flatten();
        let record = record.unwrap_or_else(Record::empty);
        record.check().with_context(|| format!("cannot use {}", files.locate(name)))?;
        let description = record.describe(run, files, name);
        let kind = Kind::of(name);
        let network_settings = scoring.network.as_ref().filter(|_| !is_opaque && native.is_none());
        let evidence = Evidence { files, name, sidecar: &sidecar, description: &description };
        let network =
            network_settings.map(|settings| network::choose(evidence, store, settings)).transpose()?.flatten();
        let mut recorded = match flags.ignore_saved {
            true => RecordedView::default(),
            false if kind == Kind::TensorFlow && sidecar.preprocessing.is_none() && !is_opaque => {
                RecordedView::of(kind.usual_preprocessing(), None, &Origin::Recorded("tensorflow/tpu's script".into()))
            }
            false => recorded_view(native.as_ref(), &sidecar, &description.view),
        };
        if let Some(Sourced { value: network, .. }) = &network {
            let contents = &network.description.contents;
            if contents.timm_defaults.is_object() {
                recorded.correct_timm_defaults(&contents.timm_defaults, &network.description.name);
            }
            let fixed_size = contents.image_size.map(|size| Sourced::recorded(size, "the network's input"));
            recorded.size = recorded.size.or(fixed_size);
        }
        let by_trainer = record.validated_weights().filter(|_| !is_opaque);
        let place = format!("what {} validates", record.trainer.name());
        Ok(Self {
            view: View::new(recorded, kind.usual_preprocessing()).with_flags(flags)?,
            weight_set: settings.weight_set.map(Sourced::flag).or(by_trainer.map(|set| Sourced::recorded(set, &place))),
            validated_weights: by_trainer.unwrap_or(WeightSet::Raw),
            trainer: record.trainer,
            named_resnet: network_settings
                .and_then(|settings| settings.named.as_ref())
                .filter(|_| network.is_none())
                .map(ToString::to_string),
            network,
            own_size: native.as_ref().map(|saved| saved.image_size).or(record.facts(name).image_size),
            sidecar,
            native,
            description,
            kind,
            run_folder: local_path(run, ""),
            is_opaque,
            ignores_saved_preprocessing: flags.ignore_saved,
        })
    }

    /// How to open a checkpoint that has this configuration beside it.
    pub fn expected<'a>(&'a self, sidecar: &'a Sidecar) -> Expected<'a> {
        match &self.network {
            _ if self.is_opaque => Expected::Opaque,
            Some(network) => Expected::Described(&network.value),
            None => Expected::AnyFormat(sidecar),
        }
    }

    /// The network that `--network` has named, now or for the stored description.
    pub fn named_network(&self) -> Option<String> {
        let description = &self.network.as_ref()?.value.description;
        let rebuilt = description.rebuilt_at.map(|time| format!(", as built at {time}")).unwrap_or_default();
        (description.named_by == NamedBy::Flag).then(|| format!("{}{rebuilt}", description.name))
    }

    /// If we trained or exported it.
    pub fn run_id(&self) -> Option<&str> {
        self.native.as_ref().map(|saved| &*saved.run_id).or(self.sidecar.run_id.as_deref())
    }

    /// The model's own class names, in label order.
    pub fn classes(&self) -> Option<&[String]> {
        self.native
            .as_ref()
            .map(|saved| &saved.classes[..])
            .or(self.description.classes.as_deref())
            .or(self.sidecar.classes.as_deref())
    }

    /// The size of every checkpoint where no flag gives one. `None` if that is each one's own, or else the usual one.
    pub fn fixed_size(&self, view: &View) -> Option<usize> {
        self.sidecar.image_size.or(Some(view.size.value).filter(|&size| !view.has_own_size && size != USUAL_IMAGE_SIZE))
    }

    pub fn scores_the_validated_weights(&self) -> bool {
        self.weight_set.as_ref().is_none_or(|set| set.value == self.validated_weights)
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

    fn labelling<'a>(&'a self, settings: &'a DataSettings) -> Labelling<'a> {
        Labelling {
            settings,
            description: &self.description,
            trainer: self.trainer.name(),
            run_folder: self.run_folder.as_deref(),
            own_classes: self.classes(),
            are_classes_ours: self.run_id().is_some(),
        }
    }

    /// Opens the images, and lets their sizes improve on what `view` assumes. `small_up_to` is the largest size that
    /// `--data_dir_small` is used for.
    pub fn validation(
        &self,
        view: &mut View,
        settings: &ScoringSettings,
        small_up_to: Option<usize>,
    ) -> Result<Prepared> {
        let labelling = self.labelling(&settings.data);
        let LabelledData { data, statements, allows_spare_outputs } = labelling.open()?;
        let mut small = None;
        if let (Some(path), Some(up_to)) = (&settings.data.small_copies, small_up_to) {
            let (copies, _origin) = labelling.label(&DataSource::Path(path.clone())).context("--data_dir_small")?;
            small = SmallCopies::of(copies, up_to);
        }
        if data.format.is_unsplit() && self.run_id().is_some() {
            log::warn!(
                "all of {} is scored: without its run.json, images that it was trained on cannot be left out",
                data.description
            );
        }
        let mut validation = Validation::new(data, small, view.preprocessing(), Tta::None, settings)?;
        let image_sizes = ImageSizes::measure(&**validation.images())?;
        view.assume_from(image_sizes);
        validation.set_preprocessing(view.preprocessing());
        if allows_spare_outputs {
            validation.allow_spare_outputs();
        }
        Ok(Prepared { validation, statements, image_sizes })
    }

    /// A command is told the size, and sees to the rest itself.
    pub fn view_statements(&self, view: &View) -> Vec<Statement> {
        view.statements().into_iter().filter(|statement| !self.is_opaque || statement.topic == Topic::Size).collect()
    }

    /// The device, without a `--dtype` that this kind of checkpoint cannot be computed in.
    pub fn device_for(&self, device: &Device, settings: &ScoringSettings) -> Device {
        let asks_for_pytorch = settings.network.as_ref().is_some_and(|network| network.engine == Engine::Pytorch);
        if self.kind == Kind::Tflite && !self.is_opaque {
            device.in_fp32("a TFLite file is computed in its own types")
        } else if self.network.is_some() && asks_for_pytorch {
            device.in_fp32("--engine pytorch computes in fp32")
        } else {
            device.clone()
        }
    }

    /// The network, and its weights if there is a choice.
    pub fn network_statements(&self) -> Vec<Statement> {
        let by_sidecar = self.sidecar.architecture.clone().map(|name| Sourced::recorded(name, CONFIG));
        let described = self.network.clone().map(|network| network.map(|network| network.description.name.clone()));
        let chosen = described.or(self.named_resnet.clone().map(Sourced::flag));
        let network = match self.kind {
            _ if self.is_opaque => Sourced::recorded("whatever the command runs".to_owned(), "--eval_command"),
            Kind::Onnx | Kind::Tflite => Sourced::recorded("a whole graph".to_owned(), "the checkpoint"),
            Kind::TensorFlow => Sourced::recorded("tensorflow/tpu's ResNet".to_owned(), "its variables' names"),
            Kind::Tensors | Kind::Keras => {
                let native =
                    self.native.as_ref().map(|saved| Sourced::recorded(saved.model.to_string(), "the checkpoint"));
                let named = native.or(chosen).or(self.description.architecture.clone()).or(by_sidecar);
                named.unwrap_or(Sourced::assumed("a ResNet with torchvision's strides and activations".to_owned()))
            }
        };
        let weights = self.weight_set.clone().map(|set| Statement::new(Topic::Weights, set));
        [Statement::new(Topic::Network, network)].into_iter().chain(weights).collect()
    }
}
