//! The page with what the report leaves out: pictures of the best checkpoint's mistakes, and the names of files.

use askama::Template;
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::run::basis::Basis;
use dawnwatch_core::run::mistakes::{Mistakes, Picture};
use dawnwatch_core::run::tally::Confusion;

use super::details::Details;
use super::page::breakdown::ConfusedPair;
use super::phrases::printable;

#[derive(Template)]
#[template(path = "report/private.html")]
struct PrivatePage {
    path: String,
    epoch: String,
    notes: Vec<(&'static str, String)>,
    pairs: Vec<(ConfusedPair, Vec<Thumbnail>)>,
}

struct Thumbnail {
    base64: String,
    caption: String,
}

impl Thumbnail {
    fn of(picture: &Picture) -> Self {
        let caption = format!("{}, with {:.0}% confidence", picture.image, 100.0 * picture.confidence);
        Self { base64: printable(&picture.thumbnail), caption: printable(&caption) }
    }
}

/// `basis` is the evaluator's own, since a score's has no paths. `mistakes` are left out if they are not of `best`.
pub fn render(path: &str, best: &Details, basis: Option<&Basis>, mistakes: &Mistakes) -> Vec<u8> {
    let are_of_best = mistakes.step == best.score.step && mistakes.weights == best.score.weights;
    let with_pictures = |pair: &Confusion| {
        let is_of_pair = |it: &&Picture| are_of_best && (it.label, it.predicted) == (pair.label, pair.predicted);
        (ConfusedPair::new(pair, best), mistakes.pictures.iter().filter(is_of_pair).map(Thumbnail::of).collect())
    };
    let statements = basis.iter().flat_map(|basis| &basis.statements);
    let page = PrivatePage {
        path: printable(path),
        epoch: format_epoch(best.score.epoch),
        notes: statements.map(|statement| (statement.topic.name(), printable(&statement.explained()))).collect(),
        pairs: best.score.tally.confusions.iter().map(with_pictures).collect(),
    };
    super::seal::sealed(format!("{page}\n").into_bytes())
}
