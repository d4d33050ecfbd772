//! Giving `resolve` the evidence that it asks for, and making a scorer of its answer.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use dawnwatch_core::run::image_place::ImagePlace;
use dawnwatch_data::DataSet;
use dawnwatch_models::checkpoint::Location;
use dawnwatch_models::device::Device;
use dawnwatch_runs::evidence::images::{DataRequest, ImageReader};
use dawnwatch_runs::evidence::network::{NetworkFacts, StoredNetwork, fits_resnet, shapes};
use dawnwatch_runs::evidence::records::Records;
use dawnwatch_runs::evidence::stored::StoredScores;
use dawnwatch_runs::evidence::{Evidence, Subject};
use dawnwatch_runs::flags::Flags;
use dawnwatch_runs::opening::ensure_not_deleted;
use dawnwatch_runs::resolve::spec::{DataSpec, RunSpec};
use dawnwatch_runs::resolve::{Need, NetworkSource, Unresolved, resolve};
use dawnwatch_runs::trainers::dawnwatch::images::OwnImages;
use dawnwatch_storage::local_path;

use super::pool::Pool;
use crate::engines::Planner;
use crate::engines::described::{DescribedNetwork, OwnNetworks, Store};
use crate::open::{Checkpoint, Expected, Loader, final_error};
use crate::scoring::{Scorer, SetSource, SmallCopies, Validation};
use crate::settings::ScoringSettings;

/// It keeps what it has opened on the way, so that nothing is opened twice.
pub struct Gatherer<'a> {
    flags: &'a Flags,
    pool: Pool,
    scoring: &'a ScoringSettings,
    store: Store,
    images: ImageReader,
    data: Option<(DataRequest, DataSet)>,
    pub loader: Loader,
    /// The one that the records are of, if it has been opened.
    pub checkpoint: Option<Checkpoint>,
}

impl<'a> Gatherer<'a> {
    pub fn new(flags: &'a Flags, scoring: &'a ScoringSettings, pool: Pool, store: Store, records: &Records) -> Self {
        let run_folder = local_path(&*store.model_dir, "");
        Self {
            pool,
            scoring,
            store,
            images: ImageReader { trainer: records.trainer, run_folder, cache_bytes: flags.data.cache_bytes },
            data: None,
            loader: Loader { expected: Expected::Native, weight_set: flags.weight_set },
            checkpoint: None,
            flags,
        }
    }

    /// Asks until `resolve` has its answer. `checkpoint` is where the records are from.
    pub fn settle(&mut self, evidence: &mut Evidence, stored: &StoredScores, checkpoint: &Location) -> Result<RunSpec> {
        let is_left_open = !self.flags.has_command() && self.flags.network.is_none();
        if is_left_open && !evidence.records.is_native() && !evidence.records.kind.is_graph() {
            evidence.stored_network = self.store.description()?.map(|(stored, folder)| StoredNetwork {
                named_by: stored.named_by,
                overrides: stored.overrides,
                folder,
            });
        }
        loop {
            let need = match resolve(self.flags, evidence, stored) {
                Ok(spec) => {
                    spec.warnings.iter().for_each(|warning| log::warn!("{warning}"));
                    return Ok(spec);
                }
                Err(Unresolved::Refused(error)) => return Err(error),
                Err(Unresolved::Needs(need)) => need,
            };
            match need {
                Need::FitsResnet => evidence.fits_resnet = Some(fits_resnet(checkpoint, &evidence.records.sidecar)),
                Need::Network(source) => {
                    let facts = self.network(source, checkpoint, evidence);
                    ensure_not_deleted(checkpoint)?;
                    evidence.network = Some(facts?);
                }
                Need::Images(request) => {
                    let (data, facts) = self.images.open(&request)?;
                    self.data = Some((request, data));
                    evidence.images = Some(facts);
                }
            }
        }
    }

