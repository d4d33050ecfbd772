//! Whether a run can be judged as the flags ask, which is known only once it is open.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use dawnwatch_core::progress::counted;
use dawnwatch_core::units::Step;
use dawnwatch_metrics::{Metric, Problem};
use dawnwatch_report::{Criteria, Point};

use crate::scoring::Scorer;
use crate::settings::Settings;

/// A training that has started this evaluator keeps its rows, and loses only what cannot be had.
pub fn for_run(settings: &Settings, scorer: &Scorer) -> Result<Criteria> {
    let (mut criteria, problem) = (settings.outputs.criteria.clone(), scorer.problem());
    let (possible, cause) = match problem {
        _ if scorer.validation().is_none() => (Metric::WITHOUT_LOGITS.into(), "--eval_command gives no logits"),
        Problem::SingleLabel => (Vec::from_iter(Metric::of(problem)), "each image has one class"),
        Problem::MultiLabel => (Vec::from_iter(Metric::of(problem)), "the run is multi-label"),
    };
    for (flag, metric) in criteria.asked_for().into_iter().filter(|(_, metric)| !possible.contains(metric)) {
        let fault = format!("{cause}, so there is no {metric}. Give {flag} one of {}", Metric::names(possible.clone()));
        ensure!(settings.watch.started_by_trainer, fault);
        log::warn!("{fault}");
    }
    criteria.best_metric.take_if(|metric| !possible.contains(metric));
    Ok(criteria)
}

/// Says what the table holds, and which stored rows cannot be judged.
pub fn explain(criteria: &Criteria, problem: Problem, points: &BTreeMap<Step, Point>, table: &str) {
    if problem == Problem::MultiLabel {
        let [first, second] = Metric::headline(problem);
        log::info!("the run is multi-label, so {table} has {first} and {second} in place of top-1 and top-5");
    }
    for (flag, metric) in criteria.asked_for() {
        let count = points.values().filter(|point| point.is_unmeasured(metric)).count();
        if count > 0 {
            let rows = counted(count, "row");
            log::warn!(
                "{flag} passes over {rows} without logits. --rescore adds the {metric}, where a checkpoint is left"
            );
        }
    }
}
