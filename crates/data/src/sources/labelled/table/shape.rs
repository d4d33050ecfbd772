//! Where a table's rows begin, and which of its columns have the names and the labels.
//!
//! A table is known by its content: a row near the top names an image that is there.

use std::cmp::Reverse;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::json;
use dawnwatch_core::table::{MAX_COLUMNS, MAX_TITLE_LINES, Row, Separator, line_starts, split_rows};
use serde_json::Value;

use crate::files::has_image_extension;
use crate::roles::Role;
use crate::sources::labelled::titles;

#[derive(Clone, Copy)]
enum Syntax {
    Separated(Separator),
    JsonLines,
}

pub struct Shape {
    syntax: Syntax,
    /// Empty if there is no header.
    header: Vec<String>,
    /// Counted from one.
    first_line: usize,
    /// The first row whose image is there.
    pub sample: Row,
    pub name_column: usize,
}

fn has_extension(cell: &str) -> bool {
    has_image_extension(Path::new(cell))
}

impl Shape {
    /// `None` if `text` is not a table of images.
    pub fn find(text: &str, mut is_image: impl FnMut(&str) -> bool) -> Option<Self> {
        let lines: Vec<&str> = text.lines().take(MAX_TITLE_LINES).collect();
        let characters = Separator::CHARACTERS.map(Syntax::Separated);
        let syntaxes = [&[Syntax::JsonLines][..], &characters, &[Syntax::Separated(Separator::Blanks)]].concat();
        for (index, line) in lines.iter().enumerate() {
            for &syntax in &syntaxes {
                let Some((header, sample)) = syntax.first_row(line, index + 1) else { continue };
                if !(2..=MAX_COLUMNS).contains(&sample.cells.len()) || sample.is_comment() {
                    continue;
                }
                let are_images: Vec<bool> = sample.cells.iter().map(|cell| is_image(cell)).collect();
                if are_images.contains(&true) {
                    let mut shape = Self { syntax, header, first_line: index + 1, sample, name_column: 0 };
                    shape.choose_name_column(&are_images);
                    shape.read_upward(&lines[..index]);
                    shape.choose_name_column(&are_images);
                    return Some(shape).filter(Self::is_about_images);
                }
            }
        }
        None
    }

    pub fn title(&self, column: usize) -> &str {
        self.header.get(column).map_or("", String::as_str)
    }

    fn choose_name_column(&mut self, are_images: &[bool]) {
        let preference = |&column: &usize| {
            let is_image = are_images[column];
            let rank = titles::name_rank(self.title(column));
            let is_titled_label = titles::label_rank(self.title(column)).is_some();
            let is_whole_name = is_image && has_extension(self.sample.cell(column));
            (
                is_whole_name,
                is_image && rank.is_some(),
                rank.map(Reverse),
                is_image && !is_titled_label,
                Reverse(column),
            )
        };
        self.name_column = (0..are_images.len()).max_by_key(preference).unwrap_or(0);
    }

    /// Finds the header, and the rows between it and the sample, whose images are missing.
    fn read_upward(&mut self, lines_above: &[&str]) {
        let Syntax::Separated(separator) = self.syntax else {
            self.first_line = 1;
            return;
        };
        let names_have_extensions = has_extension(self.sample.cell(self.name_column));
        for (index, line) in lines_above.iter().enumerate().rev() {
            let Some(row) = split_rows(line, separator, index + 1).next() else { continue };
            if row.is_blank_or_rule() || row.is_comment() {
                continue;
            }
            let name = row.cell(self.name_column);
            let is_as_wide = row.used_cells() >= self.sample.used_cells().max(2);
            let is_an_id = !names_have_extensions && is_as_wide && name.contains(|c: char| c.is_ascii_digit());
            if row.cells.iter().any(|cell| has_extension(cell)) || is_an_id {
                self.first_line = row.line;
                continue;
            }
            // A title of many words would pass for the header of a table that has spaces between its cells.
            let has_known_title = row.cells.iter().any(|title| titles::name_rank(title).is_some());
            let is_wider = row.used_cells() > self.sample.cells.len();
            if (is_as_wide && !is_wider) || (has_known_title && row.used_cells() >= 2) {
                self.header = row.cells[..row.used_cells()].to_vec();
            }
            return;
        }
    }

    /// Where images are numbered, any table that begins with a number would seem to name one.
    fn is_about_images(&self) -> bool {
        let is_only_a_number = self.sample.cell(self.name_column).parse::<u64>().is_ok();
        !is_only_a_number || titles::name_rank(self.title(self.name_column)).is_some()
    }

