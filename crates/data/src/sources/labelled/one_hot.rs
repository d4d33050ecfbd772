//! Labels as a column for each class, in which an image has 1 for its own class and 0 for the others.

use anyhow::{Result, bail};

/// `None` unless the cell is 0 or 1, as pandas or a spreadsheet may write those.
pub fn mark(cell: &str) -> Option<bool> {
    let is = |word: &str, number: f64| cell.eq_ignore_ascii_case(word) || cell.parse() == Ok(number);
    if is("true", 1.0) { Some(true) } else { is("false", 0.0).then_some(false) }
}

/// The number of the one class that is marked. `place` names the row.
pub fn class(marks: &[bool], classes: &[String], place: impl Fn() -> String) -> Result<usize> {
    let marked: Vec<usize> = (0..marks.len()).filter(|&class| marks[class]).collect();
    let fault = match marked[..] {
        [class] => return Ok(class),
        [] => "has 1 for no class".to_owned(),
        [first, second, ..] => format!("has 1 for both `{}` and `{}`", classes[first], classes[second]),
    };
    bail!("{} {fault}. That is multi-label data, and only one class for each image can be scored", place())
}
