//! Which of a table's columns give its labels.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use dawnwatch_core::table::{Row, key};

use super::shape::Shape;
use crate::classes::canonical;
use crate::sources::labelled::{one_hot, titles};

pub enum LabelColumns {
    One(usize),
    /// Each label is followed by the corners of boxes.
    WithBoxes(usize),
    /// The classes are numbered in the order of their columns.
    OneHot {
        columns: Vec<usize>,
        classes: Vec<String>,
    },
}

impl LabelColumns {
    pub fn of(shape: &Shape, text: &str) -> Result<Self> {
        if !shape.has_header() {
            ensure!(shape.name_column < 2, "it has no header; add one, with a column called `label`");
            return Self::without_header(shape, text);
        }
        let possible = shape.possible_label_columns();
        let of_marks = columns_with_only(shape, text, possible.clone(), is_mark);
        let titles_of = |columns: &[usize]| format!("`{}` and `{}`", shape.title(columns[0]), shape.title(columns[1]));
        if let Some(column) = shape.titled_label_column() {
            ensure!(
                !(of_marks.len() > 2 && of_marks.contains(&column) && is_one_hot(shape, text, &of_marks)),
                "`{}` could be the labels, or one of a column for each class. Name it after its class, or remove the \
                 other columns of 0 and 1",
                shape.title(column)
            );
            let has_boxes = key(shape.title(column)) == titles::LABELS_AND_BOXES;
            return Ok(if has_boxes { Self::WithBoxes(column) } else { Self::One(column) });
        }
        let is_mark_or_gap = |cell: &str| cell.is_empty() || is_mark(cell.trim_start_matches('-'));
        let of_marks_or_gaps = columns_with_only(shape, text, possible.clone(), is_mark_or_gap);
        match possible[..] {
            [] => bail!("it has no column called `label`"),
            [column] => Ok(Self::One(column)),
            _ if of_marks == possible => {
                let classes = possible.iter().map(|&column| canonical(shape.title(column))).collect();
                Ok(Self::OneHot { columns: possible, classes })
            }
            _ if of_marks_or_gaps.len() > of_marks.len().max(1) => bail!(
                "it has columns of 0 and 1, such as {}, in which some cells are -1 or blank. If there is one for each \
                 class, make every such cell 0 or 1, as your training does, and keep only those columns and the images' \
                 names",
                titles_of(&of_marks_or_gaps)
            ),
            _ if of_marks.len() > 1 => bail!(
                "it has columns of 0 and 1, such as {}, among others. If there is one for each class, keep only those \
                 and the images' names. Otherwise put each image's class in a column called `label`",
                titles_of(&of_marks)
            ),
            _ => bail!(
                "it has several columns that could be the labels, such as {}; put each image's class in one called \
                 `label`",
                titles_of(&possible)
            ),
        }
    }

    /// Numbers may follow the label, as the corners of a box do in Tiny ImageNet.
    fn without_header(shape: &Shape, text: &str) -> Result<Self> {
        let columns: Vec<usize> = (shape.name_column + 1..shape.sample.used_cells()).collect();
        if columns.len() < 2 || columns_with_only(shape, text, columns.clone(), is_mark) != columns {
            return Ok(Self::One(shape.label_column_without_header()));
        }
        Ok(Self::OneHot { classes: (0..columns.len()).map(|class| class.to_string()).collect(), columns })
    }

    /// The names of the classes, if the labels are their numbers.
    pub fn classes(&self) -> Option<Vec<String>> {
        if let Self::OneHot { classes, .. } = self { Some(classes.clone()) } else { None }
    }

    pub fn label<'a>(&self, row: &'a Row) -> Cow<'a, str> {
        match self {
            Self::One(column) => row.cell(*column).into(),
            Self::WithBoxes(column) => row.cell(*column).split(' ').next().unwrap_or_default().into(),
            Self::OneHot { columns, .. } => one_hot::label(&marks(row, columns)).into(),
        }
    }
}

fn marks(row: &Row, columns: &[usize]) -> Vec<bool> {
    columns.iter().map(|&column| one_hot::mark(row.cell(column)) == Some(true)).collect()
}

fn is_mark(cell: &str) -> bool {
    one_hot::mark(cell).is_some()
}

/// Those of `columns` whose cells all fit, if there are several.
fn columns_with_only(shape: &Shape, text: &str, mut columns: Vec<usize>, fits: fn(&str) -> bool) -> Vec<usize> {
    for row in shape.rows(text).flatten() {
        columns.retain(|&column| fits(row.cell(column)));
        if columns.len() < 2 {
            return Vec::new();
        }
    }
    columns
}

fn is_one_hot(shape: &Shape, text: &str, columns: &[usize]) -> bool {
    shape.rows(text).flatten().all(|row| marks(&row, columns).into_iter().filter(|&mark| mark).count() == 1)
}
