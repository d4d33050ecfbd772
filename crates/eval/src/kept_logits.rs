//! Keeping each score's logits, and using them in place of its checkpoint.

use anyhow::Result;
use dawnwatch_core::run::conditions::Conditions;
use dawnwatch_core::run::logits::StoredLogits;
use dawnwatch_core::run::names::{EvalNames, logits_file};
use dawnwatch_core::run::private;
use dawnwatch_core::run::score::Score;
use dawnwatch_storage::lease::LeaseLost;
use dawnwatch_storage::{Moved, Storage, ensure_room, local_path};
use xxhash_rust::xxh3::xxh3_64;

use crate::attempt::NewScore;
use crate::scoring::Scorer;

pub struct KeptLogits {
    evaluation: String,
    has_warned: bool,
}

impl KeptLogits {
    pub fn new(names: &EvalNames) -> Self {
        Self { evaluation: names.folder(), has_warned: false }
    }

    /// Notes in the score where they are. The row, and the trainer's next checkpoints, matter more than they do.
    pub fn keep(&mut self, storage: &dyn Storage, new: &mut NewScore, checkpoint_bytes: u64) -> Result<()> {
        let Some(bytes) = &new.logits_file else { return Ok(()) };
        let folder = xxh3_64(&serde_json::to_vec(&(&self.evaluation, &new.score.conditions))?);
        let write = || {
            private::make_folder(storage)?;
            local_path(storage, "").map_or(Ok(()), |path| ensure_room(&path, bytes.len() as u64, checkpoint_bytes))?;
            storage.publish(&logits_file(folder, new.score.step), bytes)
        };
        match write() {
            Ok(()) => new.score.logits_folder = Some(folder),
            Err(error) if error.is::<Moved>() || error.is::<LeaseLost>() => return Err(error),
            Err(_) if std::mem::replace(&mut self.has_warned, true) => {}
            Err(error) => log::warn!("the rows and their metrics go on, but their logits are not kept: {error:#}"),
        }
        Ok(())
    }
}

/// Gives the stored scores the slices that are now asked for. One whose logits are not kept is left to be scored again.
pub fn slice_again(storage: &dyn Storage, names: &EvalNames, conditions: &Conditions, scorer: &Scorer) -> Result<()> {
    let Some(validation) = scorer.validation().filter(|it| it.sliced_by().is_some()) else { return Ok(()) };
    let lacks_them = |score: &Score| score.conditions == *conditions && score.tally.sliced_by != validation.sliced_by();
    for step in Score::steps(storage, names)? {
        let Some(score) = Score::read(storage, names, step)?.filter(lacks_them) else { continue };
        let stored = StoredLogits::read(storage, &score).inspect_err(|error| log::warn!("{error:#}"));
        let Ok(Some(StoredLogits { answers, images })) = stored else { continue };
        let is_in_place = |(row, name): (usize, &String)| {
            let index = answers.index(row);
            index < validation.images.len() && validation.image_name(index, score.image_size) == *name
        };
        if images.iter().enumerate().all(is_in_place) {
            Score { tally: validation.sliced(score.tally, &answers), ..score }.write(storage, names)?;
        }
    }
    Ok(())
}
