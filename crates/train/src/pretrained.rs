//! `--init_checkpoint`: starting from weights that have learnt something else.

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::{ImageSize, ModelSpec, Overrides, Preprocessing, Recipe, WeightSet};
use dawnwatch_models::builtin::{Architecture, Weights};
use dawnwatch_models::checkpoint::sidecar::Sidecar;
use dawnwatch_models::checkpoint::weights::{self, StoredNetwork};
use dawnwatch_models::checkpoint::{Kind, Location};
use dawnwatch_runs::record::notes;

pub struct Pretrained {
    opened: StoredNetwork,
    preprocessing: Preprocessing,
    image_size: Option<ImageSize>,
    place: String,
}

impl Pretrained {
    pub fn read(location: &Location, wanted: Option<WeightSet>, flags: &Overrides) -> Result<Self> {
        let storage = &*location.storage;
        let kind = Kind::of(&location.name);
        let place = location.path();
        ensure!(
            !kind.is_graph(),
            "--init_checkpoint {place}: ONNX and TFLite can be scored but not trained; give the weights it was exported from"
        );
        let network_only = false;
        let sidecar = Sidecar::read(storage, "", network_only)?;
        // A resumed run must find the weights that it began with, so the trainer's choice of an average is not followed.
        let read = |wanted| weights::read(storage, &location.name, wanted, &sidecar, notes);
        let opened = read(wanted.or(Some(WeightSet::Raw)))
            .or_else(|error| if wanted.is_none() { read(None) } else { Err(error) })
            .with_context(|| format!("cannot use --init_checkpoint {place}"))?;
        ensure!(
            opened.weights.are_finite(),
            "--init_checkpoint {place} has weights that are not finite; choose an earlier one"
        );
        if let Some(name) = flags.model {
            let is_alike = opened.model == ModelSpec::Named(name) || opened.model.depth() == name.depth();
            ensure!(is_alike, "--model is {name}, but --init_checkpoint holds {}; leave --model out", opened.model);
        }
        let preprocessing = match &opened.native {
            Some(saved) => saved.preprocessing,
            None => sidecar.preprocessing.map_or(kind.usual_preprocessing(), |(saved, _)| saved),
        };
        let image_size = opened.native.as_ref().map(|saved| saved.image_size).or(sidecar.image_size);
        Ok(Self { opened, preprocessing, image_size, place })
    }

    pub fn adapt(&self, recipe: Recipe) -> Recipe {
        let StoredNetwork { model, hash, weight_set, .. } = &self.opened;
        recipe.for_fine_tuning(
            model.clone(),
            format!("{weight_set} weights {hash}"),
            &self.preprocessing,
            self.image_size.map(ImageSize::shorter_side),
        )
    }

    /// With a fresh last layer, unless the checkpoint's classes appear to be the same.
    pub fn weights(self, classes: &[String], seed: u64) -> Weights {
        let StoredNetwork { model, mut weights, native, .. } = self.opened;
        let has_same_count = weights.architecture.classes == classes.len();
        let has_same_names = native.is_none_or(|saved| saved.classes == classes);
        if has_same_count && has_same_names {
            log::info!("starting from {}, with its last layer", self.place);
            return weights;
        }
        log::info!("starting from {}, with a new last layer for these {} classes", self.place, classes.len());
        let mut fresh = Weights::initial(Architecture::of(&model, classes.len()), seed);
        // The last two parameters are the last layer's weights and bias.
        let kept = fresh.parameters.len() - 2;
        fresh.parameters[..kept].swap_with_slice(&mut weights.parameters[..kept]);
        Weights { statistics: weights.statistics, ..fresh }
    }
}
