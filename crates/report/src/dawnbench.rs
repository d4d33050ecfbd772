//! A DAWNBench submission: a table with exactly the task's columns, and its description.

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::format_epoch;
use dawnwatch_metrics::{Metric, Target};
use serde_json::json;

use super::point::Point;
use super::run::Run;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Task {
    Cifar10,
    Imagenet,
}

impl Task {
    pub fn target(self) -> Target {
        match self {
            Self::Cifar10 => Target { metric: Metric::TOP1, value: 94.0 },
            Self::Imagenet => Target { metric: Metric::TOP5, value: 93.0 },
        }
    }

    /// By its number of classes, or for a results file by its columns.
    pub fn of(run: &Run) -> Option<Self> {
        let classes = run.details.as_ref().map(|details| details.score.tally.per_class.images.len());
        match classes {
            Some(10) => Some(Self::Cifar10),
            Some(1000) => Some(Self::Imagenet),
            None if run.points.iter().all(|point| point.value(Metric::TOP5).is_none()) => Some(Self::Cifar10),
            _ => None,
        }
    }
}

pub struct Entry {
    pub task: Task,
    pub author: String,
    pub author_email: String,
    pub model: String,
    pub hardware: String,
    pub framework: String,
    pub code_url: Option<String>,
    pub cost_per_hour: Option<f64>,
}

/// The two files' names and contents.
pub fn render(run: &Run, entry: &Entry) -> Result<[(String, String); 2]> {
    ensure!(!run.points.is_empty(), "{} has no rows yet; run the evaluator first", run.path);
    let stem = [&entry.author, &entry.model, &entry.hardware, &entry.framework].map(|text| slug(text)).join("_");
    Ok([(format!("{stem}.tsv"), table(run, entry.task)?), (format!("{stem}.json"), description(entry))])
}

fn table(run: &Run, task: Task) -> Result<String> {
    let has_top5 = task == Task::Imagenet;
    let mut table = format!("epoch\thours\ttop1Accuracy{}\n", if has_top5 { "\ttop5Accuracy" } else { "" });
    for point in &run.points {
        let epoch = format_epoch(point.epoch);
        let missing =
            |what| format!("{} has no {what} at epoch {epoch}, and DAWNBench needs it in every row", run.path);
        ensure!(!point.epoch.is_nan(), "{} has a row without an epoch, and DAWNBench needs one in every row", run.path);
        let hours = point.hours.with_context(|| missing("hours"))?;
        let top1 = point.value(Metric::TOP1).with_context(|| missing("top-1"))?;
        table += &format!("{epoch}\t{}\t{}", cell(point, hours, 6), cell(point, top1, 2));
        if has_top5 {
            let top5 = point.value(Metric::TOP5).with_context(|| missing("top-5"))?;
            table += &format!("\t{}", cell(point, top5, 2));
        }
        table.push('\n');
    }
    Ok(table)
}

/// A results file's digits are kept, since rounding could carry a row over the target.
fn cell(point: &Point, value: f64, decimals: usize) -> String {
    if point.is_from_results_file() { value.to_string() } else { format!("{value:.decimals$}") }
}

fn description(entry: &Entry) -> String {
    let mut description = json!({
        "version": "v1.0",
        "author": entry.author,
        "authorEmail": entry.author_email,
        "framework": entry.framework,
        "model": entry.model,
        "hardware": entry.hardware,
        "timestamp": chrono::Local::now().format("%Y-%m-%d").to_string(),
    });
    if let Some(url) = &entry.code_url {
        description["codeURL"] = json!(url);
    }
    if let Some(cost) = entry.cost_per_hour.filter(|cost| cost.is_finite()) {
        description["costPerHour"] = json!(cost);
    }
    format!("{description:#}\n")
}

/// `A. Lab` as `a-lab`.
fn slug(text: &str) -> String {
    let words: Vec<_> = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    words.join("-").to_lowercase().chars().take(40).collect()
}
