//! Which sightings are the run's checkpoints, and each one's step and epoch.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use dawnwatch_core::config::Sourced;
use dawnwatch_core::run::basis::Counting;
use dawnwatch_core::units::Step;
use dawnwatch_runs::checkpoint_names::{MAX_NUMBER, NameKind, format_rank};
use dawnwatch_runs::trainers::Epoch;

use super::discovery::{Sighting, State, stamp};

/// A trainer writes `last.ckpt` or `model_best.pth.tar` within this time of the same checkpoint's other file.
const SAME_SAVE: Duration = Duration::from_secs(60);
/// A run's first checkpoint may have a number up to this and still be taken for an epoch's.
const LATEST_FIRST_EPOCH: u64 = 10;

#[derive(Clone)]
pub struct FoundCheckpoint {
    pub step: Option<Step>,
    /// The epochs done, by its record or its name.
    pub epochs: Option<f64>,
    pub sighting: Sighting,
}

impl FoundCheckpoint {
    /// Whether two files of one step are from one save, though their bytes may differ.
    pub fn is_same_save(&self, other: &Self) -> bool {
        let [first, second] = [&self.sighting, &other.sighting];
        first.file.name != second.file.name
            && (first.is_overwritten() || second.is_overwritten())
            && first.modified().abs_diff(second.modified()) < SAME_SAVE
    }

    /// Whether an overwritten file has not been written since.
    pub fn is_same_file(&self, other: &Self) -> bool {
        let [first, second] = [&self.sighting.file, &other.sighting.file];
        self.sighting.is_overwritten() && first.name == second.name && stamp(first) == stamp(second)
    }

    /// Of one save, the file that stays. Otherwise the preferred format, and then the newer, such as Lightning's `-v1`.
    fn is_preferred_to(&self, other: &Self) -> bool {
        let pair = [&self.sighting, &other.sighting];
        if self.is_same_save(other) {
            let rank =
                pair.map(|found| (found.named.kind, found.content.facts.measured.is_none(), found.file.modified));
            return rank[0] < rank[1];
        }
        let has_overwritten = pair.iter().any(|found| found.is_overwritten());
        let format =
            |found: &Sighting| if has_overwritten { 0 } else { format_rank(&found.file.name).unwrap_or(usize::MAX) };
        let rank = pair.map(|found| (format(found), Reverse(found.file.modified)));
        rank[0] < rank[1]
    }
}

#[derive(Default)]
pub struct Numbered {
    /// By step. Where that is not known, the epoch stands in for it.
    pub checkpoints: BTreeMap<Step, FoundCheckpoint>,
    /// The names of the files that have no step or epoch, or none that fits the others'.
    pub unnumbered: Vec<String>,
    /// The names of the files whose step another file holds.
    pub duplicates: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Numbering {
    pub counting: Counting,
    /// From the flags.
    pub steps_per_epoch: Option<u64>,
    /// How long a file may be unreadable before its name alone has to place it.
    pub settle_time: Duration,
}

/// What the checkpoints show of how an unknown trainer counts.
pub fn infer_counting(sightings: &[Sighting], has_steps_flag: bool) -> Counting {
    let numbers: Vec<u64> = sightings.iter().filter_map(|sighting| sighting.named.bare_number).collect();
    let by_content = sightings.iter().find_map(|sighting| {
        let number = sighting.named.bare_number?;
        let facts = &sighting.content.facts;
        match facts.epoch {
            _ if facts.step == Some(Step(number)) => Some(true),
            Some(Epoch::Number(epoch)) => Some(number.abs_diff(epoch) > 1),
            Some(Epoch::Done(epochs)) => Some((number as f64 - epochs).abs() > 1.0),
            _ => None,
        }
    });
    let are_consecutive = numbers.windows(2).any(|pair| pair[0].abs_diff(pair[1]) == 1);
    let look_like_epochs = are_consecutive || numbers.iter().any(|number| (1..=LATEST_FIRST_EPOCH).contains(number));
    let is_only_zero = numbers.iter().all(|&number| number == 0);
    let names_hold_steps = by_content.unwrap_or(has_steps_flag || !(look_like_epochs || is_only_zero));
    let counting = Counting { names_hold_steps, epochs_from_zero: false };
    let has_epoch_zero = sightings.iter().any(|sighting| stated_epoch(sighting, counting) == Some(Epoch::Number(0)));
    Counting { epochs_from_zero: has_epoch_zero, ..counting }
}

/// The flag comes first, and then the file's content. Only a known trainer's content counts against a usual name.
fn stated_epoch(sighting: &Sighting, counting: Counting) -> Option<Epoch> {
    let Sighting { named, content, .. } = sighting;
    let by_name = named.epoch.or(named.bare_number.filter(|_| !counting.names_hold_steps).map(Epoch::Number));
    match named.kind {
        NameKind::Given => by_name.or(content.facts.epoch),
        NameKind::Usual if !content.is_of_known_trainer => by_name.or(content.facts.epoch),
        _ => content.facts.epoch.or(by_name),
    }
}

impl Numbering {
    fn place(&self, sighting: &Sighting) -> Option<(Step, FoundCheckpoint)> {
        let Sighting { named, content, .. } = sighting;
        let trusts_content = content.is_of_known_trainer || named.kind > NameKind::Usual;
        let by_name = named.step.or(named.bare_number.filter(|_| self.counting.names_hold_steps).map(Step));
        let step = by_name.or(content.facts.step.filter(|step| trusts_content && step.0 <= MAX_NUMBER));
        let epochs = match stated_epoch(sighting, self.counting) {
            Some(Epoch::Done(epochs)) => Some(epochs),
            Some(Epoch::Number(number)) => Some(number as f64 + f64::from(self.counting.epochs_from_zero)),
            Some(Epoch::Unfinished) | None => None,
        };
        let whole_epochs =
            epochs.filter(|epochs| epochs.fract() == 0.0 && *epochs <= MAX_NUMBER as f64).map(|epochs| epochs as u64);
        let step = step
            .or(whole_epochs.zip(self.steps_per_epoch).and_then(|(epochs, steps)| epochs.checked_mul(steps)).map(Step));
        let key = step.or(whole_epochs.map(Step))?;
        Some((key, FoundCheckpoint { step, epochs, sighting: sighting.clone() }))
    }

