//! The stage that keeps `export/best` and `export/final` in step with the scores, whatever was interrupted.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use dawnwatch_core::config::{Metric, Preprocessing};
use dawnwatch_core::run::names::{EvalNames, set_aside};
use dawnwatch_core::run::score::Score;
use dawnwatch_core::units::Step;
use dawnwatch_models::checkpoint::native::Metadata;
use dawnwatch_models::device::Device;
use dawnwatch_models::export::best_and_final::{Contents, ExportId, ExportKind, NewExport};
use dawnwatch_storage::lease::LeaseLost;
use dawnwatch_storage::{Entry, Storage};

use super::engines::Model;
use super::open::Checkpoint;
use super::run_directory::RunDirectory;
use super::score_store::ScoreStore;
use super::scoring::Validation;
use super::settings::OutputSettings;

/// What the exporter borrows from the other stages.
pub struct ExportInputs<'a> {
    /// Where the exports are written.
    pub outputs: &'a dyn Storage,
    pub run: &'a mut dyn RunDirectory,
    pub checkpoints: &'a BTreeMap<Step, Entry>,
    pub scores: &'a ScoreStore,
}

/// What an export's `config.json` says besides the network.
struct ExportConfig {
    preprocessing: Preprocessing,
    class_names: Vec<String>,
}

#[derive(PartialEq)]
enum Exported {
    /// The export holds the score's weights.
    UpToDate,
    /// It is not ours to make.
    Skipped,
    /// The step has no row, or its checkpoint is gone or holds other weights.
    Unavailable,
}

pub struct Exporter {
    names: EvalNames,
    best_metric: Metric,
    device: Device,
    /// `None` if nothing is exported: with `--skip_export`, with `--eval_command`, or for ONNX and TFLite files.
    config: Option<ExportConfig>,
    /// Whether there are scores that `export/best` has not been checked against.
    needs_check: bool,
    warnings_given: HashSet<String>,
}

impl Exporter {
    pub fn new(settings: &OutputSettings, validation: Option<&Validation>, device: &Device) -> Self {
        let config = match validation {
            Some(validation) if settings.write_exports => Some(ExportConfig {
                preprocessing: validation.preprocessing(),
                class_names: validation.class_names().to_vec(),
            }),
            _ => None,
        };
        Self {
            names: settings.names.clone(),
            best_metric: settings.criteria.best_metric,
            device: device.clone(),
            config,
            needs_check: true,
            warnings_given: HashSet::new(),
        }
    }

    pub fn request_check(&mut self) {
        self.needs_check = true;
    }

    /// Whether [`Self::update_best`] should be called now.
    pub fn take_check_request(&mut self) -> bool {
        let was_requested = std::mem::take(&mut self.needs_check);
        was_requested && self.config.is_some()
    }

    /// A failed export must not stop the scoring.
    pub fn note_failure(&mut self, error: &anyhow::Error) {
        if error.is::<LeaseLost>() {
            self.request_check();
        } else {
            self.warn_once(format!("{error:#}. Scoring goes on, and the export is made when it can be"));
        }
    }

    /// For a score that is about to be stored as the best.
    pub fn export_new_best(&mut self, inputs: &mut ExportInputs, score: &Score) {
        if let Err(error) = self.export(inputs, ExportKind::Best, score) {
            self.note_failure(&error);
        }
    }

