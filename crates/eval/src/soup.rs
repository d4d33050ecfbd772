//! A greedy soup (Wortsman et al., 2022): the mean of those checkpoints that make it no worse, tried from the best down.
//!
//! Half of the validation images choose, and the other half judges the choice.

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::{OnProgress, counted};
use dawnwatch_core::run::score::Score;
use dawnwatch_metrics::{Answers, Difference, Metric, Sample};
use dawnwatch_models::device::Device;
use dawnwatch_models::export::{About, Ingredient};
use xxhash_rust::xxh3::xxh3_64;

use crate::engines::Model;
use crate::engines::mean::Mean;
use crate::open::{Checkpoint, final_error};
use crate::run_directory::Pool;
use crate::scored_run::{Reader, ScoredRun, exported};
use crate::scored_weights::{ensure_repeats, is_by_trainer};
use crate::scoring::{ScoreRequest, ScoreResult, Scorer};
use crate::single::Exportable;

/// How many checkpoints are tried where there is only one run.
const MOST_OF_ONE_RUN: usize = 8;
/// Weights that were drawn apart have a cosine near zero.
const LEAST_COSINE: f64 = 0.2;
/// Smaller tensors are mostly scales, which are alike in any two networks.
const LEAST_VALUES: usize = 1024;

pub struct Soup {
    pub exportable: Exportable,
    /// What went in, and what it gains.
    pub sentences: Vec<String>,
}

struct Candidate<'a> {
    run: &'a ScoredRun<'a>,
    reader: &'a Reader<'a>,
    row: Score,
}

/// A model's answers on the images that choose, and on those that judge.
struct Tasting {
    choosing: Answers,
    judging: Answers,
}

struct Kitchen<'a> {
    scorer: Scorer,
    metric: Metric,
    on_progress: OnProgress<'a>,
}

/// Each class is halved by a hash of its images' names, so the halves do not depend on their order.
fn halves(ScoreResult { answers, images, .. }: &ScoreResult) -> Tasting {
    let mut rows = Vec::from_iter(0..answers.len());
    rows.sort_by_cached_key(|&row| (answers.labels(row).next(), xxh3_64(images[row].as_bytes())));
    let half = |first| answers.of_rows(&Vec::from_iter(rows.iter().copied().skip(first).step_by(2)));
    Tasting { choosing: half(0), judging: half(1) }
}

/// The cosine between the two, over the centred values of each large tensor: its median.
fn likeness(first: &Model, second: &Model) -> f64 {
    let cosine = |(a, b): (&[f32], &[f32])| {
        let centred = |values: &[f32]| {
            let mean = values.iter().copied().map(f64::from).sum::<f64>() / values.len() as f64;
            Vec::from_iter(values.iter().map(|&value| f64::from(value) - mean))
        };
        let (a, b) = (centred(a), centred(b));
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()
    };
    let pairs = first.tensors().into_iter().flatten().zip(second.tensors().into_iter().flatten());
    let mut cosines =
        Vec::from_iter(pairs.filter(|(a, _)| a.len() >= LEAST_VALUES).map(cosine).filter(|it| it.is_finite()));
    cosines.sort_by(f64::total_cmp);
    cosines.get(cosines.len() / 2).copied().unwrap_or(1.0)
}

impl Candidate<'_> {
    fn name(&self) -> String {
        format!("epoch {} of {}", format_epoch(self.row.epoch), self.run.summary.path)
    }

    fn open(&self) -> Result<Checkpoint> {
        let checkpoint = self.reader.weights(&self.row)?;
        ensure!(checkpoint.model.tensors().is_some(), "{} is a whole graph, and a soup needs weights", checkpoint.path);
        Ok(checkpoint)
    }

    fn ingredient(&self) -> Ingredient {
        let path = std::path::Path::new(&self.run.summary.path);
        Ingredient { run: path.file_name().map(|name| name.to_string_lossy().into_owned()), step: self.row.step }
    }
}

