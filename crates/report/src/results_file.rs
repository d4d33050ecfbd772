//! A DAWNBench-style results file, however it was saved.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::{UNKNOWN_EPOCH, text};
use dawnwatch_core::table::{Row, Table, key};
use dawnwatch_metrics::{Metric, Problem};

use super::point::Point;

struct Column {
    name: &'static str,
    /// The titles that mean this column, besides its name, as [`key`] spells them.
    keys: &'static [&'static str],
    range: [f64; 2],
}

const EPOCH: Column = Column { name: "epoch", keys: &["epochs"], range: [0.0, 1e9] };
const HOURS: Column = Column { name: "hours", keys: &["hour", "hoursh", "timehours", "timeh"], range: [0.0, 1e9] };

impl Column {
    fn of(metric: Metric) -> Self {
        let (name, keys): (_, &[_]) = match metric {
            Metric::TOP1 => ("top1Accuracy", &["top1", "top1acc"]),
            Metric::TOP5 => ("top5Accuracy", &["top5", "top5acc"]),
            other => (other.name(), &[]),
        };
        Self { name, keys, range: metric.unit().range() }
    }

    fn is_among(&self, keys: &[String]) -> bool {
        keys.iter().any(|found| *found == key(self.name) || self.keys.contains(&found.as_str()))
    }
}

const EMPTY_CELLS: [&str; 7] = ["", "-", "na", "n/a", "nan", "null", "none"];

pub fn read(path: &Path, images: Option<u64>) -> Result<Vec<Point>> {
    let text = text::read_from_disk_or_bucket(path)?;
    let points = parse(&text, images).with_context(|| format!("cannot use {}", path.display()))?;
    let looks_like_fractions =
        points.iter().all(|point| Metric::headline(point.problem).iter().all(|&it| point.value(it) <= Some(1.0)));
    if points.len() > 1 && looks_like_fractions {
        log::warn!(
            "{} is read as percentages, and none is above 1; if they are fractions, multiply them by 100",
            path.display()
        );
    }
    Ok(points)
}

fn parse(text: &str, images: Option<u64>) -> Result<Vec<Point>> {
    let Some(table) = Table::find(text, is_header)? else {
        bail!(
            "no line near its top is a header with the columns epoch, hours and top1Accuracy; add one, or check the path"
        );
    };
    let mut parser = RowParser::new(&table)?;
    let mut points = table.rows.iter().map(|row| parser.point(row, images)).collect::<Result<Vec<_>>>()?;
    // A spreadsheet may have sorted them by accuracy.
    let all_have_hours = points.iter().all(|point| point.hours.is_some());
    let time = |point: &Point| if all_have_hours { point.hours.unwrap_or(0.0) } else { 0.0 };
    let all_have_epochs = points.iter().all(|point| !point.epoch.is_nan());
    let epoch = |point: &Point| if all_have_epochs { point.epoch } else { 0.0 };
    points.sort_by(|a, b| epoch(a).total_cmp(&epoch(b)).then(time(a).total_cmp(&time(b))));
    Ok(points)
}

fn is_header(keys: &[String]) -> bool {
    EPOCH.is_among(keys)
        && HOURS.is_among(keys)
        && [Metric::TOP1, Metric::MAP].iter().any(|&it| Column::of(it).is_among(keys))
}

struct RowParser {
    /// Where each column is, by its name.
    positions: BTreeMap<&'static str, usize>,
    /// The first decimal mark, and its line.
    first_mark: Option<(char, usize)>,
    /// Whether the first row has an epoch. A later one without it is then something else, such as a total.
    needs_epochs: Option<bool>,
}

impl RowParser {
    fn new(table: &Table) -> Result<Self> {
        let keys = Vec::from_iter(table.header.iter().map(|title| key(title)));
        // In a table that is not like one of ours, `loss` may be the training's.
        let metrics =
            if Column::of(Metric::MAP).is_among(&keys) { &Metric::ALL[..] } else { &[Metric::TOP1, Metric::TOP5] };
        let mut positions = BTreeMap::new();
        for (position, key) in keys.chunks(1).enumerate() {
            for column in [EPOCH, HOURS].into_iter().chain(metrics.iter().copied().map(Column::of)) {
                if column.is_among(key) {
                    ensure!(!positions.contains_key(column.name), "it has two {} columns; remove one", column.name);
                    positions.insert(column.name, position);
                }
            }
        }
        Ok(Self { positions, first_mark: None, needs_epochs: None })
    }

    fn point(&mut self, row: &Row, images: Option<u64>) -> Result<Point> {
        let epoch = self.number(row, &EPOCH)?;
        let hours = self.number(row, &HOURS)?;
        let mut values = BTreeMap::new();
        for metric in Metric::ALL {
            values.extend(self.number(row, &Column::of(metric))?.map(|value| (metric, value)));
        }
        let missing = |name| format!("line {} has no {name}; complete it, or begin it with `# `", row.line);
        let needs_epoch = *self.needs_epochs.get_or_insert(epoch.is_some());
        let epoch = epoch.or((!needs_epoch).then_some(UNKNOWN_EPOCH)).with_context(|| missing(EPOCH.name))?;
        let (top1, has_top1) = (Column::of(Metric::TOP1).name, values.contains_key(&Metric::TOP1));
        let is_multi_label =
            !self.positions.contains_key(top1) || (!has_top1 && values.contains_key(&Metric::F1_MICRO));
        ensure!(has_top1 || is_multi_label, missing(top1));
        let problem = if is_multi_label { Problem::MultiLabel } else { Problem::SingleLabel };
        Ok(Point { epoch, hours, problem, ..Point::with_values(values, images) })
    }

