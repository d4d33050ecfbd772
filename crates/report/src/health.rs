//! Telling that a run is dead, from its scores so far. No curve is extrapolated.

use std::collections::BTreeMap;
use std::fmt;

use dawnwatch_core::config::{WeightSet, format_epoch};
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::Step;
use dawnwatch_metrics::Metric;
use dawnwatch_runs::trainers::metric_names::{is_loss, is_training_loss};

/// Guessing costs at most 7 with a thousand classes. Stale batch-norm statistics can give 20 in a first epoch.
const EXPLODED_LOSS: f64 = 30.0;
/// In points above chance, for the lower end of the interval.
const NEAR_CHANCE: f64 = 5.0;
const WELL_ABOVE_CHANCE: f64 = 10.0;
/// Before this, a deep network's batch norms may hide what it has learnt behind one answer.
const STEPS_TO_SETTLE: u64 = 200;
/// For a run that has never learnt, and might only be warming up.
const STUCK_ROWS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cause {
    NotFinite,
    Exploded { loss: f64 },
    OneClass,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Death {
    cause: Cause,
    since_epoch: f64,
    rows: usize,
}

impl Death {
    /// Whether it has lasted long enough to stop the run for it. If the evaluator `is_behind`, a checkpoint that waits
    /// may show a recovery, so it takes longer.
    pub fn is_lasting(&self, is_behind: bool) -> bool {
        self.rows >= if is_behind && self.cause != Cause::NotFinite { STUCK_ROWS } else { 2 }
    }
}

impl fmt::Display for Death {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.cause {
            Cause::NotFinite => f.write_str("its logits are not finite"),
            Cause::Exploded { loss } if loss < 1e6 => {
                write!(f, "its loss has exploded to {loss:.0}, and it scores chance")
            }
            Cause::Exploded { loss } => write!(f, "its loss has exploded to {loss:.1e}, and it scores chance"),
            Cause::OneClass => f.write_str("it gives every image one class"),
        }?;
        if self.since_epoch.is_nan() { Ok(()) } else { write!(f, ", since epoch {}", format_epoch(self.since_epoch)) }
    }
}

/// What one score shows.
#[derive(Clone, Copy, Debug, Default)]
struct Signs {
    epoch: f64,
    is_not_finite: bool,
    loss: f64,
    /// In points, at the lower end of its interval.
    above_chance: f64,
    has_one_class: bool,
    /// Whether the logits say nothing of the labels, even where one class wins every time.
    is_blind: bool,
    /// Whether every image gets the same logits, in a network that should by now tell them apart.
    is_constant: bool,
    /// Whether the trainer's loss on the training images is better than chance.
    is_learning: bool,
    /// An average of weights lags far behind the training.
    is_average: bool,
}

impl Signs {
    /// `None` if the score says nothing sure of the network.
    fn of(score: &Score) -> Option<Self> {
        let (tally, per_class) = (&score.tally, &score.tally.per_class);
        let classes = per_class.images.iter().filter(|&&images| images > 0).count() as f64;
        let is_single_label = tally.problem().is_single_label();
        let lower_end = |metric| Some(tally.metrics.get(metric)?.interval?[0]);
        let of_trainer = |is_it: fn(&str) -> bool| score.trainer_metrics.iter().find(|it| is_it(it.0)).map(|it| *it.1);
        let answered = per_class.predicted.iter().sum::<u64>().max(tally.correct()[0]);
        let is_not_finite = tally.loss.is_none() && 2 * answered < tally.images;
        // A wrong preprocessing can make a sound network look dead, but not to its own trainer.
        let is_sure = score.status == Status::Scored || is_not_finite || of_trainer(is_loss) > Some(EXPLODED_LOSS);
        if !score.status.is_counted() || !is_sure || tally.partial || score.epoch == 0.0 || classes < 2.0 {
            return None;
        }
        let shares = per_class.images.iter().filter(|&&it| it > 0).map(|&it| it as f64 / tally.images as f64);
        let chance_loss = if is_single_label { shares.map(|share| -share * share.ln()).sum() } else { 2f64.ln() };
        let is_constant = tally.metrics.value(Metric::AUROC).is_some_and(|it| (it - 50.0).abs() < 1e-9);
        let training_loss = of_trainer(is_training_loss);
        let has_settled = training_loss.is_some() || score.step.0 >= STEPS_TO_SETTLE;
        Some(Self {
            epoch: score.epoch,
            is_not_finite,
            loss: tally.loss.unwrap_or(f64::INFINITY),
            above_chance: match is_single_label {
                true => lower_end(Metric::BALANCED_ACCURACY).or(lower_end(Metric::TOP1))? - 100.0 / classes,
                false => lower_end(Metric::AUROC).unwrap_or(50.0) - 50.0,
            },
            has_one_class: match is_single_label {
                true => per_class.predicted.contains(&tally.images),
                // Early on, a sound network gives no image any class.
                false => is_constant,
            },
            is_blind: lower_end(Metric::AUROC).is_none_or(|auroc| auroc <= 50.0),
            is_constant: has_settled && is_constant,
            is_learning: training_loss.is_some_and(|loss| loss < 0.95 * chance_loss),
            is_average: score.weight_set == Some(WeightSet::Ema),
        })
    }

