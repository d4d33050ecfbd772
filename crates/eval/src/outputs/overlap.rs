//! Looking, unasked, for validation images that are identical to training images. It waits until the run is so long that
//! this costs little beside it, and works on a thread of its own.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use dawnwatch_core::run::overlap::Overlap;
use dawnwatch_data::evenly_spaced_indices;
use dawnwatch_runs::training_images::TrainingPlace;

use super::interface::{Output, OutputContext};
use crate::audit::parts::{Part, Source};
use crate::run_directory::OpenedRun;
use crate::settings::{NetworkSettings, Settings};

/// Of the run's time.
const SHARE: f64 = 0.02;
/// How many images show what all of them will cost.
const SAMPLE: usize = 16;
/// Guesses from before the training images are listed: how many there are for each validation image, and what it takes to
/// list them or to start Python.
const TRAINING_RATIO: usize = 10;
const OPENING_FILES: Duration = Duration::from_millis(200);
const STARTING_PYTHON: Duration = Duration::from_secs(10);

enum Look {
    Done(Overlap),
    /// What it would have taken.
    TooCostly(Duration),
}

enum State {
    /// Until the budget has grown to this.
    Waiting(Duration),
    Looking(JoinHandle<Result<Look>>),
    Found(Overlap),
    Over,
}

pub struct OverlapWatcher {
    place: Option<TrainingPlace>,
    python: Option<NetworkSettings>,
    state: State,
    /// The thread ends when this is dropped.
    life: Arc<()>,
}

fn time_for(count: usize, len: usize, digest: impl Fn(usize) -> Result<()>) -> Result<Duration> {
    let began = Instant::now();
    evenly_spaced_indices(len, SAMPLE).try_for_each(digest)?;
    Ok(began.elapsed().mul_f64(count as f64 / len.clamp(1, SAMPLE) as f64))
}

fn look(source: &Source, budget: Duration, life: &Weak<()>) -> Result<Look> {
    let began = Instant::now();
    if let Source::Files { validation, .. } = source {
        // A bad image takes its time like any other.
        let digest = |index| validation.digest(index).map(drop).or(Ok(()));
        let guess = time_for((1 + TRAINING_RATIO) * validation.len(), validation.len(), digest)?;
        if guess > budget {
            return Ok(Look::TooCostly(guess));
        }
    }
    let parts = source.open()?;
    let (training, validation, by_files) = (&parts.training, &parts.validation, parts.have_files());
    let digest = |part: &Part, index| {
        ensure!(life.strong_count() > 0, "the evaluator has ended");
        part.quick_digest(index, by_files)
    };
    let rest = time_for(training.len() + validation.len(), training.len(), |index| digest(training, index).map(drop))?;
    if began.elapsed() + rest > budget {
        // What has been spent counts too.
        return Ok(Look::TooCostly(2 * began.elapsed() + rest));
    }
    let (mut counts, mut found) = (HashMap::<u64, usize>::new(), HashSet::new());
    for index in 0..validation.len() {
        digest(validation, index)?.into_iter().for_each(|digest| *counts.entry(digest).or_default() += 1);
    }
    for index in 0..training.len() {
        found.extend(digest(training, index)?.filter(|digest| counts.contains_key(digest)));
    }
    Ok(Look::Done(Overlap { identical: found.iter().map(|digest| counts[digest]).sum(), images: validation.len() }))
}

impl OverlapWatcher {
    pub fn new(run: &OpenedRun, settings: &Settings) -> Self {
        let state = match (run.scorer.validation(), &run.training) {
            // Only the main table's images are recorded.
            (Some(images), _) if images.trainers_set().is_some() && !settings.run.is_named() => {
                State::Waiting(STARTING_PYTHON)
            }
            (Some(_), Some(place)) if place.is_on_disk() => State::Waiting(OPENING_FILES),
            _ => State::Over,
        };
        Self { place: run.training.clone(), python: settings.scoring.network.clone(), state, life: Arc::default() }
    }

    fn begin(&self, context: &OutputContext, budget: Duration) -> Result<State> {
        let Some(images) = context.scorer.validation() else { return Ok(State::Over) };
        if Overlap::read(context.storage, &context.settings.names)?.is_some() {
            return Ok(State::Over);
        }
        let Ok(source) = Source::find(images, self.place.as_ref(), context.model_dir, self.python.as_ref()) else {
            return Ok(State::Over);
        };
        let life = Arc::downgrade(&self.life);
        Ok(State::Looking(std::thread::spawn(move || look(&source, budget, &life))))
    }
}

impl Output for OverlapWatcher {
    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        let hours = context.scores.points().values().next_back().and_then(|point| point.hours).unwrap_or(0.0);
        let budget = Duration::try_from_secs_f64(SHARE * 3600.0 * hours).unwrap_or_default();
        if matches!(self.state, State::Waiting(needed) if needed <= budget) {
            self.state = self.begin(context, budget)?;
        }
        let is_last_chance = context.is_ending && context.lister.exits_when_idle();
        self.state = match std::mem::replace(&mut self.state, State::Over) {
            State::Looking(thread) if is_last_chance || thread.is_finished() => match thread.join() {
                Ok(Ok(Look::Done(overlap))) => State::Found(overlap),
                Ok(Ok(Look::TooCostly(cost))) => State::Waiting(cost.max(2 * budget)),
                Ok(Err(error)) => {
                    log::debug!("the training images are not compared: {error:#}");
                    State::Over
                }
                Err(_panic) => State::Over,
            },
            state => state,
        };
        if let State::Found(overlap) = self.state {
            overlap.write(context.storage, &context.settings.names)?;
            overlap.warning().into_iter().for_each(|warning| log::warn!("{warning}"));
            self.state = State::Over;
        }
        Ok(())
    }
}
