//! Line charts as inline SVG, coloured by the page's style sheet.

use std::ops::Range;

use super::page::escaped;

/// Small enough that its text can be read at a phone's width.
const SIZE: [f64; 2] = [400.0, 260.0];
const PLOT: [Range<f64>; 2] = [46.0..380.0, 222.0..18.0];
const MOST_POINTS: usize = 600;
const MOST_MARKERS: usize = 60;
/// The style sheet has this many colours; after them the lines are dashed.
const COLOURS: usize = 8;

pub struct Series {
    /// Which run it is.
    pub index: usize,
    pub points: Vec<[f64; 2]>,
    /// Where it first meets the target.
    pub crossing: Option<[f64; 2]>,
}

/// A stretch of x trained at one image size.
pub struct Band {
    pub span: Range<f64>,
    pub size: usize,
}

#[derive(Default)]
pub struct Chart {
    pub title: String,
    pub x_title: &'static str,
    pub series: Vec<Series>,
    pub bands: Vec<Band>,
    pub target: Option<f64>,
    pub from_zero: bool,
}

/// The classes that give a run its colour and dash.
pub fn look(index: usize) -> String {
    format!("run{}{}", index % COLOURS, if index >= COLOURS { " dashed" } else { "" })
}

struct Axis {
    low: f64,
    step: f64,
    steps: usize,
    pixels: Range<f64>,
}

impl Axis {
    /// In round steps that cover `values`.
    fn new(values: impl Iterator<Item = f64>, pixels: Range<f64>) -> Self {
        let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
        let span = if high - low > 1e-9 * high.abs().max(1e-9) { high - low } else { high.abs().max(1.0) / 10.0 };
        let power = 10f64.powf((span / 6.0).log10().floor());
        let step = [1.0, 2.0, 5.0]
            .into_iter()
            .map(|factor| factor * power)
            .find(|step| span / step <= 6.0)
            .unwrap_or(10.0 * power);
        let low = (low / step).floor() * step;
        Self { low, step, steps: (((high - low) / step - 1e-9).ceil() as usize).clamp(1, 12), pixels }
    }

    fn place(&self, value: f64) -> f64 {
        self.pixels.start + (value - self.low) / (self.step * self.steps as f64) * (self.pixels.end - self.pixels.start)
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        (0..=self.steps)
            .map(|index| self.low + index as f64 * self.step)
            .map(move |value| (self.place(value), format!("{value:.decimals$}")))
    }
}

/// Keeps both ends, and each stretch's lowest and highest point, so that no spike is lost.
fn thinned(points: &[[f64; 2]]) -> Vec<[f64; 2]> {
    let (len, mut kept) = ((2 * points.len()).div_ceil(MOST_POINTS).max(1), Vec::new());
    for (first, stretch) in (0..).step_by(len).zip(points.chunks(len)) {
        let by_height = |&a: &usize, &b: &usize| stretch[a][1].total_cmp(&stretch[b][1]);
        let extremes = [(0..stretch.len()).min_by(by_height), (0..stretch.len()).max_by(by_height)];
        kept.extend(extremes.into_iter().flatten().map(|at| first + at));
    }
    kept.extend([0, points.len() - 1]);
    kept.sort_unstable();
    kept.dedup();
    kept.into_iter().map(|at| points[at]).collect()
}

