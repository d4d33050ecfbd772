//! Keeps `export/best` and `export/final` in step with the scores, whatever was interrupted.

use std::collections::HashSet;

use anyhow::Result;
use dawnwatch_core::run::names::set_aside;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_models::checkpoint::native::Metadata;
use dawnwatch_models::export::best_and_final::{Contents, ExportId, ExportKind, NewExport};
use dawnwatch_runs::directory::TrainerState;
use dawnwatch_storage::lease::LeaseLost;
use dawnwatch_storage::local_path;

use super::hidden_exports::{hiding, set_hidden};
use super::interface::{Output, OutputContext};
use crate::attempt::NewScore;
use crate::engines::Model;
use crate::open::Checkpoint;

#[derive(PartialEq)]
enum Exported {
    /// The export holds the score's weights.
    UpToDate,
    /// It is not ours to make.
    Skipped,
    /// The step has no row, or its checkpoint is gone or holds other weights.
    Unavailable,
}

#[derive(Default)]
pub struct Exports {
    /// Whether a checkpoint has turned out to be no network of ours, which cannot be exported.
    is_other_network: bool,
    /// Whether the models have other names. `None` until the first write.
    are_hidden: Option<bool>,
    warnings_given: HashSet<String>,
}

impl Output for Exports {
    /// A failed export must not stop the scoring.
    fn before_score(&mut self, new: &NewScore, context: &mut OutputContext) -> Result<()> {
        if context.scores.would_be_best(&new.score)
            && let Err(error) = self.unless_claimed(context, |exports, context| {
                exports.export(context, ExportKind::Best, &new.score).map(drop)
            })
            && !error.is::<LeaseLost>()
        {
            self.warn_once(format!("{error:#}. Scoring goes on, and the export is made when it can be"));
        }
        Ok(())
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        if !self.is_other_network {
            self.unless_claimed(context, Self::update_best)?;
        }
        if !self.is_other_network && context.is_ending && context.lister.trainer() == TrainerState::Finished {
            self.update_final(context)?;
        }
        Ok(())
    }
}

impl Exports {
    /// Does the work with the models under other names, if the trainer may take them for its checkpoints.
    fn unless_claimed(
        &mut self,
        context: &mut OutputContext,
        work: impl FnOnce(&mut Self, &mut OutputContext) -> Result<()>,
    ) -> Result<()> {
        let is_within_run = local_path(context.storage, "").zip(local_path(context.model_dir, ""));
        let hides = context.run.directory.may_claim_exports()
            && is_within_run.is_some_and(|(outputs, run)| outputs.starts_with(run))
            && !(context.is_ending || context.lister.exits_when_idle());
        // With `--shared`, another evaluator may have renamed them since.
        if hides || self.are_hidden != Some(false) || context.is_ending {
            set_hidden(context.storage, &context.settings.names, hides)?;
        }
        if self.are_hidden.replace(hides) != Some(true) && hides {
            log::info!(
                "the exported models get their names when the run ends, in case the trainer takes them for its own"
            );
        }
        if !hides {
            return work(self, context);
        }
        work(self, &mut OutputContext { storage: &hiding(context.storage), run: &mut *context.run, ..*context })
    }

    /// Makes `export/best` the best of the checkpoints that still exist, or are exported already.
    fn update_best(&mut self, context: &mut OutputContext) -> Result<()> {
        Self::set_aside_abandoned(context)?;
        let mut candidates: HashSet<Step> = context.lister.checkpoints().keys().copied().collect();
        candidates.extend(ExportKind::Best.step(context.storage, &context.settings.names)?);
        while let Some(step) = context.scores.best_step(|step| candidates.contains(&step)) {
            if self.export_step(context, ExportKind::Best, step)? == Exported::Unavailable {
                candidates.remove(&step);
                continue;
            }
            if let Some(overall) = context.scores.best_step(|_| true)
                && overall != step
            {
                self.warn_once(format!(
                    "the best checkpoint, of step {overall}, is gone, so the export is of step {step}"
                ));
            }
            break;
        }
        Ok(())
    }

