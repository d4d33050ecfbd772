//! The scoring stage: from a model to counts, by our own pass over the validation images or by the user's program.

mod batches;
mod command;
mod counting;
mod expected_classes;
mod image_pool;
mod predictions;
mod process;
mod request;
mod resized;
mod slices;
mod trainers_images;
mod validation;
mod views;

use std::fmt;

use anyhow::{Result, anyhow};

#[cfg(test)]
pub use counting::count;
pub use image_pool::ImagePool;
pub use predictions::image_cell;
pub use process::end_programs;
pub use request::ScoreRequest;
pub use trainers_images::SetSource;
pub use validation::{SmallCopies, Validation};

use dawnwatch_core::config::{DataSource, FloatType, Normalization};
use dawnwatch_core::progress::{Progress, counted};
use dawnwatch_core::run::conditions::{DataId, ScoredBy};
use dawnwatch_core::run::tally::Tally;
use dawnwatch_metrics::{Answers, Problem};
use dawnwatch_models::device::{Device, DeviceFailure};
use dawnwatch_runs::error::CheckpointError;

use super::classifier::{Classifier, ComputedBy};
use super::engines::{Model, Planner};
use super::settings::ScoringSettings;
use command::CommandScorer;

pub struct Scorer {
    kind: Kind,
    planner: Planner,
    save_predictions: bool,
}

enum Kind {
    BuiltIn(Box<Validation>),
    Command(CommandScorer),
}

#[derive(Default)]
pub struct ScoreResult {
    pub tally: Tally,
    /// `None` with `--eval_command`.
    pub computed_by: Option<ComputedBy>,
    /// Empty with `--eval_command`.
    pub answers: Answers,
    /// The name of each answer's image.
    pub images: Vec<String>,
    /// The predictions as a table, with `--save_predictions`.
    pub predictions_file: Option<Vec<u8>>,
}

/// What a score from this scorer includes. A stored score that has less is made again.
#[derive(Default)]
pub struct Coverage {
    pub images: u64,
    /// The fingerprint of `--slices`.
    pub sliced_by: Option<String>,
    pub predictions: bool,
    /// Whether there are logits, and so every metric.
    pub has_logits: bool,
}

impl Scorer {
    /// With `--eval_command`, the program is told of `data`. Otherwise `load_images` is called.
    pub fn new(
        settings: &ScoringSettings,
        planner: Planner,
        data: Option<&DataSource>,
        load_images: impl FnOnce() -> Result<Validation>,
    ) -> Result<Self> {
        let kind = match &settings.command {
            Some(command) => Kind::Command(CommandScorer::new(command.clone(), settings.command_timeout, data)?),
            None => Kind::BuiltIn(Box::new(load_images()?)),
        };
        Ok(Self { kind, planner, save_predictions: settings.save_predictions })
    }

    pub fn device(&self) -> &Device {
        &self.planner.device
    }

    /// `None` with `--eval_command`, which reads the images itself.
    pub fn validation(&self) -> Option<&Validation> {
        match &self.kind {
            Kind::BuiltIn(validation) => Some(validation),
            Kind::Command(_) => None,
        }
    }

    pub fn validation_mut(&mut self) -> Option<&mut Validation> {
        match &mut self.kind {
            Kind::BuiltIn(validation) => Some(validation),
            Kind::Command(_) => None,
        }
    }

    /// As far as the data names them.
    pub fn class_names(&self) -> &[String] {
        self.validation().map_or(&[], |validation| &validation.class_names)
    }

    pub fn problem(&self) -> Problem {
        self.validation().map_or(Problem::SingleLabel, Validation::problem)
    }

    pub fn batch_size(&self) -> usize {
        self.planner.largest_batch
    }

    pub fn into_validation(self) -> Option<Validation> {
        match self.kind {
            Kind::BuiltIn(validation) => Some(*validation),
            Kind::Command(_) => None,
        }
    }

    /// Whether `--eval_steps` leaves some images out.
    pub fn is_partial(&self) -> bool {
        self.validation().is_some_and(Validation::is_partial)
    }

    pub fn coverage(&self) -> Coverage {
        let Some(validation) = self.validation() else { return Coverage::default() };
        Coverage {
            images: validation.len() as u64,
            sliced_by: validation.sliced_by(),
            predictions: self.save_predictions,
            has_logits: true,
        }
    }

