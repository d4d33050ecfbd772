//! `--target`.

use std::fmt;
use std::str::FromStr;

use crate::metric::Metric;
use crate::unit::Unit;

/// A value to reach, or to get down to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub metric: Metric,
    pub value: f64,
}

impl Target {
    pub fn is_met_by(self, value: f64) -> bool {
        self.metric.badness(value) <= self.metric.badness(self.value)
    }

    /// `94%` or `0.3`.
    pub fn level(self) -> String {
        format!("{}{}", self.value, self.metric.unit().sign())
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const SIGNS: [char; 6] = ['=', ':', '>', '<', '≥', '≤'];
        let (name, number) = text.split_once(SIGNS).unwrap_or(("top1", text));
        let metric: Metric = name.parse()?;
        let (name, unit) = (metric.name(), metric.unit());
        let (wrong_signs, better) =
            if metric.is_lower_better() { (['>', '≥'], "lower") } else { (['<', '≤'], "higher") };
        if text.contains(wrong_signs) {
            return Err(format!("a {better} {metric} is better; write {name}=VALUE"));
        }
        let number = number.trim_start_matches(SIGNS).trim();
        let digits = number.strip_suffix(unit.sign()).unwrap_or(number).trim().replace(',', ".");
        let [lowest, highest] = unit.range();
        let value =
            digits.parse().ok().filter(|value| (lowest..=highest).contains(value)).ok_or_else(|| match unit {
                Unit::Percent => format!("write {name}=PERCENT, from 0 to 100, or another metric as in loss=0.3"),
                Unit::Correlation => format!("write {name}=NUMBER, from -1 to 1, as in {name}=0.8"),
                Unit::Loss => format!("write {name}=NUMBER, as in {name}=0.3"),
            })?;
        let looks_like_a_fraction = unit == Unit::Percent && value > 0.0 && value < 1.0 && !number.contains('%');
        if looks_like_a_fraction {
            let meant = f64::round(value * 1e6) / 1e4;
            return Err(format!("targets are percentages: write {meant}, or {value}% if that is meant"));
        }
        Ok(Self { metric, value })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {} {}", self.metric, if self.metric.is_lower_better() { '≤' } else { '≥' }, self.level())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_read_however_it_is_written() {
        for (texts, expected) in [
            (["top5=93.5", "Top5 >= 93,5 %", "top-5:93.5"], "top-5 ≥ 93.5%"),
            (["94", "accuracy=94", "top1>94%"], "top-1 ≥ 94%"),
            (["f1_macro=80", "macro-F1 ≥ 80", "macro_f1=80%"], "macro F1 ≥ 80%"),
            (["loss=0.3", "loss<=0,3", "Loss < .3"], "loss ≤ 0.3"),
            (["qwk=0.8", "kappa_quadratic=0.8", "quadratic kappa=0.80"], "quadratic kappa ≥ 0.8"),
        ] {
            assert_eq!(texts.map(|text| text.parse::<Target>().unwrap().to_string()), [expected; 3]);
        }
    }

    #[test]
    fn a_doubtful_one_is_refused_with_the_remedy() {
        for (text, remedy) in [
            ("auroc=0.94", "write 94,"),
            ("f1=80", "f1_macro, f1_weighted"),
            ("loss>=2", "a lower loss is better"),
            ("loss=30%", "loss=0.3"),
            ("mcc=80", "from -1 to 1"),
        ] {
            assert!(text.parse::<Target>().unwrap_err().contains(remedy), "{text}");
        }
        for text in ["top1=101", "top1=nan", "top1", "top1=-3", "loss=inf", ""] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }
}
