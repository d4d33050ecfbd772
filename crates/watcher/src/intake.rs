//! Storing the images and the pickles that one process sends.

use std::collections::HashMap;
use std::io::{BufRead, Write};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_data::snapshot::{Member, Part, Store, without_common_folder};
use dawnwatch_metrics::{Label, Problem};

use crate::messages::{Message, Shape, answer, outcome, receive};

/// A trainer's checkpoint also has its optimiser's state.
pub const CHECKPOINT_PER_MODEL: u64 = 3;

#[derive(Default)]
pub struct Intake {
    /// By pass. One that has failed stays, with its cause.
    parts: HashMap<u64, Result<Part>>,
}

impl Intake {
    pub fn add_pixels(&mut self, pass: u64, shape: Shape, model_bytes: u64, payload: &[u8]) {
        let shape = shape.input();
        let begin = || Part::new(&Store::in_cache(CHECKPOINT_PER_MODEL * model_bytes)?, shape);
        let entry = self.parts.entry(pass).or_insert_with(begin);
        let Ok(part) = entry else { return };
        let mut add = || {
            ensure!(part.shape() == shape, "its images have different sizes");
            let mut images = payload.chunks(shape.len() * size_of::<f32>());
            images.try_for_each(|image| part.add(&bytemuck::pod_collect_to_vec(image)))
        };
        if let Err(error) = add() {
            *entry = Err(error);
        }
    }

    pub fn take(&mut self, pass: u64) -> Result<Part> {
        self.parts.remove(&pass).context("there are no images")?
    }

    fn snapshot(&mut self, pass: u64, labels: &[Label], names: Option<Vec<String>>) -> Result<ValidationSet> {
        let names = names.map(without_common_folder);
        let members: Vec<Member> = (0..labels.len()).map(|place| (0, place)).collect();
        let snapshot = Part::join(vec![self.take(pass)?], &members, labels, names.as_deref())?;
        let id = ValidationSet::id_of(labels, names.as_deref());
        let problem = Problem::of(labels);
        Ok(ValidationSet { id, images: labels.len(), problem, snapshot: Some(snapshot), no_snapshot_because: None })
    }
}

pub fn add_pickle(pickle: &[u8], python: &str) -> Result<String> {
    Store::in_cache(0)?.add_pickle(pickle, python)
}

/// For `dawnwatch.Run`, until it closes the input. A snapshot that fails ends it at once, to spare the rest of the reading.
pub fn serve_run(mut input: impl BufRead, mut output: impl Write) -> Result<()> {
    let mut intake = Intake::default();
    while let Some((message, payload)) = receive(&mut input)? {
        match message {
            Message::Pixels { pass, shape, model_bytes } => {
                intake.add_pixels(pass, shape, model_bytes, &payload);
                if intake.parts[&pass].is_err() {
                    answer(&mut output, &outcome("set", intake.take(pass).map(drop)));
                    break;
                }
            }
            Message::Snapshot { pass, labels, names } => {
                answer(&mut output, &outcome("set", intake.snapshot(pass, &labels, names)));
            }
            Message::Pickle { python } => answer(&mut output, &outcome("id", add_pickle(&payload, &python))),
            _ => bail!("this message is only for `dawnwatch run`"),
        }
    }
    Ok(())
}