impl Kitchen<'_> {
    fn score(&mut self, model: &Model, like: &Checkpoint, row: &Score) -> Result<ScoreResult> {
        let (path, validation_set) = (&*like.path, like.validation_set.as_ref());
        let request = ScoreRequest {
            path,
            step: None,
            image_size: row.image_size,
            validation_set,
            on_progress: self.on_progress,
        };
        self.scorer
            .score(model.copy().context("it has no weights")?, &request)
            .map_err(|error| final_error(path, error))
    }

    fn value(&self, answers: &Answers) -> Option<f64> {
        Some(self.metric.measure(&Sample::whole(answers))?.value)
    }

    fn badness(&self, answers: &Answers) -> f64 {
        self.value(answers).map_or(f64::INFINITY, |value| self.metric.badness(value))
    }

    /// The sentence on the images that chose nothing, and whether the soup is better there.
    fn verdict(&self, soup: &Answers, single: &Answers, name: &str) -> (String, bool) {
        let (metric, images) = (self.metric, counted(soup.len(), "image"));
        let [ours, theirs] =
            [soup, single].map(|it| self.value(it).map_or("undefined".into(), |value| metric.show(value)));
        let scores = format!(
            "On the {images} that had no part in choosing, the soup's {metric} is {ours}, against {theirs} for {name}"
        );
        if self.badness(soup) >= self.badness(single) {
            return (format!("{scores}. There is no gain, so that checkpoint is exported."), false);
        }
        let Some(difference) = Difference::of_answers(metric, soup, single) else {
            return (format!("{scores}."), true);
        };
        let ([low, high], value, decimals) = (difference.interval, difference.value, metric.unit().decimals());
        let strength = if difference.favours_first(metric, 1) { "is more than chance" } else { "chance may explain" };
        let gain = format!("{value:+.decimals$} ({low:+.decimals$} to {high:+.decimals$})");
        (format!("{scores}: a gain of {gain}, which {strength}."), true)
    }
}

/// The best checkpoint that each run still has, or of a lone run its best few. The best of all comes first.
fn rows_of<'a>(runs: &'a [ScoredRun<'a>]) -> Result<Vec<(usize, Score)>> {
    let mut rows = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        let steps = run.ranked_steps();
        if steps.is_empty() {
            log::warn!("{:#}", run.no_checkpoints());
        }
        for step in steps.into_iter().take(if runs.len() == 1 { MOST_OF_ONE_RUN } else { 1 }) {
            rows.extend(run.row(step)?.map(|row| (index, row)));
        }
    }
    let metric = runs[0].metric;
    let badness = |row: &Score| row.tally.metrics.value(metric).map_or(f64::INFINITY, |value| metric.badness(value));
    rows.sort_by(|a, b| badness(&a.1).total_cmp(&badness(&b.1)));
    let Some((first, best)) = rows.first().cloned() else { return Ok(rows) };
    rows.retain(|(index, row)| {
        let (run, leader) = (&runs[*index].summary, &runs[first].summary);
        let has_same_images = run.images() == leader.images();
        let is_prepared_alike =
            (row.image_size, row.conditions.preprocessing()) == (best.image_size, best.conditions.preprocessing());
        if !has_same_images {
            // It may have been trained on the leader's validation images, as another fold is.
            log::warn!("{} is left out: it was scored on other images than {}", run.path, leader.path);
        } else if !is_prepared_alike && *index != first {
            log::warn!(
                "{} is left out: its images are prepared in another way than those of {}",
                run.path,
                leader.path
            );
        }
        has_same_images && is_prepared_alike
    });
    Ok(rows)
}

