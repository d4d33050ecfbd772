//! Laying out a line chart. `templates/report/chart.html` draws the result as SVG.

use std::fmt;
use std::ops::Range;

use dawnwatch_core::config::ImageSize;
use dawnwatch_core::config::format_epoch;
use dawnwatch_metrics::Target;

use super::axis::{Axis, Tick, Unit};
use super::human_time;

/// Small enough that its text can be read at a phone's width. The right margin fits half a label such as `2m 30s`.
const FRAME: Frame = Frame { width: 400.0, height: 260.0, left: 46.0, right: 374.0, top: 18.0, bottom: 222.0 };
const MAX_VERTICES: usize = 600;
/// A longer series has no markers.
const MAX_MARKERS: usize = 60;
/// A narrower band has no room for its label.
const MIN_LABELLED_BAND: f64 = 30.0;
/// The style sheet has this many colours; after them the lines are dashed.
const COLOURS: usize = 8;

/// What a chart shows, in the data's own units.
pub struct Chart {
    pub title: String,
    pub x_axis: XAxis,
    pub series: Vec<Series>,
    pub bands: Vec<Band>,
    pub target: Option<Target>,
    pub y_from_zero: bool,
    /// Of the values in tooltips.
    pub decimals: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum XAxis {
    /// In seconds.
    Time,
    Epoch,
    Rank,
    /// In percent. Such a chart has a diagonal.
    Confidence,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DataPoint {
    pub x: f64,
    pub y: f64,
}

pub struct Series {
    pub run_index: usize,
    pub points: Vec<DataPoint>,
    /// Where it first meets the target.
    pub crossing: Option<DataPoint>,
}

/// A range of x that was trained at one image size.
pub struct Band {
    pub span: Range<f64>,
    pub image_size: ImageSize,
}

/// A chart in pixels, ready for the template.
pub struct Figure {
    pub title: String,
    pub frame: Frame,
    pub x_title: &'static str,
    pub x_ticks: Vec<Tick>,
    pub y_ticks: Vec<Tick>,
    pub bands: Vec<BandRect>,
    pub target: Option<TargetLine>,
    pub diagonal: Option<[Vertex; 2]>,
    pub lines: Vec<Line>,
}

/// The size of the picture, and the edges of the plot in it.
pub struct Frame {
    pub width: f64,
    pub height: f64,
    pub left: f64,
    pub right: f64,
    pub top: f64,
    pub bottom: f64,
}

pub struct BandRect {
    pub left: Pixels,
    pub width: Pixels,
    pub opacity: f64,
    pub image_size: ImageSize,
    pub label_x: Option<Pixels>,
}

pub struct TargetLine {
    pub level: String,
    pub y: Pixels,
    pub label_y: Pixels,
}

pub struct Line {
    pub css_class: String,
    pub vertices: Vec<Vertex>,
    pub markers: Vec<Marker>,
    pub crossing: Option<Marker>,
}

pub struct Marker {
    pub centre: Vertex,
    pub tooltip: String,
}

pub struct Vertex {
    pub x: Pixels,
    pub y: Pixels,
}

/// Written with one decimal.
pub struct Pixels(f64);

impl fmt::Display for Pixels {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.1}", self.0)
    }
}

/// The classes that give a run its colour and dash.
pub fn css_class(run_index: usize) -> String {
    let dash = if run_index >= COLOURS { " dashed" } else { "" };
    format!("run{}{dash}", run_index % COLOURS)
}

impl XAxis {
    pub fn title(self) -> &'static str {
        match self {
            Self::Time => "time",
            Self::Epoch => "epoch",
            Self::Rank => "rank",
            Self::Confidence => "confidence (%)",
        }
    }

    fn unit(self) -> Unit {
        match self {
            Self::Time => Unit::Seconds,
            Self::Epoch | Self::Rank | Self::Confidence => Unit::Number,
        }
    }

    /// `12m 52s`, or `epoch 3`.
    fn describe(self, x: f64) -> String {
        match self {
            Self::Time => human_time::rounded(x),
            Self::Confidence => format!("{x:.1}% confidence"),
            Self::Epoch | Self::Rank => format!("{} {}", self.title(), format_epoch(x)),
        }
    }
}

