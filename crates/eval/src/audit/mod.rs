//! `dawnwatch audit`: wrong labels, and validation images that are among the training images. It only reads the data.
//!
//! | Module | Job |
//! |---|---|
//! | `validation` | the validation labels, from the stored logits |
//! | `parts`, `pass`, `training` | finding the training images, and running checkpoints over them |
//! | `labels` | how suspect one label is |
//! | `duplicates` | `signature`, `whitening` and `search` nominate training images, and `sketch` compares their pixels |
//! | `presentation`, `tables` | the page, the summary and the tables |

mod duplicates;
mod labels;
pub(crate) mod parts;
mod pass;
mod presentation;
mod search;
mod signature;
mod sketch;
mod tables;
mod training;
mod validation;
mod whitening;

use anyhow::{Context, Result};
use dawnwatch_core::progress::OnProgress;
use dawnwatch_core::run::private;
use dawnwatch_models::device::Device;
use dawnwatch_report::{Pictures, audit_page, seal};
use dawnwatch_runs::trainers::hugging_face;

use crate::run_directory::Pool;
use crate::scored_run::{Reader, ScoredRun};
use parts::{Parts, Source};
use presentation::Audit;
use training::Inquiry;

/// An error completes "the training images cannot be had: ...".
fn open_parts<'a>(
    run: &'a ScoredRun,
    best: dawnwatch_core::units::Step,
    device: &Device,
) -> Result<(Reader<'a>, Parts)> {
    let (reader, scorer) = run.reader(best, &Pool::default(), Some(device))?;
    let images = scorer.as_ref().and_then(|scorer| scorer.validation()).context("--eval_command read them")?;
    let parts =
        Source::find(images, reader.training.as_ref(), &*run.folder, run.settings.scoring.network.as_ref())?.open()?;
    Ok((reader, parts))
}

/// Writes the tables and the page, and returns what to tell the user.
pub fn run(run: &ScoredRun, device: &Device, on_progress: OnProgress) -> Result<String> {
    let validation = validation::judge(run)?;
    let best = run.ranked_steps().first().map(|&step| run.row(step)).transpose()?.flatten();
    let opened =
        best.ok_or_else(|| run.no_checkpoints()).and_then(|best| Ok((open_parts(run, best.step, device)?, best)));
    let training = match opened {
        Ok(((reader, parts), best)) => {
            let findings = Inquiry { run, reader: &reader, parts: &parts, device, on_progress }.run(&best)?;
            Ok((parts, findings))
        }
        Err(error) => Err(format!("{error:#}")),
    };
    let pictures = training.is_err().then(|| Pictures::of(&run.summary)).flatten();
    let audit = Audit { run, validation, training, pictures };

    let (outputs, folder, page) = (&*run.outputs, run.names().audit(), run.names().audit_page());
    if hugging_face::is_output_dir(outputs)? {
        private::keep_from_hub(outputs, &folder)?;
    }
    tables::publish(
        outputs,
        &folder,
        [(tables::LABELS, Some(audit.labels_table()?)), (tables::DUPLICATES, audit.duplicates_table()?)],
    )?;
    private::make_folder(outputs)?;
    seal::publish(outputs, &page, &audit_page::render(audit.page()))?;
    let places =
        format!("The pictures are in {}, and the tables in {}.", outputs.locate(&page), outputs.locate(&folder));
    Ok(String::from_iter(audit.sentences().into_iter().chain([places]).map(|line| audit_page::printable(&line) + "\n")))
}