    fn has_exploded(&self) -> bool {
        self.loss > EXPLODED_LOSS && self.above_chance < NEAR_CHANCE
    }

    fn is_bad(&self) -> bool {
        self.is_not_finite || (!self.is_learning && (self.has_exploded() || (self.has_one_class && self.is_blind)))
    }
}

#[derive(Clone, Default)]
pub struct Health(BTreeMap<Step, Signs>);

impl Health {
    /// It replaces any earlier score of its step.
    pub fn insert(&mut self, score: &Score) {
        match Signs::of(score) {
            Some(signs) => self.0.insert(score.step, signs),
            None => self.0.remove(&score.step),
        };
    }

    /// It goes by the latest rows, so a run that recovers is no longer dead.
    pub fn death(&self) -> Option<Death> {
        let latest_first = Vec::from_iter(self.0.values().rev().take_while(|signs| signs.is_bad()));
        let (last, first) = latest_first.first().zip(latest_first.last())?;
        let exploded = latest_first.iter().find(|signs| signs.has_exploded());
        let cause = match exploded {
            _ if last.is_not_finite => Cause::NotFinite,
            _ if latest_first.len() < 2 => return None,
            // Only some images' logits may be so.
            Some(_) if last.loss.is_infinite() => Cause::NotFinite,
            Some(_) if last.has_exploded() => Cause::Exploded { loss: last.loss },
            Some(_) => Cause::OneClass,
            None => self.is_stuck(&latest_first).then_some(Cause::OneClass)?,
        };
        Some(Death { cause, since_epoch: first.epoch, rows: latest_first.len() })
    }

    /// A slow start also gives every image one class, but its loss goes on falling.
    fn is_stuck(&self, latest_first: &[&Signs]) -> bool {
        let [last, before, ..] = latest_first else { return false };
        let has_collapsed = self.0.values().any(|signs| signs.above_chance > WELL_ABOVE_CHANCE);
        let is_falling = latest_first[1..].iter().all(|earlier| last.loss < earlier.loss);
        let is_long = latest_first.iter().any(|earlier| last.epoch - earlier.epoch >= (STUCK_ROWS - 1) as f64);
        let has_stalled = is_long && latest_first.len() >= STUCK_ROWS && !is_falling;
        has_collapsed || (!last.is_average && ((last.is_constant && before.is_constant) || has_stalled))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOUND: Signs = Signs { above_chance: 40.0, loss: 1.0, has_one_class: false, is_blind: false, ..FLAT };
    const FLAT: Signs = Signs {
        epoch: 0.0,
        is_not_finite: false,
        loss: 2.3,
        above_chance: -1.0,
        has_one_class: true,
        is_blind: true,
        is_constant: false,
        is_learning: false,
        is_average: false,
    };

    /// The number of the row that first names the run.
    fn named_by(rows: impl IntoIterator<Item = Signs>) -> Option<u64> {
        let mut health = Health::default();
        let is_named = |&(row, signs): &(u64, Signs)| {
            health.0.insert(Step(row), Signs { epoch: row as f64, ..signs });
            health.death().is_some()
        };
        (1..).zip(rows).find(is_named).map(|(row, _)| row)
    }

    #[test]
    fn each_kind_of_death_is_named_as_soon_as_it_is_clear() {
        let exploded = Signs { loss: 230.0, has_one_class: false, ..FLAT };
        assert_eq!(named_by([SOUND, Signs { is_not_finite: true, ..FLAT }]), Some(2));
        assert_eq!(named_by([exploded; 3]), Some(2));
        assert_eq!(named_by([Signs { loss: f64::INFINITY, ..exploded }; 3]), Some(2));
        assert_eq!(named_by([exploded, FLAT]), Some(2));
        assert_eq!(named_by([Signs { is_constant: true, ..FLAT }; 3]), Some(2));
        assert_eq!(named_by([SOUND, FLAT, FLAT]), Some(3));
        assert_eq!(named_by([FLAT; 9]), Some(5));
    }

    #[test]
    fn a_slow_or_rough_start_is_no_death() {
        let exploded = Signs { loss: 230.0, ..FLAT };
        assert_eq!(named_by((0..50).map(|row| Signs { loss: 2.3 - 1e-6 * f64::from(row), ..FLAT })), None);
        assert_eq!(named_by([exploded, SOUND, exploded, SOUND]), None);
        assert_eq!(named_by([Signs { is_learning: true, ..exploded }; 9]), None);
        assert_eq!(named_by([Signs { above_chance: 40.0, has_one_class: false, ..exploded }; 9]), None);
        assert_eq!(named_by([Signs { is_blind: false, ..FLAT }; 9]), None);
        assert_eq!(named_by([Signs { is_average: true, is_constant: true, ..FLAT }; 9]), None);
    }
}
