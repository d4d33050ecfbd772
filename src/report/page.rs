//! The report as one HTML file, with no script and no network use.

use super::chart::{Band, Chart, Series, look};
use super::curve::Sample;
use super::directory::Group;
use super::{Details, Point, Question, Run, ranking, seal, text};
use crate::config::{Metric, format_epoch};
use crate::progress::counted;

const HEAD: &str = "<!doctype html><html lang='en'><head><meta charset='utf-8'>\
    <meta name='viewport' content='width=device-width, initial-scale=1'>\
    <meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\
    <link rel='icon' href='data:,'>";
/// Rows shown before the rest are folded away.
const OPEN_ROWS: usize = 20;
const MOST_ROWS: usize = 2000;
const MOST_BANDS: usize = 50;

pub(super) fn escaped(text: &str) -> String {
    let replacements = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&#39;")];
    replacements.iter().fold(text.replace(char::is_control, "\u{fffd}"), |text, (from, to)| text.replace(from, to))
}

fn name(index: usize, run: &Run) -> String {
    format!("<span class='key {}'>{}</span>", look(index), escaped(&run.path))
}

fn summary(index: usize, run: &Run, question: &Question) -> String {
    let scores = |point: &Point| {
        let known = [Metric::Top1, Metric::Top5]
            .into_iter()
            .filter_map(|metric| Some(format!("{metric} {}", text::accuracy(point, metric)?)));
        format!("{} at {}", known.collect::<Vec<_>>().join(", "), text::moment(point, question))
    };
    let facts = [
        ("Target", text::verdict(run, question).map(|verdict| format!("<strong>{verdict}</strong>"))),
        ("Best", run.best(question).map(scores)),
        ("Last", run.points.last().map(scores)),
        ("State", Some(escaped(&text::state(run)))),
    ];
    let facts = String::from_iter(
        facts.into_iter().filter_map(|(term, fact)| Some(format!("<dt>{term}</dt><dd>{}</dd>", fact?))),
    );
    format!("<h3>{}</h3><dl>{facts}</dl>", name(index, run))
}

fn comparison(runs: &[Run], question: &Question) -> String {
    let (rows, mut html) = (text::comparison(runs, question), "<div class='scrolls'><table>".to_owned());
    let names = ranking(runs, question).into_iter().map(|index| ("td", name(index, &runs[index])));
    for (row, (tag, name)) in rows.iter().zip([("th", "run".to_owned())].into_iter().chain(names)) {
        let cells = String::from_iter(row[1..row.len() - 1].iter().map(|cell| format!("<{tag}>{cell}</{tag}>")));
        html += &format!("<tr><{tag}>{}</{tag}><{tag} class='name'>{name}</{tag}>{cells}</tr>", row[0]);
    }
    html + "</table></div>"
}

/// A checkpoint's size is that of the training that led up to it.
fn bands(run: &Run, x: fn(&Point) -> Option<f64>) -> Vec<Band> {
    let mut bands: Vec<Band> = Vec::new();
    for (end, size) in run.points.iter().filter_map(|point| Some((x(point)?, point.image_size?))) {
        match bands.last_mut() {
            Some(last) if last.size == size => last.span.end = end.max(last.span.end),
            last => {
                let start = last.map_or(0.0, |last| last.span.end);
                bands.push(Band { span: start..end.max(start), size });
            }
        }
    }
    if bands.len() > MOST_BANDS { Vec::new() } else { bands }
}

fn charts(runs: &[Run], question: &Question) -> String {
    let (metric, by_epoch) = (question.accuracy(), |point: &Point| Some(point.epoch));
    // Only one run's phases can be shaded.
    let shaded = runs.iter().find(|run| bands(run, by_epoch).len() > 1).or(runs.first().filter(|_| runs.len() == 1));
    let accuracy = |x_title, x: fn(&Point) -> Option<f64>| {
        let place = |point: &Point| Some([x(point)?, point.value(metric)?]);
        let series = |(index, run): (usize, &Run)| Series {
            index,
            points: run.points.iter().filter_map(place).collect(),
            crossing: run.crossing(question).and_then(place),
        };
        Chart {
            title: format!("Validation {metric} (%) by {x_title}"),
            x_title,
            series: runs.iter().enumerate().map(series).collect(),
            bands: shaded.map(|run| bands(run, x)).unwrap_or_default(),
            target: question.target.map(|target| target.percent),
            from_zero: false,
        }
    };
    let training = |title: &str, y: fn(&Sample) -> f64, from_zero| {
        let series = |(index, run): (usize, &Run)| Series {
            index,
            points: run.training.samples.iter().map(|sample| [sample.epoch, y(sample)]).collect(),
            crossing: None,
        };
        let bands = shaded.map(|run| bands(run, by_epoch)).unwrap_or_default();
        Chart {
            title: title.into(),
            x_title: "epoch",
            series: runs.iter().enumerate().map(series).collect(),
            bands,
            target: None,
            from_zero,
        }
    };
    let charts = [
        accuracy("hours", |point| point.hours),
        accuracy("epoch", by_epoch),
        training("Training loss", |sample| sample.loss, false),
        training("Training images per second", |sample| sample.images_per_second, true),
    ];
    let note = shaded
        .filter(|_| runs.len() > 1)
        .map(|run| format!("<p class='note'>The shading shows the image sizes of {}.</p>", escaped(&run.path)));
    format!(
        "<div class='columns'>{}</div>{}",
        String::from_iter(charts.iter().map(Chart::render)),
        note.unwrap_or_default()
    )
}

