//! Keeps `export/best` and `export/final` in step with the scores, whatever was interrupted.

use std::collections::HashSet;

use anyhow::Result;
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::run::names::set_aside;
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_models::export::best_and_final::{Contents, ExportId, ExportKind, NewExport};
use dawnwatch_models::export::{About, Export};
use dawnwatch_report::Point;
use dawnwatch_runs::directory::TrainerState;
use dawnwatch_storage::lease::LeaseLost;
use dawnwatch_storage::{ensure_room, local_path};

use super::hidden_exports::{hiding, set_hidden};
use super::interface::{Output, OutputContext};
use crate::attempt::NewScore;
use crate::scored_weights;
use crate::script_data::ScriptData;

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
    /// Whether the checkpoints have turned out to be of a kind that is not exported.
    is_other_network: bool,
    /// Whether the models have other names. `None` until the first write.
    are_hidden: Option<bool>,
    warnings_given: HashSet<String>,
}

impl Output for Exports {
    /// A failed export must not stop the scoring.
    fn before_score(&mut self, new: &NewScore, context: &mut OutputContext) -> Result<()> {
        if context.scores.would_be_best(&new.score)
            && context.averages.better_than(&Point::of(&new.score, context.settings.clock)).is_none()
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

    /// Makes `export/best` the best of the checkpoints and their means that still exist, or are exported already.
    fn update_best(&mut self, context: &mut OutputContext) -> Result<()> {
        Self::set_aside_abandoned(context)?;
        let best_row = context.scores.best_step(|_| true).map(|step| &context.scores.points()[&step]);
        if let Some(step) = best_row.and_then(|row| context.averages.better_than(row))
            && let Some(mean) = context.averages.read(context.storage, step)?
            && self.export(context, ExportKind::Best, &mean)? != Exported::Unavailable
        {
            return Ok(());
        }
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
        let files = context.lister.checkpoints();
        let reopened =
            scored_weights::reopen(score, |it| context.run.weights(it.step, files.get(&it.step), &it.weights));
        let Ok(checkpoint) = reopened else { return Ok(if_checkpoint_is_gone) };
        let about = scored_weights::about(score, &checkpoint, &validation.class_names);
        // A superseded row's own has been put right since.
        let preprocessing = about.preprocessing.map(|_| validation.preprocessing());
        let about = About { preprocessing, transform: ScriptData::transform_in(context.model_dir), ..about };
        // People train an adapter so as not to store whole models.
        let is_wanted = settings.averages || !checkpoint.model.is_adapted();
        let shape = validation.shape_at(score.image_size);
        let Some(network) = is_wanted.then(|| checkpoint.model.into_exported(shape)).transpose()?.flatten() else {
            self.is_other_network = true;
            return Ok(Exported::Skipped);
        };
        let checkpoint_bytes = files.get(&score.step).map_or(0, |file| file.size);
        let has_room = |folder| ensure_room(folder, 2 * network.weight_bytes() as u64, checkpoint_bytes);
        if let Some(Err(error)) = local_path(context.storage, "").as_deref().map(has_room) {
            self.warn_once(format!("{error:#}, so nothing is exported"));
            return Ok(Exported::Skipped);
        }
        let has_checkpoint = &|step| files.contains_key(&step);
        let best_metric = context.criteria.best_metric(scorer.problem());
        let new = NewExport { export: Export { network, about }, score, best_metric, has_checkpoint };
        export.replace(context.storage, &settings.names, new)?;
        if settings.averages && export == ExportKind::Best {
            let kind = if score.averaged.is_empty() { "checkpoint of" } else { "average up to" };
            log::info!("{} has the {kind} epoch {}", export.folder(&settings.names), format_epoch(score.epoch));
        }
        Ok(Exported::UpToDate)
    }

    fn warn_once(&mut self, message: String) {
        if !self.warnings_given.contains(&message) {
            log::warn!("{message}");
            self.warnings_given.insert(message);
        }
    }
}