impl Chart {
    /// Empty if there is nothing to draw.
    pub fn render(&self) -> String {
        let points = || self.series.iter().flat_map(|series| &series.points);
        if points().next().is_none() {
            return String::new();
        }
        let [across, up] = PLOT;
        let x = Axis::new(points().map(|point| point[0]).chain([0.0]), across.clone());
        let y = Axis::new(
            points().map(|point| point[1]).chain(self.target).chain(self.from_zero.then_some(0.0)),
            up.clone(),
        );
        let (title, [width, height]) = (escaped(&self.title), SIZE);
        let mut svg = format!(
            "<figure><figcaption>{title}</figcaption><svg viewBox='0 0 {width} {height}' role='img' aria-label='{title}'>"
        );
        for (index, Band { span, size }) in self.bands.iter().enumerate() {
            let (left, wide, shade) =
                (x.place(span.start), x.place(span.end) - x.place(span.start), 0.04 + 0.06 * (index % 3) as f64);
            svg += &format!(
                "<rect class='band' x='{left:.1}' y='{}' width='{wide:.1}' height='{}' opacity='{shade:.2}'><title>{size} px</title></rect>",
                up.end,
                up.start - up.end
            );
            if wide > 30.0 {
                svg += &format!(
                    "<text x='{:.1}' y='{}' text-anchor='middle'>{size} px</text>",
                    left + wide / 2.0,
                    up.end - 6.0
                );
            }
        }
        for (at, label) in y.ticks() {
            svg += &format!(
                "<path class='grid' d='M{} {at:.1}H{}'/><text x='{}' y='{:.1}' text-anchor='end'>{label}</text>",
                across.start,
                across.end,
                across.start - 6.0,
                at + 4.0
            );
        }
        for (at, label) in x.ticks() {
            svg += &format!(
                "<path class='grid' d='M{at:.1} {}v4'/><text x='{at:.1}' y='{}' text-anchor='middle'>{label}</text>",
                up.start,
                up.start + 17.0
            );
        }
        svg += &format!(
            "<text x='{}' y='{}' text-anchor='middle'>{}</text>",
            (across.start + across.end) / 2.0,
            height - 4.0,
            self.x_title
        );
        if let Some(target) = self.target {
            let at = y.place(target);
            let label = if at < up.end + 16.0 { at + 14.0 } else { at - 5.0 };
            svg += &format!(
                "<path class='target' d='M{} {at:.1}H{}'/><text class='target' x='{}' y='{label:.1}'>target {target}%</text>",
                across.start,
                across.end,
                across.start + 4.0
            );
        }
        for series in self.series.iter().filter(|series| !series.points.is_empty()) {
            let circle = |[at, value]: [f64; 2], radius: f64, class: &str| {
                format!(
                    "<circle{class} cx='{:.1}' cy='{:.1}' r='{radius}'><title>{value:.2} at {} {}</title></circle>",
                    x.place(at),
                    y.place(value),
                    self.x_title,
                    crate::config::format_epoch(at)
                )
            };
            let line = String::from_iter(
                thinned(&series.points)
                    .iter()
                    .map(|point| format!("{:.1},{:.1} ", x.place(point[0]), y.place(point[1]))),
            );
            svg += &format!("<g class='{}'><polyline points='{line}'/>", look(series.index));
            svg.extend(
                series
                    .points
                    .iter()
                    .filter(|_| series.points.len() <= MOST_MARKERS)
                    .map(|&point| circle(point, 2.2, "")),
            );
            svg.extend(series.crossing.map(|point| circle(point, 5.5, " class='crossing'")));
            svg += "</g>";
        }
        svg + "</svg></figure>"
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::seeded;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn thinning_keeps_the_ends_and_a_spike() {
        let points: Vec<_> = (0..100_000).map(|at| [f64::from(at), f64::from(at == 777)]).collect();
        let kept = thinned(&points);
        assert!(kept.len() <= MOST_POINTS + 2 && [0, 777, 99_999].iter().all(|&at| kept.contains(&points[at])));
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn an_axis_covers_its_values(values in proptest::collection::vec((0.0..10.0f64, -8..9i32), 1..4)) {
            let values: Vec<f64> = values.into_iter().map(|(digits, power)| digits * 10f64.powi(power)).collect();
            let axis = Axis::new(values.iter().copied(), 0.0..1.0);
            prop_assert!(values.iter().all(|&value| (-1e-6..1.000_001).contains(&axis.place(value))));
        }
    }
}