/// Weakest first, with all but the first few folded away.
fn groups(title: &str, column: &str, mut groups: Vec<Group>) -> String {
    groups.retain(|group| group.images > 0);
    groups.sort_by(|a, b| a.top1.unwrap_or(0.0).total_cmp(&b.top1.unwrap_or(0.0)));
    let table = |groups: &[Group]| {
        let rows = String::from_iter(groups.iter().map(|group| {
            let (name, images, [top1, top5]) = (escaped(&group.name), group.images, [group.top1, group.top5].map(Option::unwrap_or_default));
            format!("<tr><td class='name'>{name}</td><td class='bar' style='--share:{top1:.1}%'>{top1:.1}</td><td>{top5:.1}</td><td>{images}</td></tr>")
        }));
        format!(
            "<table><tr><th class='name'>{}</th><th class='bar'>top-1</th><th>top-5</th><th>images</th></tr>{rows}</table>",
            escaped(column)
        )
    };
    let (open, folded) = groups.split_at(groups.len().min(OPEN_ROWS));
    let rest = match folded.len() {
        0 => String::new(),
        count @ ..=MOST_ROWS => format!("<details><summary>The other {count}</summary>{}</details>", table(folded)),
        count => format!(
            "<details><summary>The next {MOST_ROWS} of {count}; the workbook has all</summary>{}</details>",
            table(&folded[..MOST_ROWS])
        ),
    };
    if open.is_empty() { String::new() } else { format!("<div><h3>{}</h3>{}{rest}</div>", escaped(title), table(open)) }
}

fn confusions(details: &Details) -> String {
    let pairs = String::from_iter(details.score.tally.confusions.iter().map(|pair| {
        let pictures = details
            .pictures
            .iter()
            .filter(|picture| (picture.label, picture.predicted) == (pair.label, pair.predicted));
        let pictures = String::from_iter(pictures.map(|picture| {
            let about = escaped(&format!("{}, with {:.0}% confidence", picture.image, 100.0 * picture.confidence));
            format!("<img src='data:image/jpeg;base64,{}' alt='{about}' title='{about}'>", escaped(&picture.thumbnail))
        }));
        let [truth, taken] = [pair.label, pair.predicted].map(|label| escaped(&details.class(label)));
        format!(
            "<div><p><strong>{truth}</strong> taken for <strong>{taken}</strong>: {}</p>{pictures}</div>",
            counted(pair.images as usize, "image")
        )
    }));
    let note = if details.pictures.is_empty() {
        ""
    } else {
        "<p class='note'>The pictures are the mistakes made with most confidence.</p>"
    };
    if pairs.is_empty() {
        pairs
    } else {
        format!("<h3>The most confused pairs</h3>{note}<div class='pairs'>{pairs}</div>")
    }
}

fn breakdown(index: usize, run: &Run, details: &Details) -> String {
    let mut parts = groups("Classes, weakest first", "class", details.classes());
    let mut accuracies: Vec<f64> = details.classes().iter().filter_map(|class| class.top1).collect();
    if accuracies.len() > OPEN_ROWS {
        accuracies.sort_by(f64::total_cmp);
        let points = accuracies.into_iter().enumerate().map(|(rank, top1)| [rank as f64 + 1.0, top1]).collect();
        let series = vec![Series { index, points, crossing: None }];
        parts += &Chart {
            title: "Top-1 (%) of every class".into(),
            x_title: "rank",
            series,
            from_zero: true,
            ..Chart::default()
        }
        .render();
    }
    let mut slices = details.slices();
    while let Some(attribute) = slices.first().and_then(|slice| slice.attribute) {
        let own = slices.extract_if(.., |slice| slice.attribute == Some(attribute)).collect();
        parts += &groups(&format!("By {attribute}"), attribute, own);
    }
    if parts.is_empty() {
        return parts;
    }
    let epoch = format_epoch(details.score.epoch);
    format!(
        "<h2>{} at its best, epoch {epoch}</h2><div class='columns'>{parts}</div>{}",
        name(index, run),
        confusions(details)
    )
}

pub fn render(runs: &[Run], question: &Question) -> Vec<u8> {
    let subject = if let [run] = runs { escaped(&run.path) } else { counted(runs.len(), "run") };
    let mut html = format!(
        "{HEAD}<title>{subject}: time to accuracy</title><style>{}</style></head><body>",
        include_str!("page.css")
    );
    html += "<h1>Time to accuracy</h1>";
    let summaries = String::from_iter(runs.iter().enumerate().map(|(index, run)| summary(index, run, question)));
    html += &match runs.len() {
        1 => summaries + &charts(runs, question),
        _ => format!("{}{}<h2>The runs</h2>{summaries}", comparison(runs, question), charts(runs, question)),
    };
    html.extend(runs.iter().enumerate().filter_map(|(index, run)| Some(breakdown(index, run, run.details.as_ref()?))));
    let now = chrono::Local::now().format("%Y-%m-%d %H:%M:%S");
    html += &format!("<p class='note'>Brackets hold 95% intervals. Written by dawnwatch at {now}.</p></body></html>\n");
    seal::sealed(html.into_bytes())
}
