//! The report for programs.

use dawnwatch_core::config::Metric;
use serde_json::{Value, json};

use super::comparison::ranked;
use super::criteria::Criteria;
use super::details::Details;
use super::point::Point;
use super::run::Run;
use super::seeds::{self, Summary};

fn point_json(point: &Point, criteria: &Criteria) -> Value {
    json!({
        "epoch": point.epoch,
        "hours": point.hours,
        "cost": criteria.cost(point),
        "top1": point.top1,
        "top1_interval": point.interval(Metric::Top1),
        "top5": point.top5,
        "top5_interval": point.interval(Metric::Top5),
        "loss": point.loss,
        "trainer_top1": point.trainer_top1,
        "step": point.step,
        "image_size": point.image_size,
    })
}

fn seeds_json(runs: &[Run], set: &[usize], rank: usize, criteria: &Criteria) -> Value {
    let summary = Summary::of(runs, set, criteria);
    json!({
        "paths": Vec::from_iter(set.iter().map(|&index| &runs[index].path)),
        "rank": rank,
        "reached": criteria.target.map(|_| summary.reached),
        "hours": summary.hours,
        "epoch": summary.epoch,
        "best": summary.best,
    })
}

fn run_json(run: &Run, rank: usize, seeds: Value, criteria: &Criteria) -> Value {
    json!({
        "format_version": 1,
        "path": run.path,
        "rank": rank,
        "seeds": seeds,
        "state": run.state.map(|state| state.trainer),
        "checkpoints": run.state,
        "rows": run.points.len(),
        "points": Vec::from_iter(run.points.iter().map(|point| point_json(point, criteria))),
        "best": run.best(criteria).map(|point| point_json(point, criteria)),
        "last": run.points.last().map(|point| point_json(point, criteria)),
        "target": run.first_at_target(criteria).map(|point| point_json(point, criteria)),
        "target_bound": run.first_at_target(criteria).map(|point| run.bound(point)),
        "missing_epochs": run.gaps(),
        "basis": run.basis().map(|basis| &basis.statements),
        "classes": run.details.as_ref().map(Details::classes),
        "slices": run.details.as_ref().map(Details::slices),
    })
}

/// The runs keep the order in which they are given.
pub fn render(runs: &[Run], criteria: &Criteria) -> String {
    let mut ranks = vec![0; runs.len()];
    let alone = (0..runs.len()).map(|index| vec![index]).collect();
    for (rank, set) in (1..).zip(ranked(alone, runs, criteria)) {
        ranks[set[0]] = rank;
    }
    let mut summaries = vec![Value::Null; runs.len()];
    for (rank, set) in (1..).zip(ranked(seeds::sets(runs), runs, criteria)).filter(|(_, set)| set.len() > 1) {
        for &index in &set {
            summaries[index] = seeds_json(runs, &set, rank, criteria);
        }
    }
    let each = runs.iter().zip(ranks).zip(summaries);
    let list: Value = each.map(|((run, rank), seeds)| run_json(run, rank, seeds, criteria)).collect();
    format!("{list:#}\n")
}
