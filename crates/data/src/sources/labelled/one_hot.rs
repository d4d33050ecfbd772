//! Labels as a column for each class, in which an image has 1 for its own classes and 0 for the others.

/// `None` unless the cell is 0 or 1, as pandas or a spreadsheet may write those.
pub fn mark(cell: &str) -> Option<bool> {
    let is = |word: &str, number: f64| cell.eq_ignore_ascii_case(word) || cell.parse() == Ok(number);
    if is("true", 1.0) { Some(true) } else { is("false", 0.0).then_some(false) }
}

/// The number of the one class that is marked, or else a list of the numbers.
pub fn label(marks: &[bool]) -> String {
    let marked: Vec<usize> = (0..marks.len()).filter(|&class| marks[class]).collect();
    if let [class] = marked[..] { class.to_string() } else { format!("{marked:?}") }
}
