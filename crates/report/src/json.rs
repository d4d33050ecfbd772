//! The report for programs.

use dawnwatch_core::run::metrics_table::column_title;
use dawnwatch_core::run::tally::Slice;
use dawnwatch_metrics::{Estimates, Metric};
use serde_json::{Map, Value, json};

use super::comparison::ranked;
use super::criteria::Criteria;
use super::details::Details;
use super::point::Point;
use super::report::Report;
use super::run::Run;
use super::seeds::Summary;
use super::verdict::{Finding, Recipe, Verdict};

/// Every metric and its interval, after the `fields` of an object.
fn with_metrics(mut fields: Value, metrics: &Estimates) -> Value {
    for metric in Metric::ALL {
        fields[metric.name()] = json!(metrics.value(metric));
        fields[format!("{}_interval", metric.name())] = json!(metrics.get(metric).and_then(|it| it.interval));
    }
    fields
}

fn point_json(point: &Point, criteria: &Criteria) -> Value {
    let of_trainer = point.trainer_metrics.iter().map(|(name, &value)| (column_title(name), json!(value)));
    let fields = json!({
        "epoch": point.epoch,
        "hours": point.hours,
        "cost": criteria.cost(point),
        "trainer_top1": point.trainer_top1,
        "trainer_metrics": Map::from_iter(of_trainer),
        "step": point.step,
        "image_size": point.image_size,
        "logits": point.logits,
    });
    with_metrics(fields, &point.metrics)
}

fn slice_json(Slice { attribute, value, images, metrics, .. }: &Slice) -> Value {
    with_metrics(json!({"attribute": attribute, "name": value, "images": images}), metrics)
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
    let tally = run.details.as_ref().map(|details| &details.score.tally);
    json!({
        "format_version": 1,
        "path": run.path,
        "name": run.names.title,
        "hyperparameters": run.names.settings,
        "is_unscored": run.is_unscored(),
        "dead_because": run.death.map(|death| death.to_string()),
        "rank": rank,
        "problem": run.problem(),
        "metrics": Vec::from_iter(Metric::ALL),
        "best_metric": criteria.best_metric(run.problem()),
        "seeds": seeds,
        "state": run.state.map(|state| state.trainer),
        "checkpoints": run.state,
        "rows": run.points.len(),
        "points": Vec::from_iter(run.points.iter().map(|point| point_json(point, criteria))),
        "best": run.best(criteria).map(|point| point_json(point, criteria)),
        "last": run.points.last().map(|point| point_json(point, criteria)),
        "target": run.first_at_target(criteria).map(|point| point_json(point, criteria)),
        "target_bound": run.first_at_target(criteria).map(|point| run.bound(point, criteria)),
        "average": run.best_mean(criteria).map(|best| json!({
            "best": point_json(best, criteria),
            "is_better": run.winning_mean(criteria).is_some(),
            "target": run.first_mean_at_target(criteria).map(|point| point_json(point, criteria)),
            "points": Vec::from_iter(run.means.iter().map(|point| point_json(point, criteria))),
        })),
        "identical_images": run.overlap.map(|overlap| overlap.identical),
        "missing_epochs": run.gaps(),
        "basis": run.basis().map(|basis| &basis.statements),
        "classes": run.details.as_ref().map(Details::classes),
        "slices": run.details.as_ref().map(|details| Vec::from_iter(details.slices().iter().map(slice_json))),
        "threshold": tally.and_then(|tally| tally.threshold),
        "temperature": tally.and_then(|tally| tally.calibration.as_ref()?.temperature),
    })
}

fn verdict_json(verdict: &Verdict, runs: &[Run]) -> Value {
    let paired = verdict.pair.as_ref().and_then(|pair| pair.difference);
    let (compares, rival, difference) = match &verdict.finding {
        Finding::Recipes { rival, difference } => (Some("recipes"), Some(rival), *difference),
        Finding::Checkpoints { rival } => (Some("checkpoints"), Some(rival), paired),
        Finding::OneRecipe | Finding::Incomparable => (None, None, None),
    };
    let best_path = |recipe: &Recipe| &runs[recipe.seeds[0].run].path;
    json!({
        "text": verdict.sentences(runs).join(" "),
        "compares": compares,
        "leader": best_path(&verdict.leader),
        "rival": rival.map(best_path),
        "is_clear": verdict.is_clear,
        "difference": difference.map(|it| it.value),
        "interval": difference.map(|it| it.interval),
        "p": difference.map(|it| it.p),
    })
}

/// The runs keep the order in which they are given.
pub fn render(report: &Report) -> String {
    let Report { runs, criteria, .. } = report;
    let mut ranks = vec![0; runs.len()];
    let alone = (0..runs.len()).map(|index| vec![index]).collect();
    for (rank, set) in (1..).zip(ranked(alone, runs, criteria)) {
        ranks[set[0]] = rank;
    }
    let mut summaries = vec![Value::Null; runs.len()];
    for (rank, set) in (1..).zip(&report.ranking).filter(|(_, set)| set.len() > 1) {
        let summary = seeds_json(runs, set, rank, criteria);
        set.iter().for_each(|&index| summaries[index] = summary.clone());
    }
    let each = runs.iter().zip(ranks).zip(summaries);
    let verdict = report.verdict.as_ref().map(|verdict| verdict_json(verdict, runs));
    let optimism =
        report.optimism.map(|it| json!({"best": it.best, "expected": it.expected, "checkpoints": it.checkpoints}));
    let with_shared = |mut fields: Value| {
        (fields["verdict"], fields["optimism"]) = (json!(verdict), json!(optimism));
        fields
    };
    let list: Value = each.map(|((run, rank), seeds)| with_shared(run_json(run, rank, seeds, criteria))).collect();
    format!("{list:#}\n")
}
