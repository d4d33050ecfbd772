//! A DAWNBench-style results file, however it was saved.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::Point;
use crate::config::text;
use crate::table::{Row, Table, key};

const COLUMNS: [(&str, &[&str]); 4] = [
    ("epoch", &["epoch", "epochs"]),
    ("hours", &["hours", "hour", "hoursh", "timehours", "timeh"]),
    ("top1Accuracy", &["top1accuracy", "top1", "top1acc"]),
    ("top5Accuracy", &["top5accuracy", "top5", "top5acc"]),
];
const EMPTY: [&str; 7] = ["", "-", "na", "n/a", "nan", "null", "none"];

pub fn read(path: &Path) -> Result<Vec<Point>> {
    let points =
        parse(&text::read_from_disk_or_bucket(path)?).with_context(|| format!("cannot use {}", path.display()))?;
    if points.len() > 1 && points.iter().all(|point| point.top1.max(point.top5.unwrap_or(0.0)) <= 1.0) {
        log::warn!(
            "{} is read as percentages, and none is above 1; if they are fractions, multiply them by 100",
            path.display()
        );
    }
    Ok(points)
}

/// Which decimal mark a file has shown, and where.
#[derive(Default)]
struct Numbers(Option<(char, usize)>);

impl Numbers {
    fn read(&mut self, row: &Row, (name, column): (&str, Option<usize>), most: f64) -> Result<Option<f64>> {
        let (cell, line) = (column.map_or("", |column| row.cell(column)), row.line);
        if EMPTY.contains(&&*cell.to_lowercase()) {
            return Ok(None);
        }
        let digits = cell.trim_start_matches('\'').trim_end_matches('%').trim();
        let number = digits.replace(',', ".").parse().ok().filter(|number| (0.0..=most).contains(number));
        let number = number.with_context(|| {
            format!(
                "line {line}: `{cell}` under {name} is not a number from 0 to {most}. Correct it, or begin the line with `# `; a \
                 spreadsheet may have taken a decimal mark for a date or for thousands"
            )
        })?;
        if let Some(mark) = digits.chars().find(|c| ['.', ','].contains(c)) {
            let (earlier, earlier_line) = *self.0.get_or_insert((mark, line));
            ensure!(
                mark == earlier,
                "line {line}: `{cell}` has `{mark}` where line {earlier_line} has `{earlier}`, so one of them may mark \
                 thousands; use one decimal mark, and no other"
            );
        }
        Ok(Some(number))
    }
}

fn parse(text: &str) -> Result<Vec<Point>> {
    let names = |keys: &[String], index: usize| keys.iter().any(|key| COLUMNS[index].1.contains(&&**key));
    let Some(table) = Table::find(text, |keys| (0..3).all(|index| names(keys, index)))? else {
        bail!(
            "no line near its top is a header with the columns epoch, hours and top1Accuracy; add one, or check the path"
        );
    };
    let mut columns = COLUMNS.map(|(name, _)| (name, None));
    for (at, title) in table.header.iter().enumerate() {
        if let Some(index) = COLUMNS.iter().position(|(_, keys)| keys.contains(&&*key(title))) {
            ensure!(columns[index].1.replace(at).is_none(), "it has two {} columns; remove one", COLUMNS[index].0);
        }
    }
    let (mut numbers, mut points) = (Numbers::default(), Vec::new());
    for row in &table.rows {
        let mut read = |index: usize| numbers.read(row, columns[index], if index < 2 { 1e9 } else { 100.0 });
        let (epoch, hours, top1, top5) = (read(0)?, read(1)?, read(2)?, read(3)?);
        let lacks = |name| format!("line {} has no {name}; complete it, or begin it with `# `", row.line);
        let (epoch, top1) = (epoch.with_context(|| lacks("epoch"))?, top1.with_context(|| lacks("top1Accuracy"))?);
        points.push(Point { epoch, hours, top1, top5, ..Point::default() });
    }
    // A spreadsheet may have sorted them by accuracy.
    let is_timed = points.iter().all(|point| point.hours.is_some());
    let time = |point: &Point| point.hours.filter(|_| is_timed).unwrap_or(0.0);
    points.sort_by(|a, b| a.epoch.total_cmp(&b.epoch).then(time(a).total_cmp(&time(b))));
    Ok(points)
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const PLAIN: &str = "epoch\thours\ttop1Accuracy\ttop5Accuracy\n1\t0.081944\t12.40\t29.85\n2.5\t1.234\t94\t100\n";

    #[test]
    fn every_spelling_gives_the_same_rows() {
        let point =
            |epoch, hours, top1, top5| Point { epoch, hours: Some(hours), top1, top5: Some(top5), ..Point::default() };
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
                parse(&text).unwrap(),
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
            (PLAIN.replace("top5Accuracy", "top1"), "two top1Accuracy columns"),
            (PLAIN.replace("hours", "minutes"), "header"),
            (PLAIN.replace("\t1.234", "").replace('\t', " "), "line 3 has 3 words"),
            (PLAIN.replace("29.85", "\"29.85"), "line 2 opens a quotation"),
            (PLAIN.replace("\n2.5", "\n#REF!"), "line 3: `#REF!`"),
            ("PK\u{3}\u{4}".into(), "workbook"),
        ] {
            let message = parse(&text).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_file_is_refused_or_in_range(bytes in damaged(PLAIN.into())) {
            for point in parse(&text::decode(&bytes)).unwrap_or_default() {
                prop_assert!((0.0..=100.0).contains(&point.top1) && point.epoch.is_finite());
            }
        }
    }
}
