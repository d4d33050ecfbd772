//! The page's section on a run's best checkpoint: its classes, its slices and its most confused pairs.

use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::score::Confusion;

use crate::chart::{Chart, DataPoint, Figure, Series, XAxis};
use crate::details::{Details, Group};
use crate::phrases::printable;
use crate::run::Run;
use crate::run_label::RunLabel;

/// Rows shown before the rest are folded away.
const OPEN_ROWS: usize = 20;
const MAX_FOLDED_ROWS: usize = 2000;

pub struct Breakdown {
    pub run: RunLabel,
    pub epoch: String,
    pub classes: Option<GroupTable>,
    pub class_chart: Option<Figure>,
    /// One for each attribute.
    pub slices: Vec<GroupTable>,
    pub confusions: Vec<ConfusedPair>,
}

impl Breakdown {
    /// `None` if the run has neither classes nor slices to show.
    pub fn new(run_index: usize, runs: &[Run]) -> Option<Self> {
        let details = runs[run_index].details.as_ref()?;
        let class_groups = details.classes();
        let classes = GroupTable::new("Classes, weakest first", "class", &class_groups);
        let slices = slice_tables(details);
        if classes.is_none() && slices.is_empty() {
            return None;
        }
        Some(Self {
            run: RunLabel::new(run_index, runs),
            epoch: format_epoch(details.score.epoch),
            classes,
            class_chart: class_chart(run_index, &class_groups),
            slices,
            confusions: details.score.tally.confusions.iter().map(|pair| ConfusedPair::new(pair, details)).collect(),
        })
    }
}

pub struct GroupTable {
    pub title: String,
    pub name_column: String,
    /// The weakest first.
    rows: Vec<GroupRow>,
}

pub struct GroupRow {
    pub name: String,
    pub top1: f64,
    pub top5: f64,
    pub images: u64,
}

impl GroupTable {
    /// `None` if no group has an image.
    fn new<'a>(title: &str, name_column: &str, groups: impl IntoIterator<Item = &'a Group<'a>>) -> Option<Self> {
        let mut rows = Vec::new();
        for group in groups.into_iter().filter(|group| group.images > 0) {
            rows.push(GroupRow {
                name: printable(&group.name),
                top1: group.top1.unwrap_or_default(),
                top5: group.top5.unwrap_or_default(),
                images: group.images,
            });
        }
        if rows.is_empty() {
            return None;
        }
        rows.sort_by(|a, b| a.top1.total_cmp(&b.top1));
        Some(Self { title: printable(title), name_column: printable(name_column), rows })
    }

    pub fn open_rows(&self) -> Vec<&GroupRow> {
        self.rows.iter().take(OPEN_ROWS).collect()
    }

    pub fn folded_rows(&self) -> Vec<&GroupRow> {
        self.rows.iter().skip(OPEN_ROWS).take(MAX_FOLDED_ROWS).collect()
    }

    /// `None` if every row is open.
    pub fn fold_label(&self) -> Option<String> {
        match self.rows.len().saturating_sub(OPEN_ROWS) {
            0 => None,
            count @ ..=MAX_FOLDED_ROWS => Some(format!("The other {count}")),
            count => Some(format!("The next {MAX_FOLDED_ROWS} of {count}; the workbook has all")),
        }
    }
}

fn slice_tables(details: &Details) -> Vec<GroupTable> {
    let slices = details.slices();
    let mut attributes = Vec::new();
    for attribute in slices.iter().filter_map(|slice| slice.attribute) {
        if !attributes.contains(&attribute) {
            attributes.push(attribute);
        }
    }
    let mut tables = Vec::new();
    for attribute in attributes {
        let groups = slices.iter().filter(|slice| slice.attribute == Some(attribute));
        tables.extend(GroupTable::new(&format!("By {attribute}"), attribute, groups));
    }
    tables
}

/// `None` if the table shows every class at a glance.
fn class_chart(run_index: usize, classes: &[Group]) -> Option<Figure> {
    let mut accuracies: Vec<f64> = classes.iter().filter_map(|class| class.top1).collect();
    if accuracies.len() <= OPEN_ROWS {
        return None;
    }
    accuracies.sort_by(f64::total_cmp);
    let points = (1u32..).zip(accuracies).map(|(rank, top1)| DataPoint { x: f64::from(rank), y: top1 }).collect();
    let chart = Chart {
        title: "Top-1 (%) of every class".to_owned(),
        x_axis: XAxis::Rank,
        series: vec![Series { run_index, points, crossing: None }],
        bands: Vec::new(),
        target: None,
        y_from_zero: true,
    };
    chart.lay_out()
}

pub struct ConfusedPair {
    pub label: String,
    pub predicted: String,
    /// `3 images`.
    pub images: String,
}

impl ConfusedPair {
    pub fn new(pair: &Confusion, details: &Details) -> Self {
        Self {
            label: printable(&details.class_name(pair.label)),
            predicted: printable(&details.class_name(pair.predicted)),
            images: counted(pair.images as usize, "image"),
        }
    }
}
