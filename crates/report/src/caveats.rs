//! What a run's rows leave open: epochs without a row, an unknown start, and disagreement with the trainer.

use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::basis::Basis;
use dawnwatch_core::run::conditions::{HoursFrom, ScoredBy};
use dawnwatch_core::run::gaps::Gap;
use dawnwatch_core::run::overlap::Overlap;
use dawnwatch_core::run::tally::agrees_within_rounding;
use dawnwatch_metrics::Metric;
use serde::Serialize;

use super::criteria::Criteria;
use super::point::Point;
use super::run::Run;

const GAPS_SHOWN: usize = 8;

/// What a row's hours say of the time that the run took to reach its accuracy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    Exact,
    /// An earlier epoch has no row, and may have reached it.
    AtMost,
    /// The hours leave out some of the run's beginning.
    AtLeast,
    /// Both of those.
    Unknown,
}

impl Run {
    pub(super) fn basis(&self) -> Option<&Basis> {
        self.details.as_ref()?.score.basis.as_ref()
    }

    /// `None` unless the run is another trainer's.
    fn hours_from(&self) -> Option<HoursFrom> {
        self.details.as_ref()?.score.conditions.method.as_ref()?.hours_from
    }

    pub(super) fn is_start_known(&self) -> bool {
        let starts_at_first_row = self.points.first().is_some_and(|point| point.hours == Some(0.0));
        let by_rows = !(self.hours_from() == Some(HoursFrom::FirstTrace) && starts_at_first_row);
        self.basis().map_or(by_rows, |basis| basis.is_start_known)
    }

    /// Where it is not recorded, rows of whole and consecutive epochs show it.
    fn save_interval(&self) -> Option<f64> {
        let are_whole = self.points.iter().all(|point| point.epoch.fract() == 0.0);
        let has_consecutive = self.points.windows(2).any(|pair| pair[1].epoch - pair[0].epoch == 1.0);
        let by_rows = (self.hours_from().is_some() && are_whole && has_consecutive).then_some(1.0);
        self.basis().and_then(|basis| basis.save_interval).or(by_rows)
    }

    /// In order.
    pub(super) fn gaps(&self) -> Vec<Gap> {
        let mut gaps = Vec::new();
        if let Some(interval) = self.save_interval() {
            let epochs: Vec<f64> = [0.0].into_iter().chain(self.points.iter().map(|point| point.epoch)).collect();
            gaps.extend(epochs.windows(2).filter_map(|pair| Gap::between(pair[0], pair[1], interval)));
        }
        gaps.extend(self.unscored_epochs.iter().map(|&epoch| Gap { first: epoch, last: epoch }));
        gaps.retain(|gap| !gap.first.is_nan());
        gaps.sort_by(|a, b| a.first.total_cmp(&b.first).then(b.last.total_cmp(&a.last)));
        gaps.dedup_by(|later, earlier| later.last <= earlier.last);
        gaps
    }

    pub(super) fn bound(&self, point: &Point, criteria: &Criteria) -> Bound {
        let mut earlier = self.points.iter().take_while(|other| other.step != point.step);
        let follows_an_old_row =
            criteria.target.is_some_and(|target| earlier.any(|it| it.is_unmeasured(target.metric)));
        let follows_a_gap = self.gaps().first().is_some_and(|gap| gap.first < point.epoch)
            || self.unscored_epochs.iter().any(|epoch| epoch.is_nan());
        match (follows_a_gap || follows_an_old_row, self.is_start_known()) {
            (false, true) => Bound::Exact,
            (true, true) => Bound::AtMost,
            (false, false) => Bound::AtLeast,
            (true, false) => Bound::Unknown,
        }
    }

    /// A title and a sentence for each thing that a reader should know before trusting the rows.
    pub(super) fn notes(&self) -> Vec<(&'static str, String)> {
        let mut notes = Vec::from_iter(self.death.map(|death| ("dead", death.to_string())));
        notes.extend(self.overlap.and_then(Overlap::warning).map(|note| ("overlap", note)));
        notes.extend(self.missing_note().map(|note| ("missing", note)));
        notes.extend(self.labels_note().map(|note| ("labels", note)));
        notes.extend(self.trainer_note().map(|note| ("trainer", note)));
        match (self.basis(), &self.details) {
            (Some(basis), _) => {
                notes.extend(basis.statements.iter().map(|statement| (statement.topic.name(), statement.explained())));
            }
            (None, Some(details)) if self.hours_from().is_some() => {
                notes.push(("method", details.score.conditions.describe_method()));
            }
            _ => {}
        }
        notes
    }

    fn missing_note(&self) -> Option<String> {
        let gaps = self.gaps();
        let shown: Vec<_> = gaps.iter().take(GAPS_SHOWN).map(Gap::to_string).collect();
        let more = if gaps.len() > GAPS_SHOWN { ", and more" } else { "" };
        (!gaps.is_empty()).then(|| format!("no row for {}{more}", shown.join(", ")))
    }

    fn labels_note(&self) -> Option<String> {
        let threshold = self.details.as_ref()?.score.tally.threshold?;
        let threshold = (threshold * 1e6).round() / 1e6;
        Some(format!(
            "an image may have several. For F1 and precision, it is given each class of probability {threshold} or more"
        ))
    }

    fn trainer_note(&self) -> Option<String> {
        let name = &self.basis()?.trainer;
        let compared =
            Vec::from_iter(self.points.iter().filter_map(|it| Some((it, it.value(Metric::TOP1)?, it.trainer_top1?))));
        let agrees = |point: &Point, ours, theirs| {
            point.is_checked || agrees_within_rounding(ours, theirs, point.images.unwrap_or(1))
        };
        let differing: Vec<_> =
            compared.iter().filter(|&&(point, ours, theirs)| !agrees(point, ours, theirs)).collect();
        let checked = self.points.iter().filter(|point| point.is_checked && !point.problem.is_single_label()).count();
        let rows = counted(compared.len(), "row");
        let method = self.details.as_ref()?.score.conditions.method.as_ref();
        Some(match differing.first() {
            _ if method.is_some_and(|it| it.scored_by == ScoredBy::Trainer) => {
                format!("{name}; the rows are from the script's own validation")
            }
            _ if checked > 0 => format!("{name}; its own numbers agree with ours in {}", counted(checked, "row")),
            _ if compared.is_empty() => format!("{name}; there is no accuracy of its own to compare with"),
            None => format!("{name}; its own top-1 agrees with ours in {rows}"),
            Some((point, ours, theirs)) => format!(
                "{name}; its own top-1 DIFFERS from ours in {} of {rows}, first at epoch {} ({theirs:.2}% against our {ours:.2}%)",
                differing.len(),
                format_epoch(point.epoch)
            ),
        })
    }
}
