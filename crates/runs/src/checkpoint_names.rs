//! What other trainers' file names say of a checkpoint.

use std::sync::LazyLock;

use dawnwatch_core::units::Step;
use dawnwatch_models::checkpoint::WEIGHTS_IN_A_FOLDER;
use dawnwatch_models::checkpoint::parts::SHARD_INDEXES;
use regex::{Regex, RegexBuilder};

use crate::layout::{
    checkpoints_folders, is_metric_folder, is_not_weights, is_numbered_folder, layouts, within_checkpoints_folder,
};
use crate::trainers::TRAINERS;
use crate::trainers::interface::Epoch;

/// In order of preference, where a step is saved in several formats.
const EXTENSIONS: [&str; 12] = [
    ".safetensors",
    ".safetensors.index.json",
    ".index",
    ".pt",
    ".pth",
    ".pth.tar",
    ".ckpt",
    ".bin",
    ".bin.index.json",
    ".onnx",
    ".keras",
    ".weights.h5",
];
/// What `--eval_command` also takes under a loose name. With any extension, plots and logs would be checkpoints.
const COMMAND_EXTENSIONS: [&str; 5] = [".h5", ".hdf5", ".msgpack", ".pdparams", ".tflite"];
/// Only these show whether they are whole before their weights are read, as a file that is overwritten must.
const OVERWRITTEN_EXTENSIONS: [&str; 6] = [".pt", ".pth", ".pth.tar", ".ckpt", ".keras", ".weights.h5"];
/// What else the weights are called in a folder that is numbered.
const OTHER_WEIGHTS_IN_A_FOLDER: [&str; 3] = ["pytorch_model_fsdp.bin", "model.pt", "model.pth"];
/// A larger number in a name is no step or epoch.
pub const MAX_NUMBER: u64 = (1 << 48) - 1;

/// How surely a name is a checkpoint's. Where a folder has surer names, the others are taken for something else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NameKind {
    /// `--checkpoint_pattern` matches it.
    Given,
    /// It is just as a well-known trainer writes it.
    Usual,
    /// It holds a number.
    Numbered,
    /// It has no number, as `last.ckpt`, so the trainer writes it again and again.
    Overwritten,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ParsedName {
    pub kind: NameKind,
    pub step: Option<Step>,
    pub epoch: Option<Epoch>,
    /// A number that may be either, or with [`Epoch::Unknown`] one that only counts the saves.
    pub bare_number: Option<u64>,
}

#[derive(Clone)]
pub struct CheckpointNames {
    patterns: Vec<Regex>,
    is_given: bool,
    takes_any_format: bool,
}

fn case_blind(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).case_insensitive(true).build().expect("a valid pattern")
}

/// The extension's place among those that we read. `None` for any other.
pub fn format_rank(name: &str) -> Option<usize> {
    let lower = name.to_lowercase();
    EXTENSIONS.iter().position(|extension| lower.ends_with(extension))
}

impl CheckpointNames {
    pub fn given(pattern: &Regex) -> Self {
        Self { patterns: vec![pattern.clone()], is_given: true, takes_any_format: true }
    }

    /// With `--eval_command` the format is left to the command, so any extension will do, or a folder.
    pub fn usual(takes_any_format: bool) -> Self {
        let known = EXTENSIONS.map(regex::escape).join("|");
        let extension = if takes_any_format { r"(?:\.[^/]+)?".to_owned() } else { format!("(?:{known})") };
        let folders = checkpoints_folders().collect::<Vec<_>>().join("|");
        let names = TRAINERS.into_iter().flat_map(|trainer| trainer.checkpoint_names(&extension, takes_any_format));
        let patterns = names.map(|name| case_blind(&format!("^(?:(?:{folders})/)?{name}$"))).collect();
        Self { patterns, is_given: false, takes_any_format }
    }

