//! A description's files: `network.json`, and a graph and a probe for each size.
//!
//! `dawnwatch.Run` adds a `network-ID.json` for each form that its model takes.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};
use dawnwatch_core::config::ImageSize;
use dawnwatch_core::run::names::EvalNames;
use dawnwatch_core::run::{parse_versioned, versioned};
use dawnwatch_core::units::WallTime;
use dawnwatch_models::checkpoint::binding::Slots;
use dawnwatch_runs::evidence::network::NamedBy;
use dawnwatch_storage::StorageHandle;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::probe::Probe;
use super::sources::Sources;

const MAX_JSON_BYTES: u64 = 64 << 20;
/// A graph has no weights, but may have large constants.
const MAX_GRAPH_BYTES: u64 = 2 << 30;

/// The serialised names of this and of its parts are a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Description {
    /// Its graphs have this in their names, so that none is taken for another description's.
    pub id: String,
    pub name: String,
    pub named_by: NamedBy,
    /// The network that the run's own records named, where the flag was given in spite of them.
    pub overrides: Option<String>,
    /// When `--rescore` last had the user's code build it. That covers what `sources` cannot show.
    pub rebuilt_at: Option<WallTime>,
    /// The files that the user's code built it from.
    #[serde(default)]
    pub sources: Sources,
    pub contents: Contents,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Contents {
    #[serde(flatten)]
    pub slots: Slots,
    /// timm's preprocessing for the architecture, or `Null`.
    pub timm_defaults: Value,
    /// The only size that it takes.
    pub image_size: Option<ImageSize>,
}

#[derive(Clone)]
pub struct Store {
    /// Where descriptions are written, and looked for first.
    pub outputs: StorageHandle,
    pub names: EvalNames,
    pub model_dir: StorageHandle,
}

const DESCRIPTION: &str = "network.json";

fn graph_name(folder: &str, id: &str, size: ImageSize) -> String {
    format!("{folder}/graph-{id}-{size}px.onnx")
}

fn probe_name(folder: &str, id: &str, size: ImageSize) -> String {
    format!("{folder}/probe-{id}-{size}px.json")
}

fn read_json<T: DeserializeOwned>(storage: &StorageHandle, name: &str) -> Result<Option<T>> {
    let Some(bytes) = storage.read(name, MAX_JSON_BYTES)? else { return Ok(None) };
    let explain =
        || format!("cannot use {} (delete its folder, and the network is described again)", storage.locate(name));
    parse_versioned(&bytes).map(Some).with_context(explain)
}

impl Store {
    /// One that belongs to no run.
    pub(super) fn in_folder(folder: &Path) -> Result<Self> {
        let storage = dawnwatch_storage::open(folder)?;
        Ok(Self { outputs: storage.clone(), names: EvalNames::default(), model_dir: storage })
    }

    /// This evaluation's own folder, and then the first evaluation's.
    fn places(&self) -> [(&StorageHandle, String); 3] {
        let first = EvalNames::default().network();
        [(&self.outputs, self.names.network()), (&self.outputs, first.clone()), (&self.model_dir, first)]
    }

    /// Also returns the name of its folder.
    pub fn description(&self) -> Result<Option<(Description, String)>> {
        for (storage, folder) in self.places() {
            if let Some(description) = read_json(storage, &format!("{folder}/{DESCRIPTION}"))? {
                return Ok(Some((description, folder)));
            }
        }
        Ok(None)
    }

    /// One of those that `dawnwatch.Run` has stored.
    pub(super) fn description_with_id(&self, id: &str) -> Result<Option<Description>> {
        if !id.chars().all(|c| c.is_ascii_alphanumeric()) {
            return Ok(None);
        }
        let read = |(storage, folder)| read_json(storage, &format!("{folder}/network-{id}.json")).transpose();
        self.places().into_iter().find_map(read).transpose()
    }

    /// Also removes the graphs of the description before, but for those of `dawnwatch.Run`, which cannot be made again.
    pub(super) fn replace_description(&self, description: &Description) -> Result<()> {
        let folder = self.names.network();
        let entries = self.outputs.list(&folder)?.unwrap_or_default();
        let kept: HashSet<&str> =
            entries.iter().filter_map(|entry| entry.name.strip_prefix("network-")?.strip_suffix(".json")).collect();
        for entry in &entries {
            let rest = entry.name.strip_prefix("graph-").or(entry.name.strip_prefix("probe-"));
            if rest.and_then(|rest| rest.split('-').next()).is_some_and(|id| !kept.contains(id)) {
                self.outputs.delete(&format!("{folder}/{}", entry.name))?;
            }
        }
        self.outputs.publish(&format!("{folder}/{DESCRIPTION}"), &serde_json::to_vec(&versioned(description))?)
    }

    pub(super) fn graph(&self, id: &str, size: ImageSize) -> Result<Option<(Vec<u8>, Probe)>> {
        for (storage, folder) in self.places() {
            if let Some(probe) = read_json(storage, &probe_name(&folder, id, size))?
                && let Some(graph) = storage.read(&graph_name(&folder, id, size), MAX_GRAPH_BYTES)?
            {
                return Ok(Some((graph, probe)));
            }
        }
        Ok(None)
    }

    /// Returns where it is.
    pub(super) fn add_graph(&self, id: &str, size: ImageSize, graph: &[u8], probe: &Probe) -> Result<String> {
        let folder = self.names.network();
        self.outputs.publish(&graph_name(&folder, id, size), graph)?;
        self.outputs.publish(&probe_name(&folder, id, size), &serde_json::to_vec(&versioned(probe))?)?;
        Ok(self.outputs.locate(&folder))
    }
}
