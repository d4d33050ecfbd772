//! One described network: its description, its graphs, and Python where there is no graph.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use dawnwatch_core::config::{FloatType, ImageSize, InputShape};
use dawnwatch_core::units::WallTime;
use dawnwatch_formats::onnx::ExternalFile;
use dawnwatch_models::checkpoint::binding::{BoundWeights, Slots};
use dawnwatch_models::checkpoint::{NetworkRecipe, entries};
use dawnwatch_models::export;
use dawnwatch_runs::evidence::network::{NamedBy, NetworkFacts};
use dawnwatch_storage::locked;
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use super::cache;
use super::descriptions::{Descriptions, ProvenGraph};
use super::merging;
use super::python_engine::PythonEngine;
use super::sources::Sources;
use super::store::{Description, Store};
use super::tracing;
use super::worker::{Blueprint, Built, Worker};
use crate::classifier::Classifier;
use crate::engines::graph::Planner;
use crate::engines::onnx::Onnx;
use crate::settings::{Engine, NetworkSettings};

/// A larger network is built again for its graph, since reading a checkpoint takes twice its size for a moment.
const MOST_WEIGHTS_KEPT: usize = 100_000_000;

pub struct DescribedNetwork {
    pub description: Description,
    /// Whether the code that `--network` names has been edited since the stored description was made.
    has_edited_code: bool,
    /// `None` if the description was stored, and nothing names the network now.
    blueprint: Option<Blueprint>,
    store: Store,
    /// Only where this process has built the network, or found it there.
    in_cache: Option<Store>,
    shared: Descriptions,
    settings: NetworkSettings,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By size. `None` where Python has to do the scoring.
    graphs: BTreeMap<ImageSize, Option<Arc<[u8]>>>,
    /// The process that has just built the network, until the first graph has been made.
    builder: Option<Worker>,
    /// Whether the run still has to store the description.
    is_new: bool,
    engine: Option<Arc<PythonEngine>>,
}

/// Changes whenever the recipe does, or the files that it is built from.
fn id_of(recipe: &NetworkRecipe, shapes: &Value, sources: &Sources) -> Result<String> {
    let mut hash = Xxh3::new();
    match recipe {
        NetworkRecipe::Code { file, function } => {
            hash.update(
                &std::fs::read(file).with_context(|| format!("cannot read {}; check --network", file.display()))?,
            );
            hash.update(function.as_bytes());
        }
        _ => hash.update(&serde_json::to_vec(recipe)?),
    }
    // These decide the number of classes.
    let extents: BTreeSet<u64> =
        entries(shapes).filter_map(|(_, shape)| shape[0].as_u64()).filter(|&rows| rows > 1).collect();
    hash.update(format!("{extents:?}").as_bytes());
    hash.update(sources.hashes().concat().as_bytes());
    Ok(hash.digest().to_string())
}