    /// `path` is relative to the run's folder.
    pub fn recognise(&self, path: &str) -> Option<ParsedName> {
        if let Some(name) = with_metrics_unsplit(path).filter(|_| !self.is_given) {
            return self.recognise(&name);
        }
        let Some(groups) = self.patterns.iter().find_map(|pattern| pattern.captures(path)) else {
            return if self.is_given { None } else { self.recognise_loosely(path) };
        };
        let number = |group| small_number(groups.name(group)?.as_str());
        let step = number("step").map(Step);
        let epochs = number("epoch").or(number("epoch0").map(|index| index + 1));
        let kind = if self.is_given { NameKind::Given } else { NameKind::Usual };
        let epoch = epochs.map(|epochs| Epoch::Done(epochs as f64));
        (step.is_some() || epoch.is_some()).then_some(ParsedName { kind, step, epoch, bare_number: None })
    }

    fn recognise_loosely(&self, path: &str) -> Option<ParsedName> {
        static TEMPORARY: LazyLock<Regex> = LazyLock::new(|| case_blind(r"(^|[^a-z])(tmp|temp)([^a-z]|$)"));
        static EPOCH: LazyLock<Regex> =
            LazyLock::new(|| case_blind(r"(?:epochs?|(?:^|[^a-z0-9])ep?)[-_=.]?(\d+)|(\d+)[-_]?epochs?$"));
        static STEP: LazyLock<Regex> =
            LazyLock::new(|| case_blind(r"(?:steps?|iter|iteration)[-_=.]?(\d+)|(\d+)[-_]?(?:steps|iters)$"));
        static BARE: LazyLock<Regex> = LazyLock::new(|| case_blind(r"(?:^|[-_]|[a-z]\.|ckpt|checkpoint|model)(\d+)$"));
        static OVERWRITTEN: LazyLock<Regex> =
            LazyLock::new(|| case_blind(r"last|best|final|checkpoint|ckpt|^model$|^latest"));

        let name = within_checkpoints_folder(path).to_lowercase();
        let further: &[&str] = if self.takes_any_format { &COMMAND_EXTENSIONS } else { &[] };
        let mut weights = WEIGHTS_IN_A_FOLDER.iter().chain(&SHARD_INDEXES).chain(&OTHER_WEIGHTS_IN_A_FOLDER);
        let stem = match name.split_once('/') {
            Some((folder, file)) => (is_numbered_folder(folder) && weights.any(|it| *it == file)).then_some(folder)?,
            None => EXTENSIONS.iter().chain(further).find_map(|extension| name.strip_suffix(extension))?,
        };
        if is_not_weights(stem) || TEMPORARY.is_match(stem) {
            return None;
        }
        let number = |pattern: &Regex| small_number(pattern.captures(stem)?.iter().skip(1).flatten().next()?.as_str());
        let step = number(&STEP).map(Step);
        let epoch = number(&EPOCH).map(Epoch::Number);
        let bare_number = number(&BARE).filter(|_| step.is_none() && epoch.is_none());
        if step.is_some() || epoch.is_some() || bare_number.is_some() {
            // Accelerate numbers its folders by counting them, however often the loop saves.
            let epoch = epoch.or((bare_number.is_some() && name.contains('/')).then_some(Epoch::Unknown));
            return Some(ParsedName { kind: NameKind::Numbered, step, epoch, bare_number });
        }
        let is_overwritten = layouts()
            .filter_map(|layout| layout.own_extension)
            .any(|extension| name.ends_with(extension))
            || (OVERWRITTEN.is_match(stem) && OVERWRITTEN_EXTENSIONS.iter().any(|extension| name.ends_with(extension)));
        is_overwritten.then_some(ParsedName { kind: NameKind::Overwritten, step, epoch, bare_number })
    }
}

/// A slash in the name of a metric makes folders of one of Lightning's names. This is that name with `_` in their place.
fn with_metrics_unsplit(path: &str) -> Option<String> {
    let name = within_checkpoints_folder(path);
    let (folders, rest) = name.rsplit_once('/')?;
    let (metric, _value) = rest.strip_suffix(".ckpt")?.split_once('=')?;
    // These begin a whole name, in a folder that is another run's.
    let is_whole_name = match folders.contains('=') {
        true => ["epoch", "step"].contains(&metric) || metric.ends_with("-epoch"),
        false => metric.ends_with("epoch") || metric.ends_with("step") || metric.contains("val_"),
    };
    (!is_whole_name && is_metric_folder(folders)).then(|| name.replace('/', "_"))
}

