//! `--baseline`: comparing with earlier summaries.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use dawnwatch_storage::Storage;
use serde_json::Value;

use super::case::Case;
use super::summary::{self, EXP_PER_SECOND, LATENCY_MEAN, PEAK_MEMORY, Summary, TIME_TO_ACCURACY, TOP_1, TOP_5};
use super::verdict::{TrialResult, Verdict};

#[derive(Clone, Copy)]
enum Better {
    Higher,
    Lower,
}

/// The metrics that can regress. The others are too noisy to fail on.
const GATED: [(&str, Better); 6] = [
    (EXP_PER_SECOND, Better::Higher),
    (TOP_1, Better::Higher),
    (TOP_5, Better::Higher),
    (TIME_TO_ACCURACY, Better::Lower),
    (LATENCY_MEAN, Better::Lower),
    (PEAK_MEMORY, Better::Lower),
];

pub struct Baseline {
    /// The summaries of runs that passed, by benchmark.
    earlier: BTreeMap<String, Vec<Summary>>,
    /// A share of the baseline's value.
    max_regression: f64,
}

fn median<'a>(summaries: impl IntoIterator<Item = &'a Summary>, metric: &str) -> Option<f64> {
    let mut values: Vec<f64> = summaries.into_iter().filter_map(|summary| summary.metric(metric)).collect();
    if values.is_empty() {
        return None;
    }
    values.sort_by(f64::total_cmp);
    Some((values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0)
}

impl Baseline {
    /// From an earlier `--output_dir`, or one benchmark's folder in it.
    pub fn read(storage: &dyn Storage, max_regression: f64, cases: &[Case]) -> Result<Self> {
        let place = storage.locate("");
        let entries = storage.list("")?.with_context(|| format!("{place} does not exist; check --baseline"))?;
        let folders = entries.iter().filter(|entry| entry.is_folder).map(|entry| format!("{}/", entry.name));
        let mut earlier = BTreeMap::<_, Vec<_>>::new();
        for name in folders.chain([String::new()]).map(|folder| folder + summary::FILE) {
            let Some(summary) = Summary::read(storage, &name)? else { continue };
            if summary.benchmark_result.succeeded {
                earlier.entry(summary.benchmark_result.name.clone()).or_default().push(summary);
            }
        }
        ensure!(
            cases.iter().any(|case| earlier.contains_key(&case.name)),
            "{place} has no {} of a passed run of these benchmarks; give --baseline the --output_dir of one",
            summary::FILE
        );
        for case in cases {
            match earlier.get_mut(&case.name) {
                Some(summaries) => keep_comparable(case, summaries, &place)?,
                None => log::warn!("{place} has no passed run of {}, so it is not compared", case.name),
            }
        }
        Ok(Self { earlier, max_regression })
    }

    /// Compares the medians of one benchmark's trials and of its earlier runs.
    pub fn judge(&self, trials: &mut [TrialResult]) {
        let name = &trials[0].summary.benchmark_result.name;
        let Some(earlier) = self.earlier.get(name) else { return };
        let (changes, regressions) = self.compare(earlier, trials);
        let has_regressed = !regressions.is_empty();
        if has_regressed {
            log::warn!("{name} has regressed: {regressions}");
        } else if !changes.is_empty() {
            log::info!("{name} is within the baseline's limit: {changes}");
        }
        for trial in trials {
            trial.summary.add_extra("baseline", &changes);
            let miss = match &trial.verdict {
                Verdict::Passed if has_regressed => format!("regressed: {regressions}"),
                // As when a driver update loses the GPU.
                Verdict::Skipped(reason) => format!("it ran in the baseline, and now cannot: {reason}"),
                _ => continue,
            };
            trial.summary.add_extra("missed", &miss);
            trial.summary.benchmark_result.succeeded = false;
            trial.verdict = Verdict::Missed(miss);
        }
    }

    /// How the gated metrics have moved, in words: all the changes, and those that are past the limit.
    fn compare(&self, earlier: &[Summary], trials: &[TrialResult]) -> (String, String) {
        let mut changes = Vec::new();
        let mut regressions = Vec::new();
        for (metric, better) in GATED {
            let Some(old) = median(earlier, metric).filter(|&old| old > 0.0) else { continue };
            let Some(new) = median(trials.iter().map(|trial| &trial.summary), metric) else { continue };
            let change = format!("{metric} {:+.1}% from {old:.4}", 100.0 * (new / old - 1.0));
            let worsening = match better {
                Better::Higher => old - new,
                Better::Lower => new - old,
            };
            if worsening > self.max_regression * old {
                regressions.push(change.clone());
            }
            changes.push(change);
        }
        (changes.join("; "), regressions.join("; "))
    }
}

/// The flags whose values differ between a case and an earlier run.
fn differing_flags(case: &Case, summary: &Summary) -> BTreeSet<String> {
    let old_flags = &summary.benchmark_info.flags;
    let differs =
        |flag: &&String| old_flags.get(*flag).and_then(Value::as_str) != case.flags.get(*flag).map(String::as_str);
    old_flags.keys().chain(case.flags.keys()).filter(differs).map(|flag| format!("--{flag}")).collect()
}

/// Keeps the runs with the case's flags, if there are any. A median over unlike runs would hide a regression.
fn keep_comparable(case: &Case, earlier: &mut Vec<Summary>, place: &str) -> Result<()> {
    let has_same_flags = |summary: &Summary| differing_flags(case, summary).is_empty();
    if earlier.iter().any(has_same_flags) {
        earlier.retain(has_same_flags);
        return Ok(());
    }
    ensure!(
        earlier.iter().all(|summary| summary.benchmark_info.flags == earlier[0].benchmark_info.flags),
        "{place} has runs of {} with several sets of flags, and none with these; give --baseline one trial's folder",
        case.name
    );
    let flags = Vec::from_iter(differing_flags(case, &earlier[0])).join(", ");
    log::warn!("the baseline of {} differs in {flags}", case.name);
    Ok(())
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    fn text(speed: f64, memory: f64) -> String {
        format!(
            r#"{{"benchmark_result": {{"name": "b", "wall_time": 1, "succeeded": true, "metrics": [
            {{"name": "exp_per_second", "value": {speed}}}, {{"name": "peak_memory_mb", "value": {memory}}}]}}}}"#
        )
    }

    fn regresses(trials: &[(f64, f64)]) -> bool {
        let summary = |&(speed, memory): &(f64, f64)| Summary::parse(text(speed, memory).as_bytes()).unwrap();
        let earlier = [("b".to_owned(), [(10.0, 50.0), (100.0, 50.0), (101.0, 50.0)].iter().map(summary).collect())];
        let mut trials: Vec<_> =
            trials.iter().map(|trial| TrialResult { summary: summary(trial), verdict: Verdict::Passed }).collect();
        Baseline { earlier: earlier.into(), max_regression: 0.05 }.judge(&mut trials);
        trials[0].verdict != Verdict::Passed
    }

    #[test]
    fn medians_may_worsen_by_the_limit_and_no_more() {
        assert!(!regresses(&[(95.0, 52.5)]) && !regresses(&[(500.0, 1.0)]));
        assert!(regresses(&[(94.9, 50.0)]) && regresses(&[(100.0, 52.6)]));
        assert!(!regresses(&[(1.0, 50.0), (96.0, 50.0), (97.0, 50.0)]) && regresses(&[(100.0, 50.0), (89.0, 50.0)]));
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_damaged_summary_is_refused_or_has_finite_metrics(bytes in damaged(text(9.5, 3.0).into())) {
            prop_assert!(Summary::parse(&bytes).unwrap_or_default().benchmark_result.metrics.iter().all(|metric| metric.value.is_finite()));
        }
    }
}