impl DescribedNetwork {
    /// Takes the stored description if it is of this recipe. `shapes` are those of a checkpoint's tensors.
    pub fn of_recipe(
        recipe: NetworkRecipe,
        named_by: NamedBy,
        shapes: Value,
        store: Store,
        shared: &Descriptions,
        settings: &NetworkSettings,
    ) -> Result<Self> {
        let name = recipe.to_string();
        let code = if let NetworkRecipe::Code { file, .. } = &recipe { Some(file.clone()) } else { None };
        let is_code = code.is_some();
        let blueprint = Blueprint { recipe, shapes };
        let id_with = |sources: &Sources| id_of(&blueprint.recipe, &blueprint.shapes, sources);
        // Two numbers of classes have one id if other layers have both as their widths.
        let has_its_classes = |known: &Description| {
            blueprint.recipe.is_the_users() || !known.contents.slots.are_contradicted_by(&blueprint.shapes)
        };
        let mut state = State::default();
        let stored = store.description()?.map(|(stored, _)| stored).filter(|stored| stored.name == name);
        let (stored, rebuilt_at) = if settings.describes_afresh {
            (None, is_code.then(WallTime::now))
        } else {
            let rebuilt_at = stored.as_ref().and_then(|stored| stored.rebuilt_at);
            (stored, rebuilt_at)
        };
        let stored_id = stored.as_ref().map(|stored| (stored.id.clone(), stored.sources.is_empty()));
        let expected_id = id_with(stored.as_ref().map_or(&Sources::default(), |stored| &stored.sources))?;
        let is_current = |stored: &Description| {
            stored.id == expected_id && code.as_ref().is_none_or(|file| stored.sources.are_current_for(file))
        };
        let stored = stored.filter(is_current).filter(has_its_classes);
        state.is_new = stored.is_none();
        let serves = |other: &Description| {
            let has_same_code = code.as_ref().is_none_or(|file| other.sources.are_current_for(file));
            let has_same_id = || id_with(&other.sources).is_ok_and(|id| id == other.id);
            other.name == name && has_same_code && has_same_id() && has_its_classes(other)
        };
        let known = stored.or_else(|| shared.find(serves).map(|other| Description { rebuilt_at, ..other }));
        let in_cache = known.is_none().then(|| cache::store_for(&blueprint, settings)).flatten();
        let cached = || {
            let cache = in_cache.as_ref().filter(|_| !settings.describes_afresh)?;
            let (found, _) = cache.description().ok()?.filter(|(found, _)| serves(found))?;
            shared.add(&found);
            Some(found)
        };
        let description = match known.or_else(cached) {
            Some(known) => Description { named_by, ..known },
            None => {
                log::info!("building {name} with {}", settings.python.display());
                let (worker, Built { contents, sources, .. }) = Worker::build(&blueprint, settings, "cpu")?;
                state.builder = (contents.slots.count() <= MOST_WEIGHTS_KEPT).then_some(worker);
                let sources = code.map(|file| Sources::read(sources.into_iter().chain([file]))).unwrap_or_default();
                let built = Description {
                    id: id_with(&sources)?,
                    name,
                    named_by,
                    overrides: None,
                    rebuilt_at,
                    sources,
                    contents,
                };
                shared.add(&built);
                let _only_saves_time = in_cache.as_ref().map(|cache| cache.replace_description(&built));
                built
            }
        };
        // A description that lists no sources can only show a change in the named file.
        let has_edited_code = is_code
            && stored_id.is_some_and(|(id, lists_none)| id != *if lists_none { &expected_id } else { &description.id });
        let stored = Self::of_stored(description, store, settings);
        let (blueprint, shared) = (Some(blueprint), shared.clone());
        Ok(Self { has_edited_code, blueprint, in_cache, shared, state: Mutex::new(state), ..stored })
    }

    pub fn of_stored(description: Description, store: Store, settings: &NetworkSettings) -> Self {
        let (settings, shared) = (settings.clone(), Descriptions::default());
        Self {
            description,
            has_edited_code: false,
            blueprint: None,
            store,
            in_cache: None,
            shared,
            settings,
            state: Mutex::default(),
        }
    }

    /// Whether Python can build it.
    pub fn is_built(&self) -> bool {
        self.blueprint.is_some()
    }

    /// Fails unless it has a stored graph of this size that passes its probe.
    pub(super) fn prove(&self, size: ImageSize) -> Result<()> {
        let mut state = locked(&self.state);
        let graph = self.graph(InputShape::rgb(size), &mut state)?;
        state.graphs.insert(size, graph);
        Ok(())
    }

    pub fn facts(&self) -> NetworkFacts {
        let Description { name, named_by, rebuilt_at, contents, .. } = &self.description;
        let rebuilt = rebuilt_at.map(|time| format!(", as built at {time}")).unwrap_or_default();
        NetworkFacts {
            name: Some(name.clone()),
            flag_value: (*named_by == NamedBy::Flag).then(|| format!("{name}{rebuilt}")),
            has_edited_code: self.has_edited_code,
            timm_defaults: contents.timm_defaults.clone(),
            described_size: contents.image_size,
            ..NetworkFacts::default()
        }
    }

    pub fn slots(&self) -> &Slots {
        &self.description.contents.slots
    }

    /// `why` begins the message if the user has not named the network.
    fn blueprint(&self, why: impl FnOnce() -> String) -> Result<&Blueprint> {
        self.blueprint.as_ref().with_context(|| {
            format!(
                "{}, so Python has to build {}. Give --network FILE.py:FUNCTION, or `network=` to dawnwatch.Run",
                why(),
                self.description.name
            )
        })
    }