    /// The rows of `text`, without blank ones, comments and repeats of the header.
    pub fn rows<'a>(&'a self, text: &'a str) -> Box<dyn Iterator<Item = Result<Row>> + 'a> {
        let body = &text[line_starts(text).nth(self.first_line - 1).unwrap_or(text.len())..];
        let Syntax::Separated(separator) = self.syntax else {
            let lines = body.lines().zip(self.first_line..).filter(|(text, _)| !text.trim().is_empty());
            return Box::new(lines.map(|(text, line)| {
                let object = json::parse(text).with_context(|| format!("line {line} is not JSON"))?;
                Ok(json_row(&object, &self.header, line))
            }));
        };
        let is_header = |row: &Row| !self.header.is_empty() && row.cells.starts_with(&self.header);
        let rows = split_rows(body, separator, self.first_line);
        let rows = rows.filter(move |row| !row.is_blank_or_rule() && !row.is_comment() && !is_header(row));
        Box::new(rows.map(|row| self.check_width(&row).map(|()| row)))
    }

    fn check_width(&self, row: &Row) -> Result<()> {
        let line = row.line;
        ensure!(
            !row.cells.iter().any(|cell| self.holds_rows(cell)),
            "line {line} opens a quotation that runs on into the next; remove the \" or the line break"
        );
        if self.header.is_empty() {
            // Tiny ImageNet has the corners of a box after each label.
            let mut rest = row.cells.iter().skip(self.name_column.max(self.label_column_without_header()) + 1);
            ensure!(
                rest.all(|cell| cell.is_empty() || cell.parse::<f64>().is_ok()),
                "line {line} has more than a name and a label. Separate the cells with tabs, under a header that has \
                 a column called `label`"
            );
            return Ok(());
        }
        ensure!(
            row.used_cells() <= self.header.len(),
            "line {line} has {} cells under a header of {}; put quotes around a cell that has the separator in it",
            row.used_cells(),
            self.header.len()
        );
        Ok(())
    }

    /// A caption may have several lines, but they are not as wide as the table.
    fn holds_rows(&self, cell: &str) -> bool {
        let (Syntax::Separated(separator), Some((_, later_lines))) = (self.syntax, cell.split_once('\n')) else {
            return false;
        };
        split_rows(later_lines, separator, 1).any(|row| row.cells.len() == self.sample.cells.len())
    }

    /// The column whose title calls it the labels.
    pub fn titled_label_column(&self) -> Option<usize> {
        let ranked = self.other_columns().filter_map(|column| Some((titles::label_rank(self.title(column))?, column)));
        ranked.min().map(|(_, column)| column)
    }

    fn other_columns(&self) -> impl Iterator<Item = usize> {
        (0..self.header.len()).filter(|&column| column != self.name_column)
    }

    /// The label follows the name, unless that is last. A row's number may come before both.
    pub fn label_column_without_header(&self) -> usize {
        if self.name_column + 1 < self.sample.cells.len() { self.name_column + 1 } else { 0 }
    }

    pub fn has_header(&self) -> bool {
        !self.header.is_empty()
    }

    /// The columns that may have labels, if there is a header.
    pub fn possible_label_columns(&self) -> Vec<usize> {
        self.other_columns().filter(|&column| titles::could_be_labels(self.title(column))).collect()
    }

    /// Whether the table has more than names, captions and the like.
    pub fn may_have_labels(&self) -> bool {
        !self.has_header() || !self.possible_label_columns().is_empty()
    }

    /// The column that says which part each row belongs to.
    pub fn split_column(&self) -> Option<usize> {
        let is_titled = |title| titles::is_split(title) || titles::is_validation_mark(title);
        self.other_columns().find(|&column| is_titled(self.title(column)) && self.role(&self.sample, column).is_ok())
    }

    pub fn role(&self, row: &Row, column: usize) -> Result<Role> {
        let cell = row.cell(column);
        let is_mark = titles::is_validation_mark(self.title(column));
        let role = match cell.to_lowercase().as_str() {
            "true" | "1" if is_mark => Some(Role::Validation),
            "false" | "0" if is_mark => Some(Role::Training),
            _ => Role::of(cell),
        };
        let title = self.title(column);
        role.with_context(|| format!("line {} has `{cell}` under `{title}`; write train, val or test", row.line))
    }
}

impl Syntax {
    /// A line as a row, with the header if the line has its own.
    fn first_row(self, text: &str, line: usize) -> Option<(Vec<String>, Row)> {
        match self {
            Self::Separated(separator) => Some((Vec::new(), split_rows(text, separator, line).next()?)),
            Self::JsonLines => {
                let object = json::parse(text).ok()?;
                let header: Vec<String> = object.as_object()?.keys().cloned().collect();
                let row = json_row(&object, &header, line);
                Some((header, row))
            }
        }
    }
}

fn json_row(object: &Value, header: &[String], line: usize) -> Row {
    let cell = |title: &String| match &object[title] {
        Value::String(text) => text.clone(),
        value @ (Value::Number(_) | Value::Bool(_) | Value::Array(_)) => value.to_string(),
        _ => String::new(),
    };
    Row { line, cells: header.iter().map(cell).collect() }
}