    pub fn data_id(&self) -> Result<DataId> {
        match &self.kind {
            Kind::BuiltIn(validation) => validation.data_id(),
            Kind::Command(command) => Ok(command.data_id()),
        }
    }

    pub fn scored_by(&self) -> ScoredBy {
        match &self.kind {
            Kind::BuiltIn(validation) => validation.scored_by(self.planner.device.dtype),
            Kind::Command(command) => command.scored_by(),
        }
    }

    pub fn score(&mut self, model: Model, request: &ScoreRequest) -> Result<ScoreResult, CheckpointError> {
        let validation = match &mut self.kind {
            Kind::BuiltIn(validation) => validation,
            Kind::Command(command) => {
                // The program may need the memory.
                drop(model);
                return Ok(ScoreResult { tally: command.score(request)?, ..ScoreResult::default() });
            }
        };
        let (size, fatal) = (request.image_size, |error| fatal(request, error));
        self.planner.leave_room(&model.tensors().unwrap_or_default());
        validation.turn_to(request.validation_set).map_err(unsuitable)?;
        let (computed_by, (counts, answers)) = match model {
            Model::Validated(pass) => {
                let by = ComputedBy { engine: ComputedBy::TRAINER, dtype: FloatType::Fp32, has_tf32: false };
                (by, validation.count_logits(pass).map_err(unsuitable)?)
            }
            model => {
                let classifier = classifier(model, validation, &mut self.planner, request)?;
                let total = validation.len();
                let of_step = request.step.map(|step| format!(" step {step}")).unwrap_or_default();
                let on_progress = |done: usize| {
                    let note = format!("scoring{of_step}: {done} of {total} images");
                    (request.on_progress)(Progress { done: done as u64, total: total as u64, note });
                };
                let counts = validation.score(&*classifier, size, &on_progress).map_err(fatal)?;
                on_progress(total);
                (classifier.computed_by(), counts)
            }
        };

        let images = Vec::from_iter((0..answers.len()).map(|row| validation.image_name(answers.index(row), size)));
        let predictions_file =
            self.save_predictions.then(|| predictions::table(&answers, &images)).transpose().map_err(fatal)?;
        let tally = validation.measured(counts, &answers);
        Ok(ScoreResult { tally, computed_by: Some(computed_by), answers, images, predictions_file })
    }
}

fn fatal(request: &ScoreRequest, error: anyhow::Error) -> CheckpointError {
    CheckpointError::Fatal(anyhow!("cannot score {}: {error:#}", request.path))
}

fn unsuitable(error: anyhow::Error) -> CheckpointError {
    CheckpointError::Unsuitable(format!("{error:#}"))
}

fn classifier(
    model: Model,
    validation: &Validation,
    planner: &mut Planner,
    request: &ScoreRequest,
) -> Result<Box<dyn Classifier>, CheckpointError> {
    let fatal = |error| fatal(request, error);
    if let Model::Onnx(onnx) = &model {
        onnx.check_size(request.image_size).map_err(fatal)?;
    }
    if matches!(model, Model::Tflite(_)) && planner.device.dtype != FloatType::Fp32 {
        return Err(unsuitable(anyhow!("it can only be computed in fp32; leave out --dtype")));
    }
    if model.takes_bytes() && validation.preprocessing().normalization != Normalization::BYTES {
        return Err(unsuitable(anyhow!("it takes bytes, and the run's first checkpoint did not")));
    }
    let shape = validation.input_shape(request.image_size).map_err(unsuitable)?;
    // Its tensors have fitted already, so a failure of Python's is no fault of this checkpoint. Nor is a device's.
    let is_described = matches!(model, Model::Described { .. });
    let classifier = model
        .into_classifier(planner, shape)
        .map_err(|error| if is_described || error.is::<DeviceFailure>() { fatal(error) } else { unsuitable(error) })?;
    validation.check_classes(classifier.classes()).map_err(unsuitable)?;
    Ok(classifier)
}

/// For the log: `scoring runs/first with ...`.
impl fmt::Display for Scorer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.validation() {
            Some(validation) if validation.scored_by(self.device().dtype) == ScoredBy::Trainer => {
                write!(f, "the trainer's own logits for {}", counted(validation.len(), "image"))
            }
            Some(validation) => {
                let images = counted(validation.len(), "image");
                write!(f, "{images} of {}, on {}", validation.description, self.device())
            }
            None => f.write_str("--eval_command"),
        }
    }
}