    fn set_aside_abandoned(context: &OutputContext) -> Result<()> {
        for export in [ExportKind::Best, ExportKind::Final] {
            let Contents::Ours { metrics, .. } = export.contents(context.storage, &context.settings.names)? else {
                continue;
            };
            let exported = &metrics.score.id;
            if context.scores.read(exported.step())?.is_some_and(|score| exported.is_abandoned_by(&score)) {
                let folder = export.folder(&context.settings.names);
                let kept = set_aside(context.storage, &folder)?;
                log::warn!("{} is from before the rollback, and is kept as {kept}", context.storage.locate(&folder));
            }
        }
        Ok(())
    }

    /// Makes `export/final` the run's last checkpoint, if that has a row.
    fn update_final(&mut self, context: &mut OutputContext) -> Result<()> {
        if let Some(step) = context.lister.last_step(context.backlog) {
            let is_left_out_by_once = !context.lister.checkpoints().contains_key(&step);
            if is_left_out_by_once || self.export_step(context, ExportKind::Final, step)? != Exported::Unavailable {
                return Ok(());
            }
        }
        if let Some(step) = ExportKind::Final.step(context.storage, &context.settings.names)? {
            self.warn_once(format!(
                "the last checkpoint has no whole score, so the final export is still of step {step}"
            ));
        }
        Ok(())
    }

    fn export_step(&mut self, context: &mut OutputContext, export: ExportKind, step: Step) -> Result<Exported> {
        match context.scores.read(step)? {
            Some(score) if score.covers_all_images() => self.export(context, export, &score),
            _ => Ok(Exported::Unavailable),
        }
    }

    fn export(&mut self, context: &mut OutputContext, export: ExportKind, score: &Score) -> Result<Exported> {
        let &mut OutputContext { settings, scorer, .. } = context;
        let Some(validation) = scorer.validation().filter(|_| !self.is_other_network) else {
            return Ok(Exported::Skipped);
        };
        let if_checkpoint_is_gone = match export.contents(context.storage, &settings.names)? {
            Contents::Ours { metrics, is_complete } if metrics.score.id.has_weights_of(score) => {
                if is_complete && metrics.score.id == ExportId::of(score) {
                    return Ok(Exported::UpToDate);
                }
                Exported::UpToDate
            }
            Contents::Foreign => {
                let folder = context.storage.locate(&export.folder(&settings.names));
                self.warn_once(format!(
                    "{folder} is not ours, and is left alone; --output_dir gives the exports another place"
                ));
                return Ok(Exported::Skipped);
            }
            Contents::Ours { .. } | Contents::Nothing | Contents::WithoutMetrics => Exported::Unavailable,
        };
        scorer.device().release_memory();
        let Some(checkpoint) = reopen(context, score) else { return Ok(if_checkpoint_is_gone) };
        let Model::Network { weights, spec } = checkpoint.model else {
            self.is_other_network = true;
            return Ok(Exported::Skipped);
        };
        let class_name = |label: usize| validation.class_names.get(label).cloned().unwrap_or_else(|| label.to_string());
        let saved = checkpoint.native.as_ref();
        let metadata = Metadata {
            run_id: score.conditions.run_id.clone(),
            step: score.step,
            epoch: score.epoch,
            image_size: score.image_size,
            saved_at: saved.map_or(score.evaluated_at, |saved| saved.saved_at),
            train_seconds: saved.map_or(0.0, |saved| saved.train_seconds),
            model: spec,
            classes: (0..weights.architecture.classes).map(class_name).collect(),
            preprocessing: validation.preprocessing(),
            assumed: Vec::new(),
        };
        let has_checkpoint = &|step| context.lister.checkpoints().contains_key(&step);
        let best_metric = context.criteria.best_metric(scorer.problem());
        let new = NewExport { weights, metadata: &metadata, score, best_metric, has_checkpoint };
        export.replace(context.storage, &settings.names, new)?;
        Ok(Exported::UpToDate)
    }

    fn warn_once(&mut self, message: String) {
        if !self.warnings_given.contains(&message) {
            log::warn!("{message}");
            self.warnings_given.insert(message);
        }
    }
}

/// `None` if the checkpoint is gone, or holds other weights than were scored.
fn reopen(context: &mut OutputContext, score: &Score) -> Option<Checkpoint> {
    let file = context.lister.checkpoints().get(&score.step)?;
    let (checkpoint, _) = context.run.open(score.step, file).ok()?;
    (score.weights.as_ref() == Some(&checkpoint.hash)).then_some(checkpoint)
}
