//! The report for programs.

use serde_json::{Value, json};

use super::comparison::ranking;
use super::{Criteria, Details, Point, Run};
use crate::config::Metric;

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

fn run_json(run: &Run, rank: usize, criteria: &Criteria) -> Value {
    json!({
        "format_version": 1,
        "path": run.path,
        "rank": rank,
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
    for (rank, index) in (1..).zip(ranking(runs, criteria)) {
        ranks[index] = rank;
    }
    let list: Value = runs.iter().zip(ranks).map(|(run, rank)| run_json(run, rank, criteria)).collect();
    format!("{list:#}\n")
}
