//! `imagenet/main.py` of PyTorch's examples. It overwrites one file in its working directory, and saves no arguments.

use anyhow::Result;
use dawnwatch_core::config::{ImageSize, Origin, Preprocessing, Sourced};
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_data::FolderRule;
use dawnwatch_models::checkpoint::{NetworkRecipe, architecture, folder_of};
use serde_json::{Value, json};

use super::interface::{
    Conventions, Epoch, Facts, Places, RecordedTransform, ReportedAccuracy, RunRecord, StartTrace, Trainer,
};

const IMAGE_SIZE: ImageSize = ImageSize::square(224);

pub struct ImagenetExample;

/// The second name is from before 2018.
fn best_top1(record: &Value) -> Option<f64> {
    record["best_acc1"].as_f64().or(record["best_prec1"].as_f64())
}

impl Trainer for ImagenetExample {
    fn name(&self) -> &'static str {
        "PyTorch's ImageNet example"
    }

    fn ignores_stop(&self) -> bool {
        true
    }

    fn recognises(&self, record: &Value) -> bool {
        record["arch"].is_string() && record["epoch"].is_u64() && best_top1(record).is_some()
    }

    fn facts(&self, record: &Value, path: &str) -> Facts {
        let best_top1 = best_top1(record);
        let is_the_best = record["epoch"] == 1 || path[folder_of(path).len()..].starts_with("model_best");
        Facts {
            epoch: record["epoch"].as_f64().map(Epoch::Done),
            accuracy: best_top1.filter(|_| is_the_best).map(|top1| ReportedAccuracy { top1, loss: None }),
            best_top1,
            ..Facts::default()
        }
    }

    fn describe(&self, record: &Value, _places: Places) -> Result<RunRecord> {
        let origin = Origin::Recorded("that script's fixed settings".into());
        let transform = RecordedTransform::of(Preprocessing::TORCHVISION, Some(IMAGE_SIZE), &origin);
        let architecture = record["arch"].as_str().map(|name| Sourced::recorded(name.to_owned(), "the checkpoint"));
        Ok(RunRecord {
            recipe: architecture
                .clone()
                .map(|name| name.map(|name| NetworkRecipe::Torchvision { name, is_fine_tuned: None })),
            architecture,
            // Many copies of the script have been edited.
            transform: RecordedTransform { may_be_overridden: true, ..transform },
            folder_rule: Some(FolderRule::Torchvision),
            keeps_spare_outputs: true,
            save_interval: Some(1.0),
            hyperparameters: Hyperparameters::of_json(&json!({"arch": record["arch"]})),
            ..RunRecord::default()
        })
    }

    fn unsupported_feature(&self, record: &Value) -> Option<String> {
        architecture::unsupported_name(record["arch"].as_str()?)
    }

    fn conventions(&self) -> Conventions {
        Conventions { start: StartTrace::Process, ..Conventions::USUAL }
    }
}
