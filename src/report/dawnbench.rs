//! A DAWNBench submission: a table with exactly the task's columns, and its description.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::Run;
use crate::config::{Metric, Target, format_epoch};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Task {
    #[value(alias = "cifar-10")]
    Cifar10,
    Imagenet,
}

impl Task {
    pub fn target(self) -> Target {
        match self {
            Self::Cifar10 => Target { metric: Metric::Top1, percent: 94.0 },
            Self::Imagenet => Target { metric: Metric::Top5, percent: 93.0 },
        }
    }

    /// By its number of classes, or for a results file by its columns.
    pub fn of(run: &Run) -> Option<Self> {
        match run.details.as_ref().map(|details| details.score.tally.per_class.images.len()) {
            Some(10) => Some(Self::Cifar10),
            Some(1000) => Some(Self::Imagenet),
            None if run.points.iter().all(|point| point.top5.is_none()) => Some(Self::Cifar10),
            _ => None,
        }
    }
}

pub struct Entry<'a> {
    pub task: Task,
    pub author: &'a str,
    pub author_email: &'a str,
    pub model: &'a str,
    pub hardware: &'a str,
    pub framework: &'a str,
    pub code_url: Option<&'a str>,
    pub cost_per_hour: Option<f64>,
}

/// The two files' names and contents.
pub fn render(run: &Run, entry: &Entry) -> Result<[(String, String); 2]> {
    ensure!(!run.points.is_empty(), "{} has no rows yet; run the evaluator first", run.path);
    let has_top5 = entry.task == Task::Imagenet;
    let mut table = format!("epoch\thours\ttop1Accuracy{}\n", if has_top5 { "\ttop5Accuracy" } else { "" });
    for point in &run.points {
        let epoch = format_epoch(point.epoch);
        let lacks = |what| format!("{} has no {what} at epoch {epoch}, and DAWNBench needs it in every row", run.path);
        // A file's digits are kept, since rounding could carry a row over the target.
        let shown = |value: f64, decimals: usize| {
            if point.step.is_some() { format!("{value:.decimals$}") } else { value.to_string() }
        };
        table +=
            &format!("{epoch}\t{}\t{}", shown(point.hours.with_context(|| lacks("hours"))?, 6), shown(point.top1, 2));
        if has_top5 {
            table += &format!("\t{}", shown(point.top5.with_context(|| lacks("top-5"))?, 2));
        }
        table.push('\n');
    }
    let Entry { author, author_email, model, hardware, framework, .. } = entry;
    let mut description = json!({
        "version": "v1.0",
        "author": author,
        "authorEmail": author_email,
        "framework": framework,
        "model": model,
        "hardware": hardware,
        "timestamp": chrono::Local::now().format("%Y-%m-%d").to_string(),
    });
    for (key, value) in [("codeURL", json!(entry.code_url)), ("costPerHour", json!(entry.cost_per_hour))] {
        if !value.is_null() {
            description[key] = value;
        }
    }
    let word = |text: &str| {
        let pieces: Vec<_> = text.split(|c: char| !c.is_alphanumeric()).filter(|piece| !piece.is_empty()).collect();
        String::from_iter(pieces.join("-").to_lowercase().chars().take(40))
    };
    let stem = [author, model, hardware, framework].map(|text| word(text)).join("_");
    Ok([(format!("{stem}.tsv"), table), (format!("{stem}.json"), format!("{description:#}\n"))])
}
