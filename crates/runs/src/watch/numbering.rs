//! Which files are the run's checkpoints, and each one's step and epoch.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use dawnwatch_core::config::{Sourced, UNKNOWN_EPOCH};
use dawnwatch_core::run::basis::Counting;
use dawnwatch_core::units::Step;

use super::discovery::{CheckpointFile, State, stamp};
use crate::checkpoint_names::{MAX_NUMBER, NameKind, format_rank};
use crate::trainers::interface::Epoch;

/// A trainer writes `last.ckpt` or `model_best.pth.tar` within this time of the same checkpoint's other file.
const SAME_SAVE: Duration = Duration::from_secs(60);
/// A run's first checkpoint may have a number up to this and still be taken for an epoch's.
const LATEST_FIRST_EPOCH: u64 = 10;

#[derive(Clone)]
pub struct NumberedFile {
    pub step: Option<Step>,
    /// The epochs done, by its record or its name. [`UNKNOWN_EPOCH`] says that its row is to do without them.
    pub epochs: Option<f64>,
    pub file: CheckpointFile,
}

impl NumberedFile {
    /// Whether two files of one step are from one save, though their bytes may differ.
    pub fn is_same_save(&self, other: &Self) -> bool {
        let [first, second] = [&self.file, &other.file];
        first.entry.name != second.entry.name
            && (first.is_overwritten() || second.is_overwritten())
            && first.modified().abs_diff(second.modified()) < SAME_SAVE
    }

    /// Whether an overwritten file has not been written since.
    pub fn is_same_file(&self, other: &Self) -> bool {
        let [first, second] = [&self.file.entry, &other.file.entry];
        self.file.is_overwritten() && first.name == second.name && stamp(first) == stamp(second)
    }

    /// Of one save, the file that stays. Otherwise the preferred format, and then the newer.
    fn is_preferred_to(&self, other: &Self) -> bool {
        let pair = [&self.file, &other.file];
        if self.is_same_save(other) {
            let rank = pair.map(|found| (found.name.kind, found.facts.accuracy.is_none(), found.entry.modified));
            return rank[0] < rank[1];
        }
        let has_overwritten = pair.iter().any(|found| found.is_overwritten());
        let format = |found: &CheckpointFile| {
            if has_overwritten { 0 } else { format_rank(&found.entry.name).unwrap_or(usize::MAX) }
        };
        let rank = pair.map(|found| (format(found), Reverse(found.entry.modified)));
        rank[0] < rank[1]
    }
}

#[derive(Default)]
pub struct Numbered {
    /// By the key that their scores are stored under: the step or, in a run that tells none, the whole epochs done. In a
    /// run that tells neither, it is the number of the save, or its time in milliseconds from 1970.
    pub checkpoints: BTreeMap<Step, NumberedFile>,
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
}

/// The number in its name, if that is a step or an epoch.
fn bare_number(file: &CheckpointFile) -> Option<u64> {
    file.name.bare_number.filter(|_| file.name.epoch.is_none())
}

/// Whether neither its name nor its content tells how far the run had come.
fn is_bare(file: &CheckpointFile) -> bool {
    file.is_overwritten() && file.facts.step.is_none() && file.facts.epoch.is_none()
}

/// Of several, only the best is followed: the others repeat its saves, and a target is first met by a new best.
/// Several of the same standing may be of different networks or folds.
fn followed_bare_file(files: &[CheckpointFile]) -> Option<&CheckpointFile> {
    let bare = files.iter().filter(|file| is_bare(file));
    let (best, others): (Vec<_>, Vec<_>) = bare.partition(|file| file.entry.name.to_lowercase().contains("best"));
    match (&best[..], &others[..]) {
        ([only], _) | ([], [only]) => Some(only),
        _ => None,
    }
}

