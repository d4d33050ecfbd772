//! Tables as people and spreadsheets save them: any common separator, with titles and blank rows.

use anyhow::{Result, bail, ensure};

/// A space stands for any run of blanks.
const SEPARATORS: [u8; 5] = *b"\t;,| ";
const MAX_TITLE_LINES: usize = 50;
const MAX_COLUMNS: usize = 1000;

pub struct Row {
    /// Counted from one.
    pub line: usize,
    cells: Vec<String>,
}

pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Row>,
}

/// A column's title without its case, spaces and punctuation.
pub fn key(title: &str) -> String {
    title.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn records(text: &str, separator: u8) -> Box<dyn Iterator<Item = (usize, Vec<String>)> + '_> {
    if separator == b' ' {
        return Box::new(text.lines().map(|line| line.split_whitespace().map(String::from).collect()).enumerate());
    }
    let reader =
        csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    Box::new(reader.into_records().map_while(Result::ok).map(move |record| {
        let (line, byte) = record.position().map_or((1, 0), |at| (at.line() as usize, at.byte() as usize));
        // The position is that of any empty lines before the record.
        let empty = text.as_bytes()[byte..].iter().take_while(|&&byte| byte == b'\n').count();
        (line - 1 + empty, record.iter().map(|cell| cell.trim().trim_matches('"').to_owned()).collect())
    }))
}

impl Table {
    /// `None` if no line near the top is a header by `is_header`, which is given the titles' keys.
    pub fn find(text: &str, is_header: impl Fn(&[String]) -> bool) -> Result<Option<Self>> {
        if text.starts_with("PK\u{3}\u{4}") || text.starts_with("ÐÏ\u{11}à") {
            bail!("it is a workbook or an archive; save the table as CSV or tab-separated text");
        }
        let starts = || std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1)).take(MAX_TITLE_LINES);
        // Blanks only as a last resort: they would make a header of a title that names a column.
        let candidates = [&SEPARATORS[..4], &SEPARATORS[4..]].into_iter().flat_map(|separators| {
            starts()
                .enumerate()
                .flat_map(move |(index, start)| separators.iter().map(move |&separator| (index, start, separator)))
        });
        for (index, start, separator) in candidates {
            let line = text[start..].lines().next().unwrap_or_default();
            let Some((_, header)) = records(line, separator).next() else { continue };
            if is_header(&Vec::from_iter(header.iter().map(|title| key(title)))) {
                let body = text.get(start + line.len() + 1..).unwrap_or_default();
                return Self::read(
                    header,
                    separator,
                    records(body, separator).map(|(line, cells)| (index + 2 + line, cells)),
                )
                .map(Some);
            }
        }
        Ok(None)
    }

    fn read(
        mut header: Vec<String>,
        separator: u8,
        records: impl Iterator<Item = (usize, Vec<String>)>,
    ) -> Result<Self> {
        let used = |cells: &[String]| cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        header.truncate(used(&header));
        ensure!(header.len() <= MAX_COLUMNS, "it has more than the limit of {MAX_COLUMNS} columns");
        let mut rows = Vec::new();
        for (line, mut cells) in records {
            ensure!(
                !cells.iter().any(|cell| cell.contains('\n')),
                "line {line} opens a quotation that runs on into the next; remove the \" or the line break"
            );
            let is_rule = cells.iter().all(|cell| cell.chars().all(|c| "-=:".contains(c)));
            // A spreadsheet's #N/A, or a colour, is a cell.
            let is_comment =
                |first: &str| first == "#" || first.starts_with("# ") || (first.starts_with('#') && used(&cells) == 1);
            if is_rule || is_comment(&cells[0]) || cells.starts_with(&header) {
                continue;
            }
            ensure!(
                separator != b' ' || cells.len() == header.len(),
                "line {line} has {} words under a header of {}, and spaces do not show which is missing; separate its cells with tabs",
                cells.len(),
                header.len()
            );
            ensure!(
                used(&cells) <= header.len(),
                "line {line} has {} cells under a header of {}. If it has decimal commas, separate its cells with tabs or semicolons",
                used(&cells),
                header.len()
            );
            cells.truncate(header.len());
            rows.push(Row { line, cells });
        }
        Ok(Self { header, rows })
    }
}

impl Row {
    /// Empty where the line stops short.
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }
}
