//! TensorBoard's events.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_core::run::events::{self, EventFile};
use dawnwatch_core::run::score::Score;
use dawnwatch_core::run::shared_table::before;
use dawnwatch_core::units::Step;
use dawnwatch_formats::tensorflow::event::Event;

use super::interface::{Output, OutputContext};
use crate::attempt::NewScore;
use crate::settings::OutputSettings;

/// An evaluator that works alone appends each new score to a file of its own.
pub struct AppendedEvents {
    folder: String,
    file: EventFile,
    /// Those of the scores that were stored before the first write, and `None` after it.
    earlier: Option<Vec<Event>>,
}

impl AppendedEvents {
    pub fn new(settings: &OutputSettings) -> Self {
        let folder = settings.names.folder();
        Self { file: EventFile::new(&format!("{folder}/")), folder, earlier: Some(Vec::new()) }
    }
}

impl Output for AppendedEvents {
    fn insert(&mut self, score: &Score) {
        if let Some(earlier) = &mut self.earlier {
            earlier.extend(score.covers_all_images().then(|| events::of_score(score)));
        }
    }

    fn before_score(&mut self, new: &NewScore, context: &mut OutputContext) -> Result<()> {
        if !new.score.covers_all_images() {
            return Ok(());
        }
        self.file.add(context.storage, &events::of_score(&new.score))?;
        context.storage.flush()
    }

    /// The earlier events are written again only if no file is left that may hold them.
    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        if let Some(earlier) = self.earlier.as_ref().filter(|earlier| !earlier.is_empty())
            && !context.storage.list(&self.folder)?.iter().flatten().any(|file| file.name.contains("tfevents"))
        {
            earlier.iter().try_for_each(|event| self.file.add(context.storage, event))?;
            context.storage.flush()?;
        }
        self.earlier = None;
        Ok(())
    }
}

/// Evaluators with `--shared` keep one file in step order, because TensorBoard treats a decreasing step as a rollback.
#[derive(Default)]
pub struct SharedEvents {
    records: BTreeMap<Step, Vec<u8>>,
}

impl Output for SharedEvents {
    fn insert(&mut self, score: &Score) {
        self.records.remove(&score.step);
        self.records.extend(score.covers_all_images().then(|| (score.step, events::of_score(score).to_record())));
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        if self.records.is_empty() {
            return Ok(());
        }
        let records = before(&self.records, context.held_back_from).map(|(_, record)| record);
        events::restore(context.storage, &context.settings.names.shared_events(), records)
    }
}
