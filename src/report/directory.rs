//! What a model directory says of its run, finished or not.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;
use dawnwatch_storage::Storage;
use serde::Serialize;

use super::{Point, Question, Reading, Run, percent};
use crate::run::gallery::{Gallery, Picture};
use crate::run::names::{self, Evaluation};
use crate::run::results::HEADER;
use crate::run::run_file::RunFile;
use crate::run::score::{PerClass, Score, Status};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Trainer {
    Running,
    Finished,
    /// Ended before its last step; it may resume.
    Dead,
    /// Another trainer, which has left no `DONE`.
    #[default]
    Unknown,
}

/// The trainer, and how many checkpoints are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct State {
    #[serde(skip)]
    pub trainer: Trainer,
    pub scored: usize,
    pub pending: usize,
    pub corrupt: usize,
    pub vanished: usize,
    pub skipped: usize,
    /// Scored on some of the images only, and so left out.
    pub partial: usize,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { trainer, scored, pending, corrupt, vanished, skipped, partial } = self;
        match trainer {
            Trainer::Running => write!(f, "running; {scored} scored, {pending} pending")?,
            Trainer::Finished => write!(f, "finished; {scored} scored, {pending} pending")?,
            Trainer::Dead => write!(f, "dead (not running, and not finished); {scored} scored, {pending} pending")?,
            Trainer::Unknown => write!(f, "another trainer's, without DONE; {scored} scored")?,
        }
        write!(f, ", {corrupt} corrupt")?;
        let others = [(vanished, "vanished"), (skipped, "skipped"), (partial, "scored in part and left out")];
        others.into_iter().filter(|(count, _)| **count > 0).try_for_each(|(count, word)| write!(f, ", {count} {word}"))
    }
}

/// Some of the validation images: a class, or a slice.
#[derive(Serialize)]
pub struct Group<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attribute: Option<&'a str>,
    pub name: String,
    pub images: u64,
    pub top1: Option<f64>,
    pub top5: Option<f64>,
}

/// All that is known of one checkpoint.
pub struct Details {
    pub score: Score,
    classes: Vec<String>,
    pub pictures: Vec<Picture>,
}

impl Details {
    /// `classes` are the run's, if it is ours.
    pub fn read(
        storage: &dyn Storage,
        evaluation: &Evaluation,
        step: u64,
        classes: Option<&[String]>,
    ) -> Result<Option<Self>> {
        let Some(score) = Score::read(storage, evaluation, step)? else { return Ok(None) };
        let mut gallery = Gallery::read(storage, evaluation)?.unwrap_or_default();
        if (gallery.step, &gallery.weights) != (score.step, &score.weights) {
            gallery.pictures.clear();
        }
        // The evaluator's names come first, since `--classes` may have given better ones.
        let classes = Some(gallery.classes).filter(|names| !names.is_empty()).or(classes.map(<[_]>::to_vec));
        Ok(Some(Self { score, classes: classes.unwrap_or_default(), pictures: gallery.pictures }))
    }

    pub fn class(&self, label: usize) -> String {
        self.classes.get(label).cloned().unwrap_or_else(|| label.to_string())
    }

    /// In label order.
    pub fn classes(&self) -> Vec<Group<'_>> {
        let PerClass { images, top1_correct, top5_correct } = &self.score.tally.per_class;
        let counts = images.iter().zip(top1_correct.iter().zip(top5_correct)).enumerate();
        let group = |(label, (&images, (&top1, &top5)))| Group {
            attribute: None,
            name: self.class(label),
            images,
            top1: percent(top1, images),
            top5: percent(top5, images),
        };
        counts.map(group).collect()
    }

    pub fn slices(&self) -> Vec<Group<'_>> {
        let groups = self.score.tally.slices.iter().map(|slice| Group {
            attribute: Some(&slice.attribute),
            name: slice.value.clone(),
            images: slice.images,
            top1: percent(slice.top1_correct, slice.images),
            top5: percent(slice.top5_correct, slice.images),
        });
        groups.collect()
    }
}

/// `None` if it has neither a run of ours nor scores.
pub(super) fn read(
    storage: &dyn Storage,
    Reading { evaluation, clock, .. }: &Reading,
    question: &Question,
) -> Result<Option<Run>> {
    let (own, steps) = (RunFile::read_if_ours(storage)?, Score::steps(storage, evaluation)?);
    if steps.is_empty()
        && (own.is_none() || storage.stat(&evaluation.results())?.is_some_and(|table| table.size > HEADER.len() as u64))
    {
        return Ok(None);
    }
    let (is_running, is_done) = (storage.is_locked(names::TRAINER_LOCK)?, storage.stat(names::DONE)?.is_some());
    let mut pending: BTreeSet<u64> =
        names::checkpoints_among(storage.list("")?.unwrap_or_default()).into_keys().collect();
    let trainer = match &own {
        _ if is_running => Trainer::Running,
        _ if is_done => Trainer::Finished,
        Some(run) if pending.contains(&run.config.total_steps) => Trainer::Finished,
        Some(_) => Trainer::Dead,
        None => Trainer::Unknown,
    };
    let (mut run, mut state) =
        (Run { path: storage.locate(""), ..Run::default() }, State { trainer, ..State::default() });
    for step in steps {
        let is_of_this_run = |score: &Score| own.as_ref().is_none_or(|own| own.run_id == score.conditions.run_id);
        let Some(score) = Score::read(storage, evaluation, step)?.filter(is_of_this_run) else { continue };
        pending.remove(&step);
        *match score.status {
            Status::Scored if score.tally.partial => &mut state.partial,
            Status::Scored => &mut state.scored,
            Status::Corrupt => &mut state.corrupt,
            Status::Vanished => &mut state.vanished,
            Status::Skipped => &mut state.skipped,
        } += 1;
        run.points.extend(score.is_whole().then(|| Point::of(&score, *clock)));
    }
    run.state = Some(State { pending: pending.len(), ..state });
    if let Some(step) = run.best(question).and_then(|point| point.step) {
        run.details = Details::read(storage, evaluation, step, own.as_ref().map(|own| &own.classes[..]))?;
    }
    if let Some(own) = own {
        run.training.update(storage, own.config.steps_per_epoch.get())?;
        run.model = Some(own.config.model.to_string());
    }
    Ok(Some(run))
}
