//! The private page of a comparison: the images that only one of two checkpoints gets right.

use anyhow::Result;
use askama::Template;
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::names::PRIVATE;
use dawnwatch_core::run::private;
use dawnwatch_storage::Storage;

use super::phrases::printable;
use super::pictures::Pictures;
use super::report::Report;
use super::seal;
use super::verdict::Pair;

/// For each of the two.
const MOST_PICTURES: usize = 60;
const MOST_LISTED: usize = 2000;

#[derive(Template)]
#[template(path = "report/flips.html")]
struct FlipsPage {
    sides: Vec<Side>,
}

struct Side {
    name: String,
    path: String,
    epoch: String,
    count: String,
    flips: Vec<Flip>,
    unlisted: usize,
}

struct Flip {
    image: String,
    label: String,
    mistaken_for: String,
    picture: Option<String>,
}

fn side(report: &Report, pair: &Pair, side: usize, pictures: Option<&Pictures>) -> Option<Side> {
    let (run, other) = (&report.runs[pair.runs[side]], &pair.logits[1 - side]);
    let details = run.details.as_ref()?;
    let named =
        |classes: &mut dyn Iterator<Item = usize>| match Vec::from_iter(classes.map(|it| details.class_name(it))) {
            names if names.is_empty() => "nothing".to_owned(),
            names => printable(&names.join(", ")),
        };
    let mut rows = pair.only_right_in(side);
    rows.sort_by(|&a, &b| other.answers.loss(b).total_cmp(&other.answers.loss(a)));
    let flip = |(place, &row): (usize, &usize)| Flip {
        image: printable(&other.images[row]),
        label: named(&mut other.answers.labels(row)),
        mistaken_for: named(&mut other.answers.predicted(row)),
        picture: pictures.filter(|_| place < MOST_PICTURES).and_then(|it| it.thumbnail(&other.images[row])),
    };
    Some(Side {
        name: run.names.title.clone(),
        path: printable(&run.path),
        epoch: format_epoch(pair.epochs[side]),
        count: counted(rows.len(), "image"),
        flips: rows.iter().take(MOST_LISTED).enumerate().map(flip).collect(),
        unlisted: rows.len().saturating_sub(MOST_LISTED),
    })
}

/// What tells one such page from the next. `None` if no two checkpoints are paired.
pub fn subject(report: &Report) -> Option<String> {
    let pair = report.verdict.as_ref()?.pair.as_ref()?;
    let runs = pair.runs.map(|index| (&report.runs[index].path, &report.runs[index].names.title));
    Some(format!("{:?}", (runs, pair.epochs, pair.difference)))
}

/// Its relative address from the page `name`.
pub fn link(name: &str) -> String {
    let escaped = name.bytes().map(|byte| match byte {
        b'.' | b'_' | b'-' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    });
    format!("{PRIVATE}/{}", String::from_iter(escaped))
}

/// Writes it in the private folder beside the page `name`, if the report has a [`subject`].
pub fn write(report: &Report, folder: &dyn Storage, name: &str) -> Result<()> {
    let Some(pair) = report.verdict.as_ref().and_then(|verdict| verdict.pair.as_ref()) else { return Ok(()) };
    let pictures = pair.runs.iter().find_map(|&run| Pictures::of(&report.runs[run]));
    let page = FlipsPage { sides: (0..2).filter_map(|it| side(report, pair, it, pictures.as_ref())).collect() };
    private::make_folder(folder)?;
    seal::publish(folder, &format!("{PRIVATE}/{name}"), &seal::sealed(format!("{page}\n").into_bytes()))
}