pub fn make(runs: &[ScoredRun], device: &Device, on_progress: OnProgress) -> Result<Soup> {
    ensure!(!runs.is_empty(), "a soup needs runs that have been scored");
    let (rows, pool) = (rows_of(runs)?, Pool::new(runs[0].settings));
    ensure!(rows.len() > 1, "a soup needs two checkpoints that were scored on the same images; name more runs");
    let (mut readers, mut scorer) = (Vec::new(), None);
    for (index, row) in &rows[..if runs.len() == 1 { 1 } else { rows.len() }] {
        let (reader, new) = runs[*index].reader(row.step, &pool, scorer.is_none().then_some(device))?;
        readers.push(reader);
        scorer = scorer.or(new);
    }
    let with_reader = |((index, row), reader): ((usize, Score), _)| Candidate { run: &runs[index], reader, row };
    let candidates = Vec::from_iter(rows.into_iter().zip(readers.iter().cycle()).map(with_reader));
    let mut kitchen = Kitchen { scorer: scorer.context("it has no images")?, metric: runs[0].metric, on_progress };

    let (leader, leaders_row) = (candidates[0].open()?, &candidates[0].row);
    let mut tasted = Vec::new();
    for candidate in &candidates {
        let model = candidate.open()?.model;
        if !model.has_tensors_like(&leader.model) {
            log::warn!("{} is left out: it is another network than {}", candidate.name(), candidates[0].name());
        } else if likeness(&model, &leader.model) < LEAST_COSINE {
            log::warn!(
                "{} is left out: it was not trained from the same start as {}",
                candidate.name(),
                candidates[0].name()
            );
        } else {
            let result = kitchen.score(&model, &leader, leaders_row)?;
            if is_by_trainer(&candidate.row) {
                ensure_repeats(&candidate.row, &result.tally)
                    .with_context(|| format!("cannot use {}", candidate.name()))?;
            }
            tasted.push((candidate, halves(&result)));
        }
    }
    ensure!(tasted.len() > 1, "a soup needs two checkpoints of one network from one start, such as a pretrained model");
    tasted.sort_by(|a, b| kitchen.badness(&a.1.choosing).total_cmp(&kitchen.badness(&b.1.choosing)));

    let (base, single) = &tasted[0];
    let (mut mean, mut chosen, mut tasting) = (Mean::of(base.open()?.model), vec![*base], None);
    for &(candidate, _) in &tasted[1..] {
        let mut trial = mean.copy().context("it has no weights")?;
        ensure!(trial.add(&candidate.open()?.model), "{} has changed", candidate.name());
        let of_trial = halves(&kitchen.score(&trial.model, &leader, leaders_row)?);
        if kitchen.badness(&of_trial.choosing) <= kitchen.badness(&tasting.as_ref().unwrap_or(single).choosing) {
            (mean, tasting) = (trial, Some(of_trial));
            chosen.push(candidate);
        }
    }

    let (tried, images) = (tasted.len(), counted(single.choosing.len(), "image"));
    let (sentences, is_better) = match &tasting {
        Some(tasting) => {
            let names = Vec::from_iter(chosen.iter().map(|it| it.name())).join(", ");
            let (verdict, is_better) = kitchen.verdict(&tasting.judging, &single.judging, &base.name());
            (
                vec![format!("On {images}, {} of {tried} checkpoints were chosen: {names}.", chosen.len()), verdict],
                is_better,
            )
        }
        None => {
            let sentence = format!(
                "There is no gain: on {images}, each of the others makes {} worse, so that is exported.",
                base.name()
            );
            (vec![sentence], false)
        }
    };
    drop(leader);
    let checkpoint = base.open()?;
    let about = base.run.about(&base.row, &checkpoint)?;
    let export = match is_better {
        true => {
            let mean_of = chosen.iter().map(|it| it.ingredient()).collect();
            exported(Checkpoint { model: mean.model, ..checkpoint }, About { mean_of, ..about })?
        }
        false => exported(checkpoint, about)?,
    };
    let sources = runs.iter().flat_map(ScoredRun::checkpoint_paths).collect();
    Ok(Soup { exportable: Exportable { export, sources, run: base.run.own.clone() }, sentences })
}