    pub fn classifier(
        &self,
        weights: Vec<Vec<f32>>,
        planner: &mut Planner,
        shape: InputShape,
    ) -> Result<Box<dyn Classifier>> {
        let mut state = locked(&self.state);
        if let Some(graph) = self.graph_for_checkpoint(shape, &mut state)? {
            return Ok(Box::new(Onnx::with_weights(&graph, weights, shape.channels)?.into_classifier(planner, shape)?));
        }
        let engine = match &state.engine {
            Some(engine) => engine.clone(),
            None => {
                let blueprint = self.blueprint(|| "--engine pytorch is given".into())?;
                if planner.device.dtype != FloatType::Fp32 {
                    log::warn!("--dtype {} is unused: PyTorch scores in fp32", planner.device.dtype);
                }
                let start = || PythonEngine::new(blueprint.clone(), self.slots().slots.clone(), self.settings.clone());
                state.engine.insert(self.shared.engine(&self.description, start)).clone()
            }
        };
        Ok(Box::new(engine.classifier(ExternalFile::of_tensors(weights).into_bytes(), shape, planner.largest_batch)?))
    }

    pub fn is_adapted(&self) -> bool {
        matches!(self.blueprint, Some(Blueprint { recipe: NetworkRecipe::Adapted { .. }, .. }))
    }

    /// An adapter is merged into its base model.
    pub fn exported(&self, weights: BoundWeights, shape: InputShape) -> Result<export::Described> {
        if let Some(blueprint) = self.blueprint.as_ref().filter(|_| self.is_adapted()) {
            return merging::merged(blueprint, &self.settings, weights, shape);
        }
        Ok(export::Described {
            name: self.description.name.clone(),
            recipe: self.blueprint.as_ref().map(|blueprint| blueprint.recipe.clone()),
            is_built_for_a_size: self.description.contents.image_size.is_some(),
            slots: self.slots().slots.clone(),
            graph: self.graph_for_checkpoint(shape, &mut locked(&self.state))?,
            weights,
        })
    }

    /// `None` where Python has to do the scoring.
    fn graph_for_checkpoint(&self, shape: InputShape, state: &mut State) -> Result<Option<Arc<[u8]>>> {
        let size = shape.size;
        // The code may be edited while a run goes on, so only the first checkpoint asks.
        if self.blueprint.is_none()
            && state.graphs.is_empty()
            && let Some(file) = self.description.sources.first_edited()
        {
            bail!("{file} has changed since {} was described; give --network again", self.description.name);
        }
        // A checkpoint has fitted the new description, so it may take the place of a stored one.
        if state.is_new {
            self.store.replace_description(&self.description)?;
            state.is_new = false;
        }
        if !state.graphs.contains_key(&size) {
            let graph = if self.settings.engine == Engine::Pytorch { None } else { self.graph(shape, state)? };
            state.graphs.insert(size, graph);
            state.builder = None;
        }
        Ok(state.graphs[&size].clone())
    }

    /// The stored graph, or else a new one. `None` if there can be none, which the log then explains.
    fn graph(&self, shape: InputShape, state: &mut State) -> Result<Option<Arc<[u8]>>> {
        let size = shape.size;
        let Description { id, name, .. } = &self.description;
        let mut cause = format!("it is not described at {size} pixels");
        let is_stored_one_wanted = self.blueprint.is_none() || !self.settings.describes_afresh;
        if let Some((graph, probe)) = self.store.graph(id, size)?.filter(|_| is_stored_one_wanted) {
            match probe.check(&graph, self.slots(), size) {
                Ok(()) => return Ok(Some(graph.into())),
                Err(error) => cause = format!("{error:#}"),
            }
        }
        let blueprint = self.blueprint(|| cause)?;
        let (began, known) =
            (Instant::now(), self.shared.graph(&self.description, size).or_else(|| self.cached_graph(size).map(Some)));
        let mut builder = state.builder.take();
        let mut start = || builder.take().map_or_else(|| Ok(Worker::build(blueprint, &self.settings, "cpu")?.0), Ok);
        let made = known.clone().map_or_else(|| tracing::graph(name, self.slots(), shape, &mut start), Ok)?;
        self.shared.add_graph(&self.description, size, made.clone());
        let Some((graph, probe)) = made.as_deref() else { return Ok(None) };
        let place = self.store.add_graph(id, size, graph, probe)?;
        if known.is_none() {
            let _only_saves_time = self.in_cache.as_ref().map(|cache| cache.add_graph(id, size, graph, probe));
            log::info!("described {name} at {size} pixels in {:.1} s, in {place}", began.elapsed().as_secs_f64());
        }
        Ok(Some(graph[..].into()))
    }

    fn cached_graph(&self, size: ImageSize) -> ProvenGraph {
        let (graph, probe) = self.in_cache.as_ref()?.graph(&self.description.id, size).ok()??;
        probe.check(&graph, self.slots(), size).is_ok().then(|| Arc::new((graph, probe)))
    }
}