    /// Makes `export/best` the best of the checkpoints that still exist, or are exported already.
    pub fn update_best(&mut self, inputs: &mut ExportInputs) -> Result<()> {
        if self.config.is_none() {
            return Ok(());
        }
        self.set_aside_abandoned(inputs)?;
        let mut candidates: HashSet<Step> = inputs.checkpoints.keys().copied().collect();
        candidates.extend(ExportKind::Best.step(inputs.outputs, &self.names)?);
        while let Some(step) = inputs.scores.best_step(|step| candidates.contains(&step)) {
            if self.export_step(inputs, ExportKind::Best, step)? == Exported::Unavailable {
                candidates.remove(&step);
                continue;
            }
            if let Some(overall) = inputs.scores.best_step(|_| true)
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

    fn set_aside_abandoned(&self, inputs: &ExportInputs) -> Result<()> {
        for export in [ExportKind::Best, ExportKind::Final] {
            let Contents::Ours { metrics, .. } = export.contents(inputs.outputs, &self.names)? else { continue };
            let exported = &metrics.score.id;
            if inputs.scores.read(exported.step())?.is_some_and(|score| exported.is_abandoned_by(&score)) {
                let folder = export.folder(&self.names);
                let kept = set_aside(inputs.outputs, &folder)?;
                log::warn!("{} is from before the rollback, and is kept as {kept}", inputs.outputs.locate(&folder));
            }
        }
        Ok(())
    }

    /// Makes `export/final` the run's last checkpoint, if that has a row.
    pub fn update_final(&mut self, inputs: &mut ExportInputs, last_step: Option<Step>) -> Result<()> {
        if self.config.is_none() {
            return Ok(());
        }
        if let Some(step) = last_step {
            let is_left_out_by_once = !inputs.checkpoints.contains_key(&step);
            if is_left_out_by_once || self.export_step(inputs, ExportKind::Final, step)? != Exported::Unavailable {
                return Ok(());
            }
        }
        if let Some(step) = ExportKind::Final.step(inputs.outputs, &self.names)? {
            self.warn_once(format!(
                "the last checkpoint has no whole score, so the final export is still of step {step}"
            ));
        }
        Ok(())
    }

    fn export_step(&mut self, inputs: &mut ExportInputs, export: ExportKind, step: Step) -> Result<Exported> {
        match inputs.scores.read(step)? {
            Some(score) if score.covers_all_images() => self.export(inputs, export, &score),
            _ => Ok(Exported::Unavailable),
        }
    }

    fn export(&mut self, inputs: &mut ExportInputs, export: ExportKind, score: &Score) -> Result<Exported> {
        let Some(config) = &self.config else { return Ok(Exported::Skipped) };
        let if_checkpoint_is_gone = match export.contents(inputs.outputs, &self.names)? {
            Contents::Ours { metrics, is_complete } if metrics.score.id == ExportId::of(score) => {
                if is_complete {
                    return Ok(Exported::UpToDate);
                }
                Exported::UpToDate
            }
            Contents::Foreign => {
                let folder = inputs.outputs.locate(&export.folder(&self.names));
                self.warn_once(format!(
                    "{folder} is not ours, and is left alone; --output_dir gives the exports another place"
                ));
                return Ok(Exported::Skipped);
            }
            Contents::Ours { .. } | Contents::Nothing | Contents::WithoutMetrics => Exported::Unavailable,
        };
        self.device.release_memory();
        let Some(checkpoint) = reopen(inputs, score) else { return Ok(if_checkpoint_is_gone) };
        let Model::Network { weights, spec } = checkpoint.model else {
            self.config = None;
            return Ok(Exported::Skipped);
        };
        let class_name = |label: usize| config.class_names.get(label).cloned().unwrap_or_else(|| label.to_string());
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
            preprocessing: config.preprocessing,
        };
        let has_checkpoint = &|step| inputs.checkpoints.contains_key(&step);
        let new = NewExport { weights, metadata: &metadata, score, best_metric: self.best_metric, has_checkpoint };
        export.replace(inputs.outputs, &self.names, new)?;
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
fn reopen(inputs: &mut ExportInputs, score: &Score) -> Option<Checkpoint> {
    let file = inputs.checkpoints.get(&score.step)?;
    let (checkpoint, _) = inputs.run.open(score.step, file).ok()?;
    (score.weights.as_ref() == Some(&checkpoint.hash)).then_some(checkpoint)
}
