//! What the files of a model directory are called.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use anyhow::Result;
use dawnwatch_storage::{Entry, Storage};

use crate::units::Step;

pub const START: &str = "START";
pub const DONE: &str = "DONE";
/// Asks the trainer to save and end.
pub const STOP: &str = "STOP";
pub const RUN: &str = "run.json";
pub const TRAINER_LOCK: &str = ".trainer.lock";
/// Held by a command that trains, and has started an evaluator of its own. `dawnwatch.Run` takes it too.
pub const RUN_LOCK: &str = ".run.lock";
/// What only a trainer needs, and its journal.
pub const TRAIN_FOLDER: &str = "train";
pub const JOURNAL: &str = "train/journal.jsonl";
/// The folder for what must not leave the machine. Hugging Face's `Trainer` uploads nothing that begins with `_`.
pub const PRIVATE: &str = "_dawnwatch";
/// Which runs of MLflow and W&B the trainer writes to. Only Python looks inside.
pub const TRAINERS_TRACKERS: &str = "_dawnwatch/trackers.json";
/// An empty file. It leaves the name `metrics.tsv` to the trainer, which may not have used it yet.
pub const TRAINER_HAS_METRICS: &str = "_dawnwatch/trainer-has-metrics";

/// Which checkpoints our trainer is to keep for `--average`.
pub const AVERAGING: &str = "_dawnwatch/averaging.json";
/// The way to the training images of a script that `dawnwatch run` has watched.
pub const TRAINING_DATA: &str = "_dawnwatch/training.json";

/// The number between `prefix` and `suffix`, if it is written the one way we write it.
fn numbered(name: &str, prefix: &str, suffix: &str) -> Option<Step> {
    let digits = name.strip_prefix(prefix)?.strip_suffix(suffix)?;
    digits.parse().ok().filter(|step: &Step| step.to_string() == digits)
}

pub fn checkpoint(step: Step) -> String {
    format!("model.ckpt-{step}.safetensors")
}

pub fn checkpoint_step(name: &str) -> Option<Step> {
    numbered(name, "model.ckpt-", ".safetensors")
}

/// The checkpoints in a listing, by step.
pub fn checkpoints_among(entries: Vec<Entry>) -> BTreeMap<Step, Entry> {
    entries.into_iter().filter_map(|entry| Some((checkpoint_step(&entry.name)?, entry))).collect()
}

pub fn optimizer_state(step: Step) -> String {
    format!("{TRAIN_FOLDER}/optimizer-{step}.safetensors")
}

/// The steps whose optimiser state is there.
pub fn optimizer_steps(storage: &dyn Storage) -> Result<BTreeSet<Step>> {
    let entries = storage.list(TRAIN_FOLDER)?.unwrap_or_default();
    Ok(entries.iter().filter_map(|entry| numbered(&entry.name, "optimizer-", ".safetensors")).collect())
}

/// Each table has its own `folder`, so the logits of one that is set aside are never overwritten.
pub fn logits_file(folder: u64, step: Step) -> String {
    format!("{PRIVATE}/logits/{folder:016x}/{step}.npz")
}

/// For a name within [`EvalNames::scores_folder`].
pub fn score_step(name: &str) -> Option<Step> {
    numbered(name, "", ".json")
}

/// Whether a shell's `*` has picked up something that a sweep's evaluator writes beside the runs.
pub fn is_of_sweep(name: &str) -> bool {
    name == PRIVATE || (name.starts_with("sweep") && (name.ends_with(".html") || name.ends_with(".xlsx")))
}

/// The names of the files that an evaluator writes. `--eval_name` adds a suffix to each.
#[derive(Clone, Debug, Default)]
pub struct EvalNames {
    suffix: String,
}

impl FromStr for EvalNames {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let plain = name.chars().all(|c| c.is_alphanumeric() || c == '-' || c == '_');
        if plain && (1..=64).contains(&name.len()) {
            Ok(Self { suffix: format!("_{name}") })
        } else {
            Err("the name goes into file names: use up to 64 letters, digits, `-` and `_`")
        }
    }
}

impl EvalNames {
    /// The evaluation whose [`Self::folder`] this is.
    pub fn of_folder(folder: &str) -> Option<Self> {
        match folder.strip_prefix("eval")? {
            "" => Some(Self::default()),
            suffix => suffix.strip_prefix('_')?.parse().ok(),
        }
    }

    /// What `--eval_name` gave, or nothing.
    pub fn name(&self) -> &str {
        self.suffix.strip_prefix('_').unwrap_or_default()
    }

    /// The folder with the checkpoints of a named evaluation that `dawnwatch run` has made.
    pub fn checkpoints(&self) -> String {
        format!("{}.checkpoints", self.folder())
    }

    /// The files and folders that hold its results. The scores come last.
    pub fn outputs(&self) -> [String; 9] {
        let [partial, unconfirmed] = [self.partial_results(), self.unconfirmed_results()];
        let (page, workbook, exports, average) = (self.page(), self.workbook(), self.exports(), self.average());
        [
            self.results(),
            partial,
            unconfirmed,
            page,
            workbook,
            exports,
            average.results(),
            average.folder(),
            self.folder(),
        ]
    }