fn small_number(digits: &str) -> Option<u64> {
    digits.parse().ok().filter(|&number| number <= MAX_NUMBER)
}

#[cfg(test)]
mod tests {
    use super::Epoch::{Done, Number, Unknown};
    use super::NameKind::{Numbered, Overwritten, Usual};
    use super::*;

    #[test]
    fn names_give_their_step_and_epoch() {
        let names = CheckpointNames::usual(false);
        for (name, expected) in [
            ("model.ckpt-0012.index", Some((Usual, Some(12), None, None))),
            ("model.ckpt-12.PTH.tar", Some((Usual, Some(12), None, None))),
            ("checkpoint-500/model.safetensors", Some((Usual, Some(500), None, None))),
            ("checkpoints/epoch=3-step=1200-v1.ckpt", Some((Usual, Some(1200), Some(Done(4.0)), None))),
            ("best-epoch=03-val_loss=0.25.ckpt", Some((Usual, None, Some(Done(4.0)), None))),
            ("checkpoint-3.pth.tar", Some((Usual, None, Some(Done(4.0)), None))),
            ("model.02-0.45.keras", Some((Usual, None, Some(Done(2.0)), None))),
            ("resnet50-05-0.91-0.33.keras", Some((Usual, None, Some(Done(5.0)), None))),
            ("step_1000-0.45.weights.h5", Some((Usual, Some(1000), None, None))),
            ("net_3.weights.h5", Some((Numbered, None, None, Some(3)))),
            ("epoch_1.pt", Some((Numbered, None, Some(Number(1)), None))),
            ("resnet50_Epoch07_acc0.91.pth", Some((Numbered, None, Some(Number(7)), None))),
            ("checkpoints/resnet18-ep2-step300.safetensors", Some((Numbered, Some(300), Some(Number(2)), None))),
            ("iter_8000.pth", Some((Numbered, Some(8000), None, None))),
            ("model_3.pth", Some((Numbered, None, None, Some(3)))),
            ("model.03.keras", Some((Usual, None, Some(Done(3.0)), None))),
            ("model.step.300.weights.h5", Some((Usual, Some(300), None, None))),
            ("model-0.45.keras", None),
            ("net.7.pt", Some((Numbered, None, None, Some(7)))),
            ("best.keras", Some((Overwritten, None, None, None))),
            ("checkpoints/epoch=1-step=8-val/loss=0.25.ckpt", Some((Usual, Some(8), Some(Done(2.0)), None))),
            ("val/loss=0.25-val/acc=0.50-epoch=1.ckpt", Some((Usual, None, Some(Done(2.0)), None))),
            ("best-val/acc=0.50.ckpt", Some((Overwritten, None, None, None))),
            ("checkpoints/val/epoch=1-step=8.ckpt", None),
            ("focal_loss/val_loss=0.25-epoch=1.ckpt", None),
            ("lr=0.1/val_loss=0.25-epoch=1.ckpt", None),
            ("epoch_0/model.safetensors", Some((Numbered, None, Some(Number(0)), None))),
            ("step_50/pytorch_model.bin", Some((Numbered, Some(50), None, None))),
            ("checkpoints/checkpoint_2/model.safetensors", Some((Numbered, None, Some(Unknown), Some(2)))),
            ("epoch_0/model_1.safetensors", None),
            ("last.ckpt", Some((Overwritten, None, None, None))),
            ("model_best.pth.tar", Some((Overwritten, None, None, None))),
            ("checkpoint-500/optimizer.pt", None),
            ("optimizer_epoch_1.pt", None),
            ("recovery-0-100.pth.tar", None),
            ("tmp.pth.tar", None),
            ("resnet50.pth", None),
            ("model.safetensors", None),
            ("epoch_1.png", None),
            ("model.ckpt-12.meta", None),
            ("model.ckpt-99999999999999999999.pt", None),
        ] {
            let found = names.recognise(name);
            let parts = found.map(|named| (named.kind, named.step.map(|step| step.0), named.epoch, named.bare_number));
            assert_eq!(parts, expected, "{name}");
        }
    }
}
