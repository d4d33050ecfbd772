//! What turns a loaded checkpoint into counts: our own pass over the images, or the user's program.

use anyhow::{Result, anyhow};

use super::Settings;
use super::classifier::Model;
use super::command::ScorerCommand;
use super::predictions::{self, Prediction};
use super::source::LoadError;
use super::validation::Validation;
use crate::compute::Compute;
use crate::config::{FloatType, Tta};
use crate::progress::{Progress, Report, counted};
use crate::run::score::Tally;

pub enum Examiner {
    Images(Box<Validation>),
    Command(ScorerCommand),
}

/// One checkpoint's turn.
pub struct Turn<'a> {
    /// Its path, for messages.
    pub place: &'a str,
    pub step: Option<u64>,
    pub image_size: usize,
    pub settings: &'a Settings,
    pub compute: &'a Compute,
    pub report: Report<'a>,
}

pub struct Examined {
    pub tally: Tally,
    pub predictions: Vec<Prediction>,
    /// The same as a file, with `--save_predictions`.
    pub table: Option<Vec<u8>>,
}

impl Examiner {
    /// `None` if the images are the command's affair.
    pub fn validation(&self) -> Option<&Validation> {
        if let Self::Images(validation) = self { Some(validation) } else { None }
    }

    pub fn is_partial(&self) -> bool {
        matches!(self, Self::Images(validation) if validation.is_partial())
    }

    pub fn fingerprint(&self) -> Result<String> {
        match self {
            Self::Images(validation) => validation.fingerprint(),
            Self::Command(command) => Ok(format!("the command's own, at `{}`", command.data_dir)),
        }
    }

    pub fn method(&self, compute: &Compute) -> String {
        match self {
            Self::Images(validation) => {
                let mut method = validation.preprocessing.to_string();
                if validation.tta == Tta::Flip {
                    method += ", averaged with the mirror image (--tta flip)";
                }
                if compute.dtype != FloatType::Fp32 {
                    method += &format!(", computed in {}", compute.dtype);
                }
                method
            }
            Self::Command(command) => format!("by the command `{command}`"),
        }
    }

    pub fn describe(&self, compute: &Compute) -> String {
        match self {
            Self::Images(validation) => {
                format!("{} of {}, on {compute}", counted(validation.len(), "image"), validation.description)
            }
            Self::Command(_) => "--eval_command".to_owned(),
        }
    }

    pub fn examine(&mut self, model: Model, turn: &Turn) -> Result<Examined, LoadError> {
        let &Turn { place, image_size, settings, report, .. } = turn;
        let validation = match self {
            Self::Images(validation) => validation,
            Self::Command(command) => {
                return Ok(Examined { tally: command.score(turn)?, predictions: Vec::new(), table: None });
            }
        };
        let fatal = |error: anyhow::Error| LoadError::Fatal(anyhow!("cannot score {place}: {error:#}"));
        if let Model::Onnx(onnx) = &model {
            onnx.check_size(image_size).map_err(fatal)?;
        }
        let classifier = model
            .prepare(turn.compute, image_size, settings.batch_size)
            .and_then(|classifier| validation.check_classes(classifier.classes()).map(|()| classifier))
            .map_err(|error| LoadError::Unsuitable(format!("{error:#}")))?;
        let (total, subject) =
            (validation.len() as u64, turn.step.map_or(String::new(), |step| format!(" step {step}")));
        let on_progress = |done: usize| {
            report(Progress { done: done as u64, total, note: format!("scoring{subject}: {done} of {total} images") })
        };
        let (tally, predictions) = validation.score(&*classifier, image_size, &on_progress).map_err(fatal)?;
        on_progress(validation.len());
        let table = settings
            .save_predictions
            .then(|| predictions::table(&predictions, |index| validation.name(index, image_size)));
        Ok(Examined { table: table.transpose().map_err(fatal)?, tally, predictions })
    }
}