    /// Those of the curve that `--average` adds.
    pub fn average(&self) -> Self {
        Self { suffix: format!("{}_average", self.suffix) }
    }

    /// The other way, if these are an average's.
    pub fn before_averaging(&self) -> Self {
        Self { suffix: self.suffix.strip_suffix("_average").unwrap_or(&self.suffix).into() }
    }

    /// The folder with the audit's tables.
    pub fn audit(&self) -> String {
        format!("audit{}", self.suffix)
    }

    pub fn audit_page(&self) -> String {
        format!("{PRIVATE}/audit{}.html", self.suffix)
    }

    /// How many validation images are among the training images.
    pub fn overlap(&self) -> String {
        format!("{}/overlap.json", self.folder())
    }

    /// The folder with the description of a network that is no ResNet. It stays when the scores are set aside.
    pub fn network(&self) -> String {
        format!("{}.network", self.folder())
    }

    pub fn folder(&self) -> String {
        format!("eval{}", self.suffix)
    }

    pub fn scores_folder(&self) -> String {
        format!("{}/scores", self.folder())
    }

    pub fn score(&self, step: Step) -> String {
        format!("{}/{step}.json", self.scores_folder())
    }

    pub fn predictions(&self, step: Step) -> String {
        format!("{}/predictions-{step}.tsv", self.folder())
    }

    pub fn results(&self) -> String {
        format!("results{}.tsv", self.suffix)
    }

    /// The second is for where the first is the trainer's own file.
    pub fn metrics(&self) -> [String; 2] {
        ["", ".dawnwatch"].map(|mark| format!("metrics{}{mark}.tsv", self.suffix))
    }

    /// Rows over only some of the validation images, which must not pass for whole ones.
    pub fn partial_results(&self) -> String {
        format!("results{}.partial.tsv", self.suffix)
    }

    pub fn unconfirmed_results(&self) -> String {
        format!("results{}.unconfirmed.tsv", self.suffix)
    }

    pub fn classes(&self) -> String {
        Self::classes_in(&self.folder())
    }

    /// The same for a folder that may have been set aside.
    pub fn classes_in(folder: &str) -> String {
        format!("{folder}/classes.json")
    }

    pub fn hyperparameters(&self) -> String {
        format!("{}/hyperparameters.json", self.folder())
    }

    pub fn image_place(&self) -> String {
        format!("{PRIVATE}/images{}.json", self.suffix)
    }

    /// This and the next are in the folder above a sweep's runs.
    pub fn sweep_page(&self) -> String {
        format!("sweep{}.html", self.suffix)
    }

    pub fn sweep_workbook(&self) -> String {
        format!("sweep{}.xlsx", self.suffix)
    }

    pub fn mistakes(&self) -> String {
        format!("{PRIVATE}/mistakes{}.json", self.suffix)
    }

    /// What [`Self::page`] leaves out: pictures, and the names of files.
    pub fn private_page(&self) -> String {
        format!("{PRIVATE}/mistakes{}.html", self.suffix)
    }

    pub fn page(&self) -> String {
        format!("report{}.html", self.suffix)
    }

    pub fn workbook(&self) -> String {
        format!("results{}.xlsx", self.suffix)
    }

    pub fn exports(&self) -> String {
        format!("export{}", self.suffix)
    }

    /// Where evaluators with `--shared` say what they are working on.
    pub fn claims(&self) -> String {
        format!(".{}.claims", self.folder())
    }

    /// Where another trainer's checkpoints are kept until they are scored.
    pub fn held(&self) -> String {
        format!("{PRIVATE}/held{}", self.suffix)
    }

    /// The one event file of evaluators with `--shared`.
    pub fn shared_events(&self) -> String {
        format!("{}/events.out.tfevents.shared", self.folder())
    }

    /// Held by the one evaluator that writes to the trackers.
    pub fn tracker_lock(&self) -> String {
        format!(".{}.tracker.lock", self.folder())
    }

    pub fn lock(&self) -> String {
        format!(".{}.lock", self.folder())
    }
}

/// Renames `name` to one that says it was kept and when, and returns that.
pub fn set_aside(storage: &dyn Storage, name: &str) -> Result<String> {
    let kept = kept_name(storage, name)?;
    storage.rename(name, &kept)?;
    Ok(kept)
}

/// An unused name to keep `name` under, such as `results.kept-20260131-093000.tsv`.
pub fn kept_name(storage: &dyn Storage, name: &str) -> Result<String> {
    let (stem, extension) = [".tsv", ".xlsx", ".html"]
        .into_iter()
        .find_map(|end| Some((name.strip_suffix(end)?, end)))
        .unwrap_or((name, ""));
    let time = chrono::Local::now().format("%Y%m%d-%H%M%S");
    let mut kept = format!("{stem}.kept-{time}{extension}");
    let mut attempt = 1;
    while storage.stat(&kept)?.is_some() {
        attempt += 1;
        kept = format!("{stem}.kept-{time}-{attempt}{extension}");
    }
    Ok(kept)
}
