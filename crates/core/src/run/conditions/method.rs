//! The parts of a score's conditions. Their serialised names are a stored format; their `Display` is not.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::{FloatType, ImageSize, PhaseBoundary, PhaseList, Preprocessing, Tta, format_epoch};
use crate::units::WallTime;

/// Identifies the validation data.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum DataId {
    Images {
        /// Of the images' names, labels and sizes, and the bytes of a sample.
        fingerprint: String,
        /// The same for `--data_dir_small`.
        small_copies: Option<String>,
        /// Of every file of both. Releases 1 and 2 stored none.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        checksum: Option<String>,
    },
    /// `--eval_command` reads the images itself, so only their folder is known. It may be empty.
    Command { data_dir: String },
}

impl DataId {
    /// As a score's `data` field has it, which programs compare between releases.
    pub(super) fn without_checksum(mut self) -> Self {
        if let Self::Images { checksum, .. } = &mut self {
            *checksum = None;
        }
        self
    }
}

/// A missing checksum agrees with any, so that rows can be added to a table that has none.
impl PartialEq for DataId {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Images { fingerprint, small_copies, checksum },
                Self::Images { fingerprint: other, small_copies: other_small, checksum: other_checksum },
            ) => {
                let checksums = checksum.as_ref().zip(other_checksum.as_ref());
                fingerprint == other && small_copies == other_small && checksums.is_none_or(|(a, b)| a == b)
            }
            (Self::Command { data_dir }, Self::Command { data_dir: other }) => data_dir == other,
            _ => false,
        }
    }
}

/// Everything besides the weights and the data that decides a row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Method {
    pub image_size: SizeRule,
    pub scored_by: ScoredBy,
    /// This and the next two are for another trainer's run. Ours records them itself.
    pub steps_per_epoch: Option<u64>,
    pub hours_from: Option<HoursFrom>,
    pub ema_weights: bool,
    /// What `--network` named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<String>,
}

/// How each checkpoint's image size is chosen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum SizeRule {
    Fixed {
        pixels: ImageSize,
    },
    /// By the phases in `run.json`.
    AsTrained {
        boundary: PhaseBoundary,
    },
    /// By `--phases`: each one's first epoch and size.
    Phases {
        phases: Vec<(f64, ImageSize)>,
        boundary: PhaseBoundary,
    },
    /// By what each checkpoint says of itself.
    FromCheckpoint,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ScoredBy {
    BuiltIn {
        preprocessing: Preprocessing,
        tta: Tta,
        dtype: FloatType,
    },
    Command {
        command: String,
    },
    /// On the tensors that entered the trainer's own model.
    Snapshot {
        tta: Tta,
        dtype: FloatType,
    },
    /// The logits are those of the trainer's own validation pass.
    Trainer,
}

/// What another trainer's hours are counted from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HoursFrom {
    StartFile,
    /// `--start_time`.
    Given(WallTime),
    /// The first TensorBoard event, or else the first checkpoint.
    FirstTrace,
}

impl SizeRule {
    /// Epochs are rounded as `results.tsv` shows them.
    pub fn of_phases(list: &PhaseList<ImageSize>, boundary: PhaseBoundary) -> Self {
        if let [(_, pixels)] = list.0[..] {
            return Self::Fixed { pixels };
        }
        let rounded = |epoch: f64| format_epoch(epoch).parse().unwrap_or(epoch);
        let phases = list.0.iter().map(|&(epoch, size)| (rounded(epoch), size)).collect();
        Self::Phases { phases, boundary }
    }
}

impl fmt::Display for DataId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Images { fingerprint, small_copies, checksum } => {
                f.write_str(fingerprint)?;
                if let Some(small) = small_copies {
                    write!(f, ", small copies {small}")?;
                }
                checksum.as_ref().map_or(Ok(()), |checksum| write!(f, ", checksum {checksum}"))
            }
            Self::Command { data_dir } => write!(f, "the command's own, at `{data_dir}`"),
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(steps) = self.steps_per_epoch {
            write!(f, "{steps} steps an epoch, ")?;
        }
        write!(f, "{}, {}", self.image_size, self.scored_by)?;
        match self.hours_from {
            Some(HoursFrom::StartFile) => f.write_str(", hours from START")?,
            Some(HoursFrom::Given(time)) => write!(f, ", hours from {time}")?,
            Some(HoursFrom::FirstTrace) => f.write_str(", hours from the run's first trace")?,
            None => {}
        }
        if self.ema_weights {
            f.write_str(", EMA weights")?;
        }
        if let Some(network) = &self.network {
            write!(f, ", as the network {network}")?;
        }
        Ok(())
    }
}

impl fmt::Display for SizeRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let remark = |boundary: &PhaseBoundary| match boundary {
            PhaseBoundary::Own => "",
            PhaseBoundary::Next => " (at a phase's end, the next one's size)",
        };
        match self {
            Self::Fixed { pixels } => write!(f, "{pixels} pixels"),
            Self::AsTrained { boundary } => write!(f, "the size trained at{}", remark(boundary)),
            Self::Phases { phases, boundary } => {
                let pairs: Vec<_> =
                    phases.iter().map(|(epoch, size)| format!("{}:{size}", format_epoch(*epoch))).collect();
                write!(f, "phases {}{}", pairs.join(","), remark(boundary))
            }
            Self::FromCheckpoint => f.write_str("the model's own size or else 224 pixels"),
        }
    }
}

impl fmt::Display for ScoredBy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::BuiltIn { preprocessing, tta, dtype } => {
                write!(f, "{preprocessing}")?;
                write_options(f, *tta, *dtype)
            }
            Self::Command { command } => write!(f, "by the command `{command}`"),
            Self::Snapshot { tta, dtype } => {
                f.write_str("the trainer's own inputs")?;
                write_options(f, *tta, *dtype)
            }
            Self::Trainer => f.write_str("the trainer's own logits"),
        }
    }
}

fn write_options(f: &mut fmt::Formatter, tta: Tta, dtype: FloatType) -> fmt::Result {
    match tta {
        Tta::None => {}
        Tta::Flip => f.write_str(", averaged with the mirror image (--tta flip)")?,
        Tta::Selective => f.write_str(", averaged over six views where in doubt (--tta selective)")?,
    }
    if dtype != FloatType::Fp32 {
        write!(f, ", computed in {dtype}")?;
    }
    Ok(())
}
