//! The page's tables of classes and of slices.

use dawnwatch_core::run::tally::Slice;
use dawnwatch_metrics::{Metric, Unit};

use crate::chart::{Chart, DataPoint, Figure, Series, XAxis};
use crate::details::Class;
use crate::phrases::{self, printable};

/// Rows shown before the rest are folded away.
const OPEN_ROWS: usize = 20;
const MAX_FOLDED_ROWS: usize = 2000;

pub struct GroupTable {
    pub title: String,
    pub name_column: String,
    /// The rows are in the order of the first, the weakest first.
    pub columns: Vec<String>,
    rows: Vec<GroupRow>,
}

pub struct GroupRow {
    pub name: String,
    pub cells: Vec<String>,
    /// The first cell's bar, in percent.
    pub bar: f64,
    pub images: u64,
    badness: f64,
}

/// What the classes are ranked by. A score without logits has no F1.
fn leading_rate(class: &Class) -> Option<f64> {
    class.f1.or(class.recall)
}

impl GroupTable {
    /// `None` if no group has an image.
    fn new(title: &str, name_column: &str, columns: Vec<String>, rows: impl Iterator<Item = GroupRow>) -> Option<Self> {
        let mut rows = Vec::from_iter(rows.filter(|row| row.images > 0));
        rows.sort_by(|a, b| b.badness.total_cmp(&a.badness));
        (!rows.is_empty()).then(|| Self { title: printable(title), name_column: printable(name_column), columns, rows })
    }

    pub fn of_classes(classes: &[Class], shows_top5: bool) -> Option<Self> {
        type Column = (&'static str, fn(&Class) -> Option<f64>);
        let all: [Column; 4] =
            [("F1", |it| it.f1), ("precision", |it| it.precision), ("recall", |it| it.recall), ("top-5", |it| it.top5)];
        let has_values =
            |(title, rate): &Column| (shows_top5 || *title != "top-5") && classes.iter().any(|it| rate(it).is_some());
        let columns = Vec::from_iter(all.into_iter().filter(has_values));
        let rows = classes.iter().map(|class| GroupRow {
            name: printable(&class.name),
            cells: columns
                .iter()
                .map(|(_, rate)| rate(class).map(|it| format!("{it:.1}")).unwrap_or_default())
                .collect(),
            bar: leading_rate(class).unwrap_or_default(),
            images: class.images,
            badness: -leading_rate(class).unwrap_or_default(),
        });
        Self::new("Classes, weakest first", "class", columns.iter().map(|(title, _)| title.to_string()).collect(), rows)
    }

    /// One for each attribute. The first of the `metrics` has its interval.
    pub fn of_slices(slices: &[Slice], metrics: &[Metric]) -> Vec<Self> {
        let first = metrics[0];
        let row = |slice: &Slice| {
            let value = |metric: Metric| slice.metrics.value(metric);
            let shown = |&metric: &Metric| value(metric).map(|it| metric.show(it)).unwrap_or_default();
            let with_interval = phrases::estimate(&slice.metrics, first).unwrap_or_default();
            GroupRow {
                name: printable(&slice.value),
                cells: [with_interval].into_iter().chain(metrics[1..].iter().map(shown)).collect(),
                bar: value(first).filter(|_| first.unit() == Unit::Percent).unwrap_or_default(),
                images: slice.images,
                badness: value(first).map_or(f64::MIN, |it| first.badness(it)),
            }
        };
        let table = |slices: &[Slice]| {
            let (attribute, columns) = (&slices[0].attribute, metrics.iter().map(Metric::to_string).collect());
            Self::new(&format!("By {attribute}"), attribute, columns, slices.iter().map(row))
        };
        slices.chunk_by(|a, b| a.attribute == b.attribute).filter_map(table).collect()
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

    /// The first column of the classes' table. `None` if that shows every class at a glance.
    pub fn chart(&self, run_index: usize) -> Option<Figure> {
        let points = (1u32..).zip(&self.rows).map(|(rank, row)| DataPoint { x: f64::from(rank), y: row.bar }).collect();
        let chart = Chart {
            title: format!("Every class's {} (%)", self.columns.first()?),
            x_axis: XAxis::Rank,
            series: vec![Series { run_index, points, crossing: None }],
            bands: Vec::new(),
            target: None,
            y_from_zero: true,
            decimals: 1,
        };
        chart.lay_out().filter(|_| self.rows.len() > OPEN_ROWS)
    }
}
