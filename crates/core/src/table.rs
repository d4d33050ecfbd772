//! Tables as people and spreadsheets save them: any common separator, with titles and blank rows.

use anyhow::{Result, bail, ensure};

pub const MAX_TITLE_LINES: usize = 50;
pub const MAX_COLUMNS: usize = 1000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Separator {
    Character(u8),
    /// Any run of spaces and tabs.
    Blanks,
}

impl Separator {
    /// In the order in which they are tried.
    pub const CHARACTERS: [Self; 4] =
        [Self::Character(b'\t'), Self::Character(b';'), Self::Character(b','), Self::Character(b'|')];
}

pub struct Row {
    /// Counted from one.
    pub line: usize,
    pub cells: Vec<String>,
}

pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Row>,
}

/// A column's title without its case, spaces and punctuation.
pub fn key(title: &str) -> String {
    title.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

impl Table {
    /// `None` if no line near the top is a header. `is_header` is given the [`key`] of each cell of a line.
    pub fn find(text: &str, is_header: impl Fn(&[String]) -> bool) -> Result<Option<Self>> {
        // An `.xls` file begins with two bytes that are not ASCII, and this one.
        if text.starts_with("PK\u{3}\u{4}") || text.chars().take(3).any(|c| c == '\u{11}') {
            bail!("it is a workbook or an archive; save the table as CSV or tab-separated text");
        }
        // Blanks only as a last resort: they would make a header of a title that names a column.
        for separators in [&Separator::CHARACTERS[..], &[Separator::Blanks]] {
            for (index, start) in line_starts(text).take(MAX_TITLE_LINES).enumerate() {
                let line = text[start..].lines().next().unwrap_or_default();
                for &separator in separators {
                    let Some(header) = split_rows(line, separator, index + 1).next() else { continue };
                    let keys: Vec<String> = header.cells.iter().map(|title| key(title)).collect();
                    if is_header(&keys) {
                        let body = text.get(start + line.len() + 1..).unwrap_or_default();
                        return Self::read(header, body, separator).map(Some);
                    }
                }
            }
        }
        Ok(None)
    }

    fn read(header_row: Row, body: &str, separator: Separator) -> Result<Self> {
        let header = header_row.cells[..header_row.used_cells()].to_vec();
        let columns = header.len();
        ensure!(columns <= MAX_COLUMNS, "it has more than the limit of {MAX_COLUMNS} columns");
        let mut rows = Vec::new();
        for mut row in split_rows(body, separator, header_row.line + 1) {
            let line = row.line;
            ensure!(
                !row.cells.iter().any(|cell| cell.contains('\n')),
                "line {line} opens a quotation that runs on into the next; remove the \" or the line break"
            );
            let repeats_header = row.cells.starts_with(&header);
            if row.is_blank_or_rule() || row.is_comment() || repeats_header {
                continue;
            }
            ensure!(
                separator != Separator::Blanks || row.cells.len() == columns,
                "line {line} has {} words under a header of {columns}, and spaces do not show which is missing; \
                 separate its cells with tabs",
                row.cells.len()
            );
            ensure!(
                row.used_cells() <= columns,
                "line {line} has {} cells under a header of {columns}. If it has decimal commas, separate its cells \
                 with tabs or semicolons",
                row.used_cells()
            );
            row.cells.truncate(columns);
            rows.push(row);
        }
        Ok(Self { header, rows })
    }
}

impl Row {
    /// Empty where the line stops short.
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    /// The number of cells, without the empty ones at the end.
    pub fn used_cells(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    /// A rule is a line such as Markdown's `|---|:-:|`.
    pub fn is_blank_or_rule(&self) -> bool {
        self.cells.iter().all(|cell| cell.chars().all(|c| "-=:".contains(c)))
    }

    /// A spreadsheet's #N/A, or a colour, is a cell and not a comment.
    pub fn is_comment(&self) -> bool {
        let first = self.cell(0);
        first == "#" || first.starts_with("# ") || (first.starts_with('#') && self.used_cells() == 1)
    }
}

pub fn line_starts(text: &str) -> impl Iterator<Item = usize> {
    std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1))
}

/// `first_line` is the number that the first line of `text` has in its file.
pub fn split_rows(text: &str, separator: Separator, first_line: usize) -> Box<dyn Iterator<Item = Row> + '_> {
    let Separator::Character(delimiter) = separator else {
        let words = |line: &str| line.split_whitespace().map(String::from).collect();
        return Box::new(text.lines().zip(first_line..).map(move |(text, line)| Row { line, cells: words(text) }));
    };
    let reader =
        csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    Box::new(reader.into_records().map_while(Result::ok).map(move |record| {
        let position = record.position().cloned().unwrap_or_else(csv::Position::new);
        // The position is that of any empty lines before the record.
        let from_position = &text.as_bytes()[position.byte() as usize..];
        let empty_lines = from_position.iter().take_while(|&&byte| byte == b'\n').count();
        Row {
            line: first_line + (position.line() as usize - 1) + empty_lines,
            cells: record.iter().map(|cell| cell.trim().trim_matches('"').to_owned()).collect(),
        }
    }))
}
