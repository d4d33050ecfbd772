//! What a run is judged by.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    #[default]
    Top1,
    Top5,
    Loss,
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Top1 => "top-1",
            Self::Top5 => "top-5",
            Self::Loss => "loss",
        })
    }
}

/// An accuracy to reach.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub metric: Metric,
    pub percent: f64,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, number) = text.split_once(['=', ':']).unwrap_or(("top1", text));
        let metric = <Metric as clap::ValueEnum>::from_str(name.trim_end_matches('>').trim(), true);
        let digits = number.trim().trim_end_matches('%').trim().replace(',', ".");
        let (Ok(metric @ (Metric::Top1 | Metric::Top5)), Ok(percent @ 0.0..=100.0)) = (metric, digits.parse::<f64>())
        else {
            return Err("write top1=PERCENT or top5=PERCENT, from 0 to 100, as in top1=94".into());
        };
        let looks_like_a_fraction = percent > 0.0 && percent < 1.0 && !number.contains('%');
        if looks_like_a_fraction {
            let meant = (percent * 1e6).round() / 1e4;
            return Err(format!("targets are percentages: write {meant}, or {percent}% if that is meant"));
        }
        Ok(Self { metric, percent })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ≥ {}%", self.metric, self.percent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_a_percentage_however_it_is_written() {
        for text in ["top5=93.5", "Top5 >= 93,5 %", "top5:93.5"] {
            assert_eq!(text.parse(), Ok(Target { metric: Metric::Top5, percent: 93.5 }), "{text}");
        }
        assert_eq!("94".parse(), Ok(Target { metric: Metric::Top1, percent: 94.0 }));
        assert!("top1=0.94".parse::<Target>().unwrap_err().contains("write 94,"));
        for text in ["loss=2", "top1=101", "top1=nan", "top1", "top1=-3", ""] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }
}
