//! The network of each checkpoint in a run. `dawnwatch.Run` and `dawnwatch run` record the model again whenever more
//! than its weights change: the first as a graph, and both as a pickle.

use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use dawnwatch_core::config::{ImageSize, cached_folder};
use dawnwatch_core::run::pickles;
use dawnwatch_models::checkpoint::NetworkRecipe;
use dawnwatch_runs::error::CheckpointError;
use dawnwatch_runs::evidence::network::{NamedBy, NetworkFacts};
use dawnwatch_runs::trainers::python_run::OwnRecord;
use dawnwatch_storage::locked;
use serde_json::Value;

use super::descriptions::Descriptions;
use super::network::DescribedNetwork;
use super::store::Store;
use crate::settings::{Engine, NetworkSettings};

const REMEDY: &str = "give --network FILE.py:FUNCTION";

/// A graph's id, a pickle's id, and the image size.
type Choice = (Option<String>, Option<String>, Option<ImageSize>);

pub struct OwnNetworks {
    /// For the checkpoints that name none. `None` in a run whose every checkpoint has a pickle.
    common: Option<Arc<DescribedNetwork>>,
    name: String,
    store: Store,
    shared: Descriptions,
    settings: NetworkSettings,
    latest: Mutex<Option<(Choice, Arc<DescribedNetwork>)>>,
}

impl OwnNetworks {
    pub fn with_common(
        common: DescribedNetwork,
        store: Store,
        shared: &Descriptions,
        settings: &NetworkSettings,
    ) -> Self {
        let name = common.description.name.clone();
        Self { common: Some(Arc::new(common)), ..Self::pickled(name, store, shared, settings) }
    }

    pub fn pickled(name: String, store: Store, shared: &Descriptions, settings: &NetworkSettings) -> Self {
        Self { common: None, name, store, shared: shared.clone(), settings: settings.clone(), latest: Mutex::default() }
    }

    pub fn facts(&self) -> NetworkFacts {
        let by_name = || NetworkFacts { name: Some(self.name.clone()), ..NetworkFacts::default() };
        self.common.as_ref().map_or_else(by_name, |common| common.facts())
    }

    pub fn of_checkpoint(&self, own: &OwnRecord) -> Result<Arc<DescribedNetwork>, CheckpointError> {
        if let Some(cause) = own.unscorable.clone() {
            return Err(CheckpointError::Unsuitable(cause));
        }
        let is_left_to_code = |common: &&Arc<DescribedNetwork>| {
            common.is_built() || (own.network.is_none() && common.description.named_by != NamedBy::Python)
        };
        if let Some(common) = self.common.as_ref().filter(is_left_to_code) {
            return Ok(common.clone());
        }
        if own.network.is_none() && own.pickled.is_none() {
            let cause = || own.undescribed.clone().unwrap_or(format!("its model was not recorded; {REMEDY}"));
            let common = self.common.clone().filter(|_| own.undescribed.is_none());
            return common.ok_or_else(|| CheckpointError::Unsuitable(cause()));
        }

        // A pickle may change with what the logits do not depend on, so it counts only where there is no graph.
        let by_graph = (own.network.clone(), None, own.image_size);
        let by_pickle = (None, own.pickled.clone(), None);
        let prefers_graph = own.network.is_some() && (self.settings.engine != Engine::Pytorch || own.pickled.is_none());
        let mut latest = locked(&self.latest);
        let mut open = |choice: Choice| {
            if let Some((_, network)) = latest.as_ref().filter(|(was, _)| *was == choice) {
                return Ok(network.clone());
            }
            // Its Python may need the memory.
            *latest = None;
            let network = match &choice {
                (Some(id), _, size) => self.proven(id, *size)?,
                (_, id, _) => self.unpickled(id.as_deref().unwrap_or_default()).map_err(unsuitable)?,
            };
            Ok(latest.insert((choice, Arc::new(network))).1.clone())
        };
        match prefers_graph.then(|| open(by_graph)) {
            Some(Err(CheckpointError::Unsuitable(cause))) if own.pickled.is_some() => {
                log::debug!("{cause}");
                open(by_pickle)
            }
            Some(outcome) => outcome,
            None => open(by_pickle),
        }
    }

    /// A graph that fails its probe costs only the rows of the checkpoints that name it.
    fn proven(&self, id: &str, size: Option<ImageSize>) -> Result<DescribedNetwork, CheckpointError> {
        let description = self.store.description_with_id(id).map_err(CheckpointError::StorageFailed)?;
        let missing = || CheckpointError::Unsuitable(format!("its network-{id}.json is not in eval.network; {REMEDY}"));
        let network = DescribedNetwork::of_stored(description.ok_or_else(missing)?, self.store.clone(), &self.settings);
        if let Some(size) = size.filter(|_| self.settings.engine != Engine::Pytorch) {
            network.prove(size).map_err(unsuitable)?;
        }
        Ok(network)
    }

    /// Its description is kept beside it, for every run of that model.
    fn unpickled(&self, id: &str) -> Result<DescribedNetwork> {
        let folder = cached_folder(pickles::FOLDER, id)?;
        let file = folder.join(pickles::OBJECT);
        ensure!(
            file.is_file(),
            "its model is in {} on the machine that trained it, and not here; {REMEDY}",
            folder.display()
        );
        let settings = self.settings.for_pickle(&file);
        let store = Store::in_folder(&folder)?;
        let recipe = NetworkRecipe::Pickled { file, name: self.name.clone() };
        DescribedNetwork::of_recipe(recipe, NamedBy::Run, Value::Null, store, &self.shared, &settings)
    }
}

fn unsuitable(error: anyhow::Error) -> CheckpointError {
    CheckpointError::Unsuitable(format!("{error:#}"))
}
