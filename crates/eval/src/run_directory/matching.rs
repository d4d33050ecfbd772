//! Settling a run again whenever the trainer's numbers tell more of its preprocessing.

use anyhow::{Result, bail};
use dawnwatch_core::config::{FloatType, ImageSize};
use dawnwatch_core::units::Step;
use dawnwatch_models::device::Device;
use dawnwatch_runs::evidence::Evidence;
use dawnwatch_runs::evidence::stored::StoredScores;
use dawnwatch_runs::flags::Flags;
use dawnwatch_runs::resolve::spec::{DataSpec, RunSpec};
use dawnwatch_runs::resolve::{Unresolved, resolve};
use dawnwatch_runs::trainers::interface::ReportedAccuracy;

use crate::confirmation::{Search, Trials};
use crate::engines::{Model, Planner};
use crate::open::Loader;
use crate::scoring::Scorer;

pub struct Matcher {
    flags: Flags,
    evidence: Evidence,
    stored: StoredScores,
    search: Search,
}

/// Opens a checkpoint with the loader, and says what size it is scored at, unless that is the run's.
pub type Open<'a> = &'a mut dyn FnMut(&Loader, Step) -> Option<(Model, Option<ImageSize>)>;

impl Matcher {
    /// `None` if the spec leaves nothing to match. The rest is what it was resolved from.
    pub fn new(spec: &RunSpec, flags: &Flags, evidence: Evidence, stored: &StoredScores) -> Option<Self> {
        let search = Search::new(spec.candidates.clone(), spec.checks.doubts.is_empty());
        search.is_open().then(|| Self { flags: flags.clone(), evidence, stored: stored.clone(), search })
    }

    pub fn is_open(&self) -> bool {
        self.search.is_open() && !self.evidence.matched.is_some_and(|found| found.is_sure)
    }

    /// Tries the checkpoints that are new. If that changes anything, it returns the new spec, which `scorer` then follows.
    pub fn advance(
        &mut self,
        validated: &[(Step, ReportedAccuracy)],
        loader: &Loader,
        open: Open,
        scorer: &mut Scorer,
    ) -> Result<Option<RunSpec>> {
        // The trainer's numbers are repeated as it made them, whatever this evaluation is to do otherwise.
        let weight_set = self.evidence.records.validated_weights.or(loader.weight_set);
        let loader = Loader { weight_set, ..loader.clone() };
        let planner = Planner::new(&Device { dtype: FloatType::Fp32, ..scorer.device().clone() }, scorer.batch_size());
        // A multi-label trainer's `accuracy` is no top-1.
        let Some(validation) = scorer.validation_mut().filter(|it| it.problem().is_single_label()) else {
            return Ok(None);
        };
        let open = &mut |step| open(&loader, step);
        let found =
            self.search.advance(validated, &mut Trials { open, validation, planner, classifiers: Default::default() });
        if std::mem::replace(&mut self.evidence.matched, found) == found {
            return Ok(None);
        }
        let spec = match resolve(&self.flags, &self.evidence, &self.stored) {
            Ok(spec) => spec,
            Err(Unresolved::Refused(error)) => return Err(error),
            Err(Unresolved::Needs(need)) => bail!("a match has changed what is needed of the run: {need:?}"),
        };
        validation.set_preprocessing(spec.transform.preprocessing());
        if matches!(spec.data, DataSpec::Images { allows_spare_outputs: true, .. }) {
            validation.allow_spare_outputs();
        }
        Ok(Some(spec))
    }
}