/// What the checkpoints show of how an unknown trainer counts.
pub fn infer_counting(files: &[CheckpointFile], has_steps_flag: bool) -> Counting {
    let numbers: Vec<u64> = files.iter().filter_map(bare_number).collect();
    let by_content = files.iter().find_map(|file| {
        let number = bare_number(file)?;
        let facts = &file.facts;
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
    let counting = Counting {
        names_hold_steps,
        epochs_from_zero: false,
        by_time: files.iter().all(is_bare) && followed_bare_file(files).is_some(),
    };
    let has_epoch_zero = files.iter().any(|file| stated_epoch(file, counting) == Some(Epoch::Number(0)));
    Counting { epochs_from_zero: has_epoch_zero, ..counting }
}

/// The flag comes first, and then the file's content. Only a known trainer's content counts against a usual name.
fn stated_epoch(file: &CheckpointFile, counting: Counting) -> Option<Epoch> {
    let CheckpointFile { name, facts, .. } = file;
    let by_name = name.epoch.or(bare_number(file).filter(|_| !counting.names_hold_steps).map(Epoch::Number));
    match name.kind {
        NameKind::Given => by_name.or(facts.epoch),
        NameKind::Usual if !file.is_signed() => by_name.or(facts.epoch),
        _ => facts.epoch.or(by_name),
    }
}

impl Numbering {
    fn place(&self, file: &CheckpointFile) -> Option<(Step, NumberedFile)> {
        let CheckpointFile { name, facts, .. } = file;
        let trusts_content = file.is_signed() || name.kind > NameKind::Usual;
        let by_name = name.step.or(bare_number(file).filter(|_| self.counting.names_hold_steps).map(Step));
        let step = by_name.or(facts.step.filter(|step| trusts_content && step.0 <= MAX_NUMBER));
        let epochs = match stated_epoch(file, self.counting) {
            Some(Epoch::Done(epochs)) => Some(epochs),
            Some(Epoch::Number(number)) => Some(number as f64 + f64::from(self.counting.epochs_from_zero)),
            Some(Epoch::Unknown) => Some(UNKNOWN_EPOCH),
            Some(Epoch::Unfinished) | None => None,
        };
        if self.counting.by_time {
            let saved_at = file.entry.modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
            let found = NumberedFile { step, epochs: epochs.or(Some(UNKNOWN_EPOCH)), file: file.clone() };
            return Some((Step(saved_at.min(MAX_NUMBER.into()) as u64), found));
        }
        let whole_epochs =
            epochs.filter(|epochs| epochs.fract() == 0.0 && *epochs <= MAX_NUMBER as f64).map(|epochs| epochs as u64);
        let step = step
            .or(whole_epochs.zip(self.steps_per_epoch).and_then(|(epochs, steps)| epochs.checked_mul(steps)).map(Step));
        let save = name.bare_number.filter(|_| name.epoch == Some(Epoch::Unknown));
        let key = step.or(whole_epochs.or(save).map(Step))?;
        Some((key, NumberedFile { step, epochs, file: file.clone() }))
    }

    /// Whether the file's content, once it is whole, may give it another place than its name does.
    fn must_wait_for(&self, file: &CheckpointFile) -> bool {
        let is_placed_by_name = file.name.step.is_some();
        let may_be_unfinished = file.is_overwritten() || file.is_fresh;
        file.state == State::Damaged && !is_placed_by_name && may_be_unfinished
    }

    pub fn number(&self, files: &[CheckpointFile]) -> Numbered {
        let surest = files.iter().min_by_key(|file| file.name.kind);
        let has_usual_names = surest.is_some_and(|file| file.name.kind <= NameKind::Usual);
        let trainer = surest.map(|file| file.trainer.name());
        let mut numbered = Numbered::default();
        let mut placed = Vec::new();
        let followed = followed_bare_file(files).map(|file| &file.entry.name);
        for file in files.iter().filter(|file| !self.must_wait_for(file)) {
            let is_of_same_trainer = file.is_signed() && Some(file.trainer.name()) == trainer;
            let belongs = !has_usual_names || file.name.kind <= NameKind::Usual || is_of_same_trainer;
            let is_followed = !is_bare(file) || followed == Some(&file.entry.name);
            match self.place(file).filter(|_| belongs && is_followed) {
                Some(found) => placed.push(found),
                None => numbered.unnumbered.push(file.entry.name.clone()),
            }
        }
        // Steps and epochs cannot be put in one order.
        let leader = placed.iter().min_by_key(|(_, found)| found.file.name.kind);
        let has_steps = leader.map(|(_, found)| found.step.is_some());
        for (key, found) in placed {
            if found.file.name.kind > NameKind::Usual && Some(found.step.is_some()) != has_steps {
                numbered.unnumbered.push(found.file.entry.name);
            } else {
                numbered.add(key, found);
            }
        }
        numbered
    }

    /// Where the epochs come from, for a run whose first checkpoint is this one.
    pub fn explain(&self, first: &NumberedFile) -> Sourced<String> {
        let CheckpointFile { name, facts, .. } = &first.file;
        match stated_epoch(&first.file, self.counting) {
            _ if first.epochs.is_some_and(f64::is_nan) => {
                Sourced::recorded("not told, so the rows have none".into(), "the checkpoints and their names")
            }
            _ if name.kind == NameKind::Given && name.epoch.is_some() => Sourced::flag("as the names give them".into()),
            Some(Epoch::Number(_)) if self.counting.epochs_from_zero => {
                Sourced::recorded("numbered from 0".into(), "a checkpoint of epoch 0")
            }
            Some(Epoch::Number(_)) => Sourced::assumed("numbered from 1".into()),
            _ if facts.epoch.is_some() => Sourced::recorded("as the trainer counts them".into(), "each checkpoint"),
            _ => Sourced::recorded("as the trainer counts them".into(), "the checkpoints' names"),
        }
    }
}

impl Numbered {
    fn add(&mut self, key: Step, found: NumberedFile) {
        let left_out = match self.checkpoints.get(&key) {
            Some(earlier) if earlier.is_preferred_to(&found) => Some(found),
            _ => self.checkpoints.insert(key, found),
        };
        self.duplicates
            .extend(left_out.filter(|found| !found.file.is_overwritten()).map(|found| found.file.entry.name));
    }
}