    fn network(&mut self, source: NetworkSource, checkpoint: &Location, evidence: &Evidence) -> Result<NetworkFacts> {
        let is_graph = source == NetworkSource::Graph;
        let (store, shared) = (self.store.clone(), &self.pool.descriptions);
        let settings = || self.scoring.network.as_ref().context("its network needs Python");
        let in_common = |network, settings| {
            Expected::Described(Arc::new(OwnNetworks::with_common(network, self.store.clone(), shared, settings)))
        };
        self.loader.expected = match source {
            NetworkSource::TrainersLogits => {
                let name = evidence.records.run.pickled_model.clone().map(|name| name.value).unwrap_or_default();
                Expected::TrainersLogits(
                    settings().ok().map(|it| Arc::new(OwnNetworks::pickled(name, store, shared, it))),
                )
            }
            NetworkSource::Pickled(name) => {
                Expected::Described(Arc::new(OwnNetworks::pickled(name, store, shared, settings()?)))
            }
            NetworkSource::BuiltIn | NetworkSource::Graph => Expected::AnyFormat,
            NetworkSource::Command => Expected::LeftToCommand,
            NetworkSource::Stored => {
                let (stored, _) = store.description()?.context("the network's description has been deleted")?;
                in_common(DescribedNetwork::of_stored(stored, store, settings()?), settings()?)
            }
            NetworkSource::Recipe { recipe, named_by, overrides } => {
                let mut for_recipe = settings()?.clone();
                for_recipe.describes_afresh &= !self.has_other_data()?;
                let mut network =
                    DescribedNetwork::of_recipe(recipe, named_by, shapes(checkpoint)?, store, shared, &for_recipe)?;
                network.description.overrides = overrides;
                in_common(network, settings()?)
            }
            NetworkSource::Unnamed => {
                // A damaged file names nothing either.
                shapes(checkpoint)?;
                bail!(
                    "nothing names the network of {}; give --network timm:NAME, torchvision:NAME or FILE.py:FUNCTION",
                    checkpoint.path()
                );
            }
        };
        let load = || self.loader.load(&*checkpoint.storage, &checkpoint.name, &evidence.records.sidecar);
        self.checkpoint = match evidence.subject {
            Subject::Checkpoint(_) => Some(load().map_err(|error| final_error(&checkpoint.path(), error))?),
            // In a run, a failure is left for the scoring to report.
            _ => is_graph.then(|| load().ok()).flatten(),
        };
        let described = match &self.loader.expected {
            Expected::Described(network) => network.facts(),
            _ => NetworkFacts::default(),
        };
        Ok(NetworkFacts {
            own_size: self.checkpoint.as_ref().and_then(Checkpoint::own_image_size),
            takes_bytes: self.checkpoint.as_ref().is_some_and(|opened| opened.model.takes_bytes()),
            ..described
        })
    }

    /// Whether the flags name other images than the rows had. `--rescore` is then given for those, and not for the network.
    fn has_other_data(&self) -> Result<bool> {
        let (given, stored) =
            (self.flags.data.source.as_ref(), ImagePlace::read(&*self.store.outputs, &self.store.names)?);
        Ok(given.zip(stored).is_some_and(|(given, stored)| ImagePlace::of_data(given) != stored))
    }

    pub fn scorer(&mut self, spec: &RunSpec, device: &Device) -> Result<Scorer> {
        let device = spec.fp32_because.map_or_else(|| device.clone(), |reason| device.in_fp32(reason));
        let for_command = if let DataSpec::ForCommand(source) = &spec.data { source.as_ref() } else { None };
        let planner = Planner::new(&device, self.scoring.batch_size).sharing(&self.pool.plans, &self.pool.beginnings);
        Scorer::new(self.scoring, planner, for_command, || {
            let mut validation = self.validation(spec)?;
            spec.threshold.into_iter().for_each(|threshold| validation.set_threshold(threshold));
            Ok(validation)
        })
    }

    fn validation(&mut self, spec: &RunSpec) -> Result<Validation> {
        let preprocessing = spec.transform.preprocessing();
        match &spec.data {
            DataSpec::Unused | DataSpec::ForCommand(_) => bail!("no images are opened for an export or a command"),
            DataSpec::TrainersSet { set, classes, takes_logits } => {
                let source = SetSource { place: self.flags.data.snapshots.clone(), takes_logits: *takes_logits };
                Validation::of_trainer(set, source, classes, spec.tta, &self.flags.data, self.scoring)
            }
            DataSpec::OfOwnRun { run, uses_small_copies } => {
                let images = OwnImages { run, settings: &self.flags.data };
                let full = images.validation()?;
                let small = uses_small_copies.then(|| images.small_copies(full.val_split)).transpose();
                let small = small.context("--data_dir_small")?.flatten();
                let small = small.and_then(|(data, up_to)| SmallCopies::of(data, up_to));
                Validation::new(full, small, preprocessing, spec.tta, &self.flags.data, self.scoring)
            }
            DataSpec::Images { request, small_copies, allows_spare_outputs } => {
                let mut small = None;
                if let Some((request, up_to)) = small_copies.as_deref() {
                    small = SmallCopies::of(self.images.open(request).context("--data_dir_small")?.0, *up_to);
                }
                let data = match self.data.take().filter(|(opened, _)| opened == request) {
                    Some((_, data)) => data,
                    None => self.images.open(request)?.0,
                };
                let mut validation =
                    Validation::new(data, small, preprocessing, spec.tta, &self.flags.data, self.scoring)?;
                if *allows_spare_outputs {
                    validation.allow_spare_outputs();
                }
                Ok(validation)
            }
        }
    }
}
