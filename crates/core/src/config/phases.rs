//! Progressive resizing: which image size each step is trained at.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::epochs::{format_epoch, step_at};
use super::image_size::{ImageSize, SIDES};
use super::numbers::{pairs, parse_non_negative};
use crate::units::Step;

/// Which phase a checkpoint saved exactly at a phase's end is scored in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum PhaseBoundary {
    #[default]
    Own,
    Next,
}

/// Phases as people write them: first epoch and size. Our trainer takes only the sides of squares.
#[derive(Clone, Debug, PartialEq)]
pub struct PhaseList<Size = usize>(pub Vec<(f64, Size)>);

impl FromStr for PhaseList<ImageSize> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let explain = |cause: String| format!("{cause}; write `first epoch:size` pairs, as in 0:16,2:24,4:32");
        let pairs = pairs(text).ok_or_else(|| explain("a phase lacks its colon".into()))?;
        let mut phases = Vec::new();
        for (epoch, size) in pairs {
            let epoch = parse_non_negative(epoch).map_err(explain)?;
            let size = size.parse().map_err(explain)?;
            phases.push((epoch, size));
        }
        if phases[0].0 != 0.0 {
            return Err(explain("the first phase must begin at epoch 0".into()));
        }
        if !phases.is_sorted_by(|a, b| a.0 < b.0) {
            return Err(explain("the epochs must increase".into()));
        }
        Ok(Self(phases))
    }
}

impl PhaseList<ImageSize> {
    pub fn of_squares(list: PhaseList) -> Self {
        Self(list.0.into_iter().map(|(epoch, side)| (epoch, ImageSize::square(side))).collect())
    }

    /// Fails with the first size that is no square.
    pub fn squares(&self) -> Result<PhaseList, ImageSize> {
        let side =
            |&(epoch, size): &(f64, ImageSize)| if size.is_square() { Ok((epoch, size.height)) } else { Err(size) };
        self.0.iter().map(side).collect::<Result<_, _>>().map(PhaseList)
    }

    /// As [`Phases::size_at`].
    pub fn size_at(&self, step: Step, steps_per_epoch: f64, boundary: PhaseBoundary) -> ImageSize {
        let steps_taken = if boundary == PhaseBoundary::Own { step.previous() } else { step };
        let begun = self.0.partition_point(|&(epoch, _)| step_at(epoch, steps_per_epoch) <= steps_taken);
        self.0[begun - 1].1
    }
}

impl PhaseList {
    /// Of phases that round to one step, the last is kept.
    pub fn in_steps(&self, steps_per_epoch: f64) -> Phases {
        let mut phases: Vec<Phase> = Vec::new();
        for &(epoch, size) in &self.0 {
            let first_step = step_at(epoch, steps_per_epoch);
            phases.pop_if(|last| last.first_step == first_step);
            phases.push(Phase { first_step, size });
        }
        Phases(phases)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Phase {
    /// Steps already taken when the phase begins.
    pub first_step: Step,
    pub size: usize,
}

/// In step order, the first at step 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Phase>")]
pub struct Phases(Vec<Phase>);

impl TryFrom<Vec<Phase>> for Phases {
    type Error = &'static str;

    fn try_from(phases: Vec<Phase>) -> Result<Self, Self::Error> {
        let valid = phases.first().is_some_and(|first| first.first_step == Step(0))
            && phases.is_sorted_by(|a, b| a.first_step < b.first_step)
            && phases.iter().all(|phase| SIDES.contains(&phase.size));
        if valid { Ok(Self(phases)) } else { Err("the phases are out of order or out of range") }
    }
}

impl Phases {
    /// The size of the step that follows `steps_taken`.
    pub fn size_after(&self, steps_taken: Step) -> usize {
        let begun = self.0.partition_point(|phase| phase.first_step <= steps_taken);
        self.0[begun - 1].size
    }

    /// The size that a checkpoint's last step was trained at.
    pub fn size_of_checkpoint(&self, step: Step) -> usize {
        self.size_after(step.previous())
    }

    pub fn size_at(&self, step: Step, boundary: PhaseBoundary) -> usize {
        match boundary {
            PhaseBoundary::Own => self.size_of_checkpoint(step),
            PhaseBoundary::Next => self.size_after(step),
        }
    }

    pub fn one_ends_at(&self, step: Step) -> bool {
        self.0[1..].iter().any(|phase| phase.first_step == step)
    }

    /// The phases that begin within the first `steps` steps.
    pub fn within(&self, steps: Step) -> &[Phase] {
        &self.0[..self.0.partition_point(|phase| phase.first_step < steps)]
    }

    /// The pixels of one image from each of the first `steps` steps.
    pub fn pixels_until(&self, steps: Step) -> f64 {
        let phases = self.within(steps);
        let ends = phases.iter().skip(1).map(|next| next.first_step).chain([steps]);
        phases.iter().zip(ends).map(|(phase, end)| (end.0 - phase.first_step.0) as f64 * phase.size.pow(2) as f64).sum()
    }

    /// Whether images of `size` come from the small copies, as those of the first of several phases do.
    pub fn takes_small_copies(&self, size: usize) -> bool {
        self.0.len() > 1 && size <= self.0[0].size
    }

    /// As `--phases` would spell those within `steps`.
    pub fn describe(&self, steps: Step, steps_per_epoch: u64) -> String {
        let spell = |phase: &Phase| {
            format!("{}:{}", format_epoch(phase.first_step.0 as f64 / steps_per_epoch as f64), phase.size)
        };
        self.within(steps).iter().map(spell).collect::<Vec<_>>().join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_at_a_phase_end_belongs_to_that_phase() {
        let list: PhaseList<ImageSize> = "0:16, 0.29:24, 2:32".parse().unwrap();
        let phases = list.squares().unwrap().in_steps(100.0);
        for boundary in [PhaseBoundary::Own, PhaseBoundary::Next] {
            for step in (0..300).map(Step) {
                assert_eq!(list.size_at(step, 100.0, boundary), ImageSize::square(phases.size_at(step, boundary)));
            }
        }
        let sizes = [0, 1, 29, 30, 200, 201].map(|step| phases.size_of_checkpoint(Step(step)));
        assert_eq!(sizes, [16, 16, 16, 24, 24, 32]);
        assert!(phases.one_ends_at(Step(29)) && !phases.one_ends_at(Step(0)) && !phases.one_ends_at(Step(30)));
    }

    #[test]
    fn bad_lists_name_their_fault() {
        for (text, cause) in [
            ("", "colon"),
            ("16,24", "colon"),
            ("1:16", "epoch 0"),
            ("0:16,2:24,2:32", "increase"),
            ("0:0", "image size"),
            ("0:16,nan:24", "not a number"),
            ("0:16,-1:24", "not a number"),
        ] {
            let message = text.parse::<PhaseList<ImageSize>>().unwrap_err();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
