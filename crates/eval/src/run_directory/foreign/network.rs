//! Whether a checkpoint is a ResNet that we run ourselves, and otherwise which network Python is to build for it.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::{Origin, Sourced};
use dawnwatch_models::checkpoint::sidecar::{CONFIG, Sidecar};
use dawnwatch_models::checkpoint::tensors::TensorFiles;
use dawnwatch_models::checkpoint::weights::{self, ReadError};
use dawnwatch_models::checkpoint::{FormatError, Kind, NetworkRecipe};
use dawnwatch_runs::trainers::Description;
use dawnwatch_storage::Storage;
use serde_json::Value;

use crate::engines::described::{DescribedNetwork, NamedBy, Store};
use crate::settings::{Engine, NetworkSettings};

/// The first checkpoint, and what is recorded of it.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub files: &'a dyn Storage,
    pub name: &'a str,
    pub sidecar: &'a Sidecar,
    pub description: &'a Description,
}

impl Evidence<'_> {
    fn recipe(self) -> Option<Sourced<NetworkRecipe>> {
        let by_sidecar = self.sidecar.recipe.clone().map(|recipe| Sourced::recorded(recipe, CONFIG));
        self.description.recipe.clone().or(by_sidecar)
    }

    /// A file that cannot be read is left for the scoring to report.
    fn is_plain_resnet(self, recipe: &NetworkRecipe) -> bool {
        let read = || weights::read(self.files, self.name, None, self.sidecar, dawnwatch_runs::trainers::notes);
        let is_named_otherwise = self.sidecar.unsupported_feature.is_some();
        recipe.may_be_plain_resnet()
            && !is_named_otherwise
            && !matches!(read(), Err(ReadError::Format(FormatError::Unsuitable(_))))
    }

    fn shapes(self) -> Result<Value> {
        let read = || -> Result<Value, ReadError> {
            let files = TensorFiles::read(self.files, self.name)?;
            Ok(files.tensors()?.into_iter().map(|(name, tensor)| (name, tensor.shape)).collect())
        };
        read().with_context(|| format!("cannot use {}", self.files.locate(self.name)))
    }
}

/// Whether [`choose`] failed only because of the file that it was given.
pub fn is_damage(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ReadError::Gone | ReadError::Format(FormatError::Damaged(_))))
}

/// `None` if the checkpoint is read without Python.
pub fn choose(
    evidence: Evidence,
    store: Store,
    settings: &NetworkSettings,
) -> Result<Option<Sourced<Arc<DescribedNetwork>>>> {
    let place = evidence.files.locate(evidence.name);
    let kind = Kind::of(evidence.name);
    let wants_pytorch = settings.engine == Engine::Pytorch;
    if !matches!(kind, Kind::Tensors | Kind::Keras) {
        ensure!(
            settings.named.is_none() && !wants_pytorch,
            "{place} is not PyTorch's or Keras's; leave out --network and --engine"
        );
        return Ok(None);
    }
    let recipe = settings.named.clone().map(Sourced::flag).or_else(|| evidence.recipe());
    let is_flag = settings.named.is_some();
    // The user's own word for the network holds until `--rescore`, but their code runs only while they name it.
    let stored = if is_flag { None } else { store.description()? };
    let named_by_run = evidence.recipe().map(|recipe| recipe.value.to_string());
    let stored = stored.filter(|(stored, _)| match stored.named_by {
        NamedBy::Flag => stored.overrides == named_by_run && !(settings.describes_afresh && recipe.is_some()),
        NamedBy::Python => evidence.description.is_described,
        NamedBy::Run => false,
    });
    if let Some((stored, folder)) = stored {
        return Ok(Some(Sourced::recorded(Arc::new(DescribedNetwork::of_stored(stored, store, settings)), &folder)));
    }
    let Some(Sourced { value: recipe, origin }) = recipe else {
        if wants_pytorch || kind == Kind::Keras || evidence.description.is_described {
            // A damaged file names nothing either.
            evidence.shapes()?;
            bail!(
                "nothing names the network of {place}; give --network timm:NAME, torchvision:NAME or FILE.py:FUNCTION"
            );
        }
        return Ok(None);
    };
    if !wants_pytorch && evidence.is_plain_resnet(&recipe) {
        return Ok(None);
    }
    let named_by = if origin == Origin::Flag { NamedBy::Flag } else { NamedBy::Run };
    let mut network = DescribedNetwork::of_recipe(recipe, named_by, evidence.shapes()?, store, settings)?;
    network.description.overrides = named_by_run.filter(|_| is_flag);
    Ok(Some(Sourced { value: Arc::new(network), origin }))
}
