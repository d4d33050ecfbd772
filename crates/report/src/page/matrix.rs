//! The page's confusion matrix.

use crate::details::Details;
use crate::phrases::printable;

pub struct Matrix {
    pub title: String,
    pub rows: Vec<MatrixRow>,
    /// Whether a last column has the predictions of classes that are left out.
    pub has_others: bool,
}

pub struct MatrixRow {
    pub name: String,
    pub cells: Vec<MatrixCell>,
}

pub struct MatrixCell {
    pub text: String,
    pub tooltip: String,
    pub is_correct: bool,
    /// How strongly it is shaded, in percent.
    pub shade: f64,
}

/// In a few characters, so that the columns stay narrow.
fn brief(images: u64) -> String {
    match images {
        0 => String::new(),
        1..10_000 => images.to_string(),
        _ => format!("{}k", (images + 500) / 1000),
    }
}

impl Matrix {
    pub fn of(details: &Details) -> Option<Self> {
        let tally = &details.score.tally;
        let (matrix, sizes) = (tally.confusion_matrix.as_ref()?, &tally.per_class.images);
        let size = |label: usize| sizes.get(label).copied().unwrap_or(0);
        let shown = || matrix.classes.iter().copied().zip(&matrix.images);
        let has_others = shown().any(|(label, row)| row.iter().sum::<u64>() < size(label));
        let row = |(label, counts): (usize, &Vec<u64>)| {
            let name = printable(&details.class_name(label));
            let others = has_others.then(|| (None, size(label).saturating_sub(counts.iter().sum())));
            let cell = |(predicted, images): (Option<usize>, u64)| {
                let taken_for = predicted.map_or("another class".into(), |class| printable(&details.class_name(class)));
                MatrixCell {
                    text: brief(images),
                    tooltip: format!("{name} taken for {taken_for}: {images} of {}", size(label)),
                    is_correct: predicted == Some(label),
                    // The root keeps a few mistakes visible beside many hits.
                    shade: 100.0 * (images as f64 / size(label).max(1) as f64).sqrt(),
                }
            };
            let cells =
                matrix.classes.iter().copied().map(Some).zip(counts.iter().copied()).chain(others).map(cell).collect();
            MatrixRow { name, cells }
        };
        let (count, all) = (matrix.classes.len(), sizes.iter().filter(|&&images| images > 0).count());
        let title =
            if count < all { format!("The {count} most confused of {all} classes") } else { "Confusion matrix".into() };
        Some(Self { title, rows: shown().map(row).collect(), has_others })
    }
}
