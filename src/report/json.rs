//! The report for programs.

use serde_json::{Value, json};

use super::{Details, Point, Question, Run, ranking};
use crate::config::Metric;

fn point(point: &Point, question: &Question) -> Value {
    json!({
        "epoch": point.epoch,
        "hours": point.hours,
        "cost": question.cost(point),
        "top1": point.top1,
        "top1_interval": point.interval(Metric::Top1),
        "top5": point.top5,
        "top5_interval": point.interval(Metric::Top5),
        "loss": point.loss,
        "step": point.step,
        "image_size": point.image_size,
    })
}

/// In the order given.
pub fn render(runs: &[Run], question: &Question) -> String {
    let mut ranks = vec![0; runs.len()];
    (1..).zip(ranking(runs, question)).for_each(|(rank, index)| ranks[index] = rank);
    let shown = |found: Option<&Point>| found.map(|found| point(found, question));
    let describe = |(run, rank): (&Run, usize)| {
        json!({
            "format_version": 1,
            "path": run.path,
            "rank": rank,
            "state": run.state.map(|state| state.trainer),
            "checkpoints": run.state,
            "rows": run.points.len(),
            "best": shown(run.best(question)),
            "last": shown(run.points.last()),
            "target": shown(run.crossing(question)),
            "classes": run.details.as_ref().map(Details::classes),
            "slices": run.details.as_ref().map(Details::slices),
        })
    };
    format!("{:#}\n", Value::from_iter(runs.iter().zip(ranks).map(describe)))
}