    /// `None` if the cell is empty, or the file has no such column.
    fn number(&mut self, row: &Row, column: &Column) -> Result<Option<f64>> {
        let Column { name, range: [min, max], .. } = *column;
        let Some(&position) = self.positions.get(name) else { return Ok(None) };
        let cell = row.cell(position);
        let line = row.line;
        if EMPTY_CELLS.contains(&cell.to_lowercase().as_str()) {
            return Ok(None);
        }
        let digits = cell.trim_start_matches('\'').trim_end_matches('%').trim();
        let parsed = digits.replace(',', ".").parse().ok();
        let Some(number) = parsed.filter(|number| (min..=max).contains(number)) else {
            let range = if max == f64::MAX { format!("from {min} up") } else { format!("from {min} to {max}") };
            bail!(
                "line {line}: `{cell}` under {name} is not a number {range}. Correct it, or begin the line \
                 with `# `; a spreadsheet may have taken a decimal mark for a date or for thousands"
            );
        };
        if let Some(mark) = digits.chars().find(|c| ['.', ','].contains(c)) {
            let (first_mark, first_line) = *self.first_mark.get_or_insert((mark, line));
            ensure!(
                mark == first_mark,
                "line {line}: `{cell}` has `{mark}` where line {first_line} has `{first_mark}`, so one of them may mark \
                 thousands; use one decimal mark, and no other"
            );
        }
        Ok(Some(number))
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const PLAIN: &str = "epoch\thours\ttop1Accuracy\ttop5Accuracy\n1\t0.081944\t12.40\t29.85\n2.5\t1.234\t94\t100\n";

    #[test]
    fn every_spelling_gives_the_same_rows() {
        let point = |epoch, hours, top1, top5| Point {
            epoch,
            hours: Some(hours),
            ..Point::with_values([(Metric::TOP1, top1), (Metric::TOP5, top5)], None)
        };
        for text in [
            PLAIN.to_owned(),
            PLAIN.replace('\t', ","),
            PLAIN.replace('\t', "   "),
            PLAIN.replace('\t', " | ").to_uppercase(),
            PLAIN.replace('.', ",").replace('\t', ";"),
            format!("\"{}\"", PLAIN.trim().replace('.', ",").replace('\t', "\",\"").replace('\n', "\"\n\"")),
            format!("sep=;\nMy run, epoch by epoch;;;\n\n{};;;\n# the end\n", PLAIN.replace('\t', ";")),
            "Top-5 (%),,Top-1 Accuracy,Hours,Epoch,note\n100%,,94%,1.234,2.5,good\n\n29.85 %,,12.4%,8.1944E-02,1"
                .into(),
        ] {
            assert_eq!(
                parse(&text, None).unwrap(),
                [point(1.0, 0.081944, 12.4, 29.85), point(2.5, 1.234, 94.0, 100.0)],
                "{text}"
            );
        }
    }

    #[test]
    fn what_is_doubtful_is_refused_by_line() {
        for (text, cause) in [
            (PLAIN.replace(['.', '\t'], ","), "line 2 has 7 cells"),
            (PLAIN.replace("1.234", "1,234"), "line 3: `1,234` has `,` where line 2 has `.`"),
            (PLAIN.replace("12.40", "1240"), "line 2: `1240` under top1Accuracy"),
            (PLAIN.replace("\n2.5", "\n\n\n02. Mai"), "line 5: `02. Mai` under epoch"),
            (PLAIN.replace("\t94\t100", ""), "line 3 has no top1Accuracy"),
            (PLAIN.replace("\n2.5", "\n"), "line 3 has no epoch"),
            (PLAIN.replace("top5Accuracy", "top1"), "two top1Accuracy columns"),
            (PLAIN.replace("hours", "minutes"), "header"),
            (PLAIN.replace("\t1.234", "").replace('\t', " "), "line 3 has 3 words"),
            (PLAIN.replace("29.85", "\"29.85"), "line 2 opens a quotation"),
            (PLAIN.replace("\n2.5", "\n#REF!"), "line 3: `#REF!`"),
            ("PK\u{3}\u{4}".into(), "workbook"),
        ] {
            let message = parse(&text, None).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_file_is_refused_or_in_range(bytes in damaged(PLAIN.into())) {
            for point in parse(&text::decode(&bytes), None).unwrap_or_default() {
                prop_assert!((0.0..=100.0).contains(&point.value(Metric::TOP1).unwrap()) && !point.epoch.is_infinite());
            }
        }
    }
}