    /// Whether the file's content, once it is whole, may give it another place than its name does.
    fn must_wait_for(&self, sighting: &Sighting) -> bool {
        let is_placed_by_name = sighting.named.step.is_some();
        let may_be_unfinished = sighting.is_overwritten() || sighting.age() < self.settle_time;
        sighting.content.state == State::Damaged && !is_placed_by_name && may_be_unfinished
    }

    pub fn number(&self, sightings: &[Sighting]) -> Numbered {
        let surest = sightings.iter().min_by_key(|sighting| sighting.named.kind);
        let has_usual_names = surest.is_some_and(|sighting| sighting.named.kind <= NameKind::Usual);
        let trainer = surest.map(|sighting| sighting.content.trainer.name());
        let mut numbered = Numbered::default();
        let mut placed = Vec::new();
        for sighting in sightings.iter().filter(|sighting| !self.must_wait_for(sighting)) {
            let is_of_same_trainer =
                sighting.content.is_of_known_trainer && Some(sighting.content.trainer.name()) == trainer;
            let belongs = !has_usual_names || sighting.named.kind <= NameKind::Usual || is_of_same_trainer;
            match self.place(sighting).filter(|_| belongs) {
                Some(found) => placed.push(found),
                None => numbered.unnumbered.push(sighting.file.name.clone()),
            }
        }
        // Steps and epochs cannot be put in one order.
        let leader = placed.iter().min_by_key(|(_, found)| found.sighting.named.kind);
        let has_steps = leader.map(|(_, found)| found.step.is_some());
        for (key, found) in placed {
            if found.sighting.named.kind > NameKind::Usual && Some(found.step.is_some()) != has_steps {
                numbered.unnumbered.push(found.sighting.file.name);
            } else {
                numbered.add(key, found);
            }
        }
        numbered
    }

    /// Where the epochs come from, for a run whose first checkpoint is this one.
    pub fn explain(&self, first: &FoundCheckpoint) -> Sourced<String> {
        let Sighting { named, content, .. } = &first.sighting;
        match stated_epoch(&first.sighting, self.counting) {
            _ if named.kind == NameKind::Given && named.epoch.is_some() => {
                Sourced::flag("as the names give them".into())
            }
            Some(Epoch::Number(_)) if self.counting.epochs_from_zero => {
                Sourced::recorded("numbered from 0".into(), "a checkpoint of epoch 0")
            }
            Some(Epoch::Number(_)) => Sourced::assumed("numbered from 1".into()),
            _ if content.facts.epoch.is_some() => {
                Sourced::recorded("as the trainer counts them".into(), "each checkpoint")
            }
            _ => Sourced::recorded("as the trainer counts them".into(), "the checkpoints' names"),
        }
    }
}

impl Numbered {
    fn add(&mut self, key: Step, found: FoundCheckpoint) {
        let left_out = match self.checkpoints.get(&key) {
            Some(earlier) if earlier.is_preferred_to(&found) => Some(found),
            _ => self.checkpoints.insert(key, found),
        };
        self.duplicates
            .extend(left_out.filter(|found| !found.sighting.is_overwritten()).map(|found| found.sighting.file.name));
    }
}
