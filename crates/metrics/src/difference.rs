//! How far one score lies above another, and whether chance explains that.

use statrs::distribution::{Binomial, ContinuousCDF, DiscreteCDF, StudentsT};

use crate::answers::Answers;
use crate::interval::Z;
use crate::metric::Metric;
use crate::sample::Sample;

const SIGNIFICANCE: f64 = 0.05;
/// A variance below this is only rounding.
const NO_VARIANCE: f64 = 1e-24;

/// The first less the second, in the metric's unit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Difference {
    pub value: f64,
    /// 95%.
    pub interval: [f64; 2],
    /// Two-sided.
    pub p: f64,
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn squared_deviations(values: &[f64]) -> f64 {
    let mean = mean(values);
    values.iter().map(|value| (value - mean).powi(2)).sum()
}

impl Difference {
    /// Of two checkpoints' answers on the same images, in the same order.
    pub fn of_answers(metric: Metric, first: &Answers, second: &Answers) -> Option<Self> {
        if let Some(rank) = [Metric::TOP1, Metric::TOP5].iter().position(|&it| it == metric) {
            let hits = first.predictions.iter().zip(&second.predictions).map(|(a, b)| [a, b].map(|it| it.hits()[rank]));
            let only = |which: [u64; 2]| hits.clone().filter(|&pair| pair == which).count() as u64;
            return Self::of_flips(only([1, 0]), only([0, 1]), first.predictions.len());
        }
        let [first, second] = [first, second].map(|answers| metric.with_each_image(&Sample::whole(answers)));
        let (first, second) = first.zip(second)?;
        // The jackknife, which for a mean over images is the paired t-test.
        let without_each = Vec::from_iter(first.without_each.iter().zip(&second.without_each).map(|(a, b)| a - b));
        let (count, factor) = (without_each.len() as f64, metric.unit().factor());
        let variance = squared_deviations(&without_each) * (count - 1.0) / count;
        Self::by_t(factor * (first.value - second.value), factor * factor * variance, count - 1.0)
    }

    /// McNemar's exact test, with Bonett and Price's interval, which stays sound when few images flip.
    fn of_flips(gained: u64, lost: u64, images: usize) -> Option<Self> {
        let p = 2.0 * Binomial::new(0.5, gained + lost).ok().filter(|_| images > 0)?.cdf(gained.min(lost));
        let count = images as f64 + 2.0;
        let [up, down] = [gained, lost].map(|flips| (flips as f64 + 1.0) / count);
        let margin = Z * ((up + down - (up - down).powi(2)) / count).sqrt();
        Some(Self {
            value: 100.0 * (gained as f64 - lost as f64) / images as f64,
            interval: [-margin, margin].map(|side| 100.0 * (up - down + side).clamp(-1.0, 1.0)),
            p: p.min(1.0),
        })
    }

    /// The paired t-test, of the differences on each fold.
    pub fn of_pairs(differences: &[f64]) -> Option<Self> {
        let count = differences.len() as f64;
        Self::by_t(mean(differences), squared_deviations(differences) / (count - 1.0) / count, count - 1.0)
    }

    /// Of two recipes' seeds, by the more cautious of Welch's and Student's tests. Welch's is too bold where one has
    /// very few seeds, and Student's where their spreads differ.
    pub fn of_seeds(first: &[f64], second: &[f64]) -> Option<Self> {
        let value = mean(first) - mean(second);
        let [(n1, s1), (n2, s2)] = [first, second].map(|values| (values.len() as f64, squared_deviations(values)));
        let student = Self::by_t(value, (s1 + s2) / (n1 + n2 - 2.0) * (1.0 / n1 + 1.0 / n2), n1 + n2 - 2.0)?;
        let (v1, v2) = (s1 / (n1 - 1.0) / n1, s2 / (n2 - 1.0) / n2);
        let welch = Self::by_t(value, v1 + v2, (v1 + v2).powi(2) / (v1 * v1 / (n1 - 1.0) + v2 * v2 / (n2 - 1.0)));
        Some(welch.filter(|welch| welch.p > student.p).unwrap_or(student))
    }

    /// `None` if nothing shows how far chance moves it.
    fn by_t(value: f64, variance: f64, degrees_of_freedom: f64) -> Option<Self> {
        let is_known = variance > NO_VARIANCE && variance.is_finite() && value.is_finite();
        let t = StudentsT::new(0.0, 1.0, degrees_of_freedom).ok().filter(|_| is_known)?;
        let margin = t.inverse_cdf(1.0 - SIGNIFICANCE / 2.0) * variance.sqrt();
        Some(Self { value, interval: [value - margin, value + margin], p: 2.0 * t.cdf(-value.abs() / variance.sqrt()) })
    }

    /// Whether the first is better beyond chance, where it was picked from so many `comparisons`.
    pub fn favours_first(&self, metric: Metric, comparisons: usize) -> bool {
        self.p * (comparisons as f64) < SIGNIFICANCE && self.interval.iter().all(|&end| metric.badness(end) < 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_flips_prove_nothing() {
        let is_clear = |gained, lost| Difference::of_flips(gained, lost, 300).unwrap().favours_first(Metric::TOP1, 1);
        assert_eq!([is_clear(0, 0), is_clear(5, 0), is_clear(6, 0), is_clear(0, 6)], [false, false, true, false]);
        let none = Difference::of_flips(0, 0, 300).unwrap();
        assert!(none.p == 1.0 && none.interval[0] < -0.5 && none.interval[1] > 0.5);
    }

    #[test]
    fn seeds_that_show_no_spread_give_no_test() {
        assert_eq!(Difference::of_seeds(&[90.0], &[80.0]), None);
        assert_eq!(Difference::of_seeds(&[90.1; 3], &[80.1; 3]), None);
        assert_eq!(Difference::of_pairs(&[1.0]), None);
    }
}
