//! The page's reliability diagram.

use dawnwatch_metrics::{Bin, Calibration};

use crate::chart::{Chart, DataPoint, Figure, Series, XAxis, css_class};

/// A bin with less than this share of the images is mostly noise.
const LEAST_SHARE: f64 = 0.005;

pub struct Reliability {
    pub chart: Figure,
    /// Each line's style, and what it shows.
    pub keys: Vec<(String, String)>,
    pub advice: String,
}

fn points(bins: &[Bin]) -> Vec<DataPoint> {
    let all: u64 = bins.iter().map(|bin| bin.images).sum();
    let point = |bin: &Bin| {
        let [x, y] = [bin.confidence, bin.correct as f64].map(|sum| 100.0 * sum / bin.images as f64);
        DataPoint { x, y }
    };
    bins.iter().filter(|bin| bin.images as f64 >= LEAST_SHARE * all as f64).map(point).collect()
}

impl Reliability {
    pub fn new(run_index: usize, Calibration { bins, temperature, corrected_bins }: &Calibration) -> Option<Self> {
        let mut lines = vec![(bins, "as it is".to_owned())];
        lines.extend(temperature.map(|it| (corrected_bins, format!("at temperature {it:.2}"))));
        let series = (run_index..).zip(&lines).map(|(run_index, (bins, _))| Series {
            run_index,
            points: points(bins),
            crossing: None,
        });
        let chart = Chart {
            title: "Reliability: top-1 (%) by confidence".into(),
            x_axis: XAxis::Confidence,
            series: series.collect(),
            bands: Vec::new(),
            target: None,
            y_from_zero: true,
            decimals: 1,
        };
        let key = |(index, (bins, name)): (usize, &(&Vec<Bin>, String))| {
            (css_class(index), format!("{name}: ECE {:.2}%", Bin::error(bins)))
        };
        let advice = match temperature {
            Some(it) => format!(
                "Dividing the logits by {it:.2} gives the least loss on these images, and changes no prediction."
            ),
            None => "No temperature could be fitted.".into(),
        };
        Some(Self { chart: chart.lay_out()?, keys: (run_index..).zip(&lines).map(key).collect(), advice })
    }
}