impl Chart {
    /// `None` if there is nothing to draw.
    pub fn lay_out(mut self) -> Option<Figure> {
        self.series.retain(|series| !series.points.is_empty());
        if self.series.is_empty() {
            return None;
        }
        let plot = Plot::fitting(&self);
        Some(Figure {
            title: self.title,
            frame: FRAME,
            x_title: self.x_axis.title(),
            x_ticks: plot.x.ticks(),
            y_ticks: plot.y.ticks(),
            bands: self.bands.iter().enumerate().map(|(index, band)| plot.band(index, band)).collect(),
            target: self.target.map(|target| plot.target(target)),
            diagonal: (self.x_axis == XAxis::Confidence)
                .then(|| [0.0, 100.0].map(|at| plot.vertex(DataPoint { x: at, y: at }))),
            lines: self.series.iter().map(|series| plot.line(series)).collect(),
        })
    }
}

/// Turns data into pixels.
struct Plot {
    x_axis: XAxis,
    decimals: usize,
    x: Axis,
    y: Axis,
}

impl Plot {
    fn fitting(chart: &Chart) -> Self {
        let mut x_values = vec![0.0];
        let mut y_values = Vec::from_iter(chart.target.map(|target| target.value));
        if chart.x_axis == XAxis::Confidence {
            x_values.push(100.0);
            y_values.push(100.0);
        }
        if chart.y_from_zero {
            y_values.push(0.0);
        }
        for point in chart.series.iter().flat_map(|series| &series.points) {
            x_values.push(point.x);
            y_values.push(point.y);
        }
        Self {
            x_axis: chart.x_axis,
            decimals: chart.decimals,
            x: Axis::covering(&x_values, chart.x_axis.unit(), FRAME.left..FRAME.right),
            y: Axis::covering(&y_values, Unit::Number, FRAME.bottom..FRAME.top),
        }
    }

    fn band(&self, index: usize, band: &Band) -> BandRect {
        const OPACITIES: [f64; 3] = [0.04, 0.1, 0.16];
        let left = self.x.position(band.span.start);
        let width = self.x.position(band.span.end) - left;
        BandRect {
            left: Pixels(left),
            width: Pixels(width),
            opacity: OPACITIES[index % OPACITIES.len()],
            image_size: band.image_size,
            label_x: (width > MIN_LABELLED_BAND).then_some(Pixels(left + width / 2.0)),
        }
    }

    fn target(&self, target: Target) -> TargetLine {
        let y = self.y.position(target.value);
        let has_room_above = y >= FRAME.top + 16.0;
        let label_y = if has_room_above { y - 5.0 } else { y + 14.0 };
        TargetLine { level: target.level(), y: Pixels(y), label_y: Pixels(label_y) }
    }

    fn line(&self, series: &Series) -> Line {
        let marked = if series.points.len() <= MAX_MARKERS { &series.points[..] } else { &[] };
        Line {
            css_class: css_class(series.run_index),
            vertices: downsample(&series.points).into_iter().map(|point| self.vertex(point)).collect(),
            markers: marked.iter().map(|&point| self.marker(point)).collect(),
            crossing: series.crossing.map(|point| self.marker(point)),
        }
    }

    fn marker(&self, point: DataPoint) -> Marker {
        Marker {
            centre: self.vertex(point),
            tooltip: format!("{:.*} at {}", self.decimals, point.y, self.x_axis.describe(point.x)),
        }
    }

    fn vertex(&self, point: DataPoint) -> Vertex {
        Vertex { x: Pixels(self.x.position(point.x)), y: Pixels(self.y.position(point.y)) }
    }
}

/// Keeps both ends, and each chunk's lowest and highest point, so that no spike is lost. `points` is not empty.
fn downsample(points: &[DataPoint]) -> Vec<DataPoint> {
    let chunk_len = (2 * points.len()).div_ceil(MAX_VERTICES);
    let by_height = |&a: &usize, &b: &usize| points[a].y.total_cmp(&points[b].y);
    let mut kept = vec![0, points.len() - 1];
    for start in (0..points.len()).step_by(chunk_len) {
        let chunk = start..points.len().min(start + chunk_len);
        kept.extend(chunk.clone().min_by(by_height));
        kept.extend(chunk.max_by(by_height));
    }
    kept.sort_unstable();
    kept.dedup();
    kept.into_iter().map(|index| points[index]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn downsampling_keeps_the_ends_and_a_spike() {
        let points: Vec<_> = (0..100_000).map(|at| DataPoint { x: f64::from(at), y: f64::from(at == 777) }).collect();
        let kept = downsample(&points);
        assert!(kept.len() <= MAX_VERTICES + 2);
        assert!([0, 777, 99_999].iter().all(|&at| kept.contains(&points[at])));
    }
}
