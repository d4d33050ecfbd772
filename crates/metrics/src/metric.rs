//! One of the list's metrics, as flags, files and reports use it.

use std::fmt;
use std::str::FromStr;

use clap::builder::PossibleValue;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use crate::interval::{Estimate, Measured};
use crate::label::Problem;
use crate::list::{Definition, LIST};
use crate::sample::Sample;
use crate::unit::Unit;

/// A place in the list.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Metric(pub(crate) usize);

/// A name without its case and punctuation.
fn key(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase()).collect()
}

impl Metric {
    pub const ALL: [Self; LIST.len()] = {
        let (mut all, mut place) = ([Self(0); LIST.len()], 0);
        while place < LIST.len() {
            (all[place], place) = (Self(place), place + 1);
        }
        all
    };
    pub const LOSS: Self = Self::called("loss");
    pub const TOP1: Self = Self::called("top1");
    pub const TOP5: Self = Self::called("top5");
    pub const BALANCED_ACCURACY: Self = Self::called("balanced_accuracy");
    pub const AUROC: Self = Self::called("auroc");
    pub const MAP: Self = Self::called("map");
    pub const F1_MICRO: Self = Self::called("f1_micro");
    /// All that counts of hits give, as from `--eval_command` or an earlier release.
    pub const WITHOUT_LOGITS: [Self; 3] = [Self::TOP1, Self::TOP5, Self::LOSS];

    const fn called(name: &str) -> Self {
        let mut place = 0;
        while !LIST[place].name.eq_ignore_ascii_case(name) {
            place += 1;
        }
        Self(place)
    }

    /// Those that a run has.
    pub fn of(problem: Problem) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |metric| metric.suits(problem))
    }

    /// The two of `results.tsv`. A run is judged by the first unless a flag names another.
    pub fn headline(problem: Problem) -> [Self; 2] {
        match problem {
            Problem::SingleLabel => [Self::TOP1, Self::TOP5],
            Problem::MultiLabel => [Self::MAP, Self::F1_MICRO],
        }
    }

    fn definition(self) -> &'static Definition {
        &LIST[self.0]
    }

    pub fn name(self) -> &'static str {
        self.definition().name
    }

    pub fn unit(self) -> Unit {
        self.definition().unit
    }

    pub fn is_lower_better(self) -> bool {
        self.definition().is_lower_better
    }

    pub fn suits(self, problem: Problem) -> bool {
        self.definition().problems.contains(&problem)
    }

    /// The value with a sign that makes sorting put the best first.
    pub fn badness(self, value: f64) -> f64 {
        if self.is_lower_better() { value } else { -value }
    }

    /// `94.06%` or `0.2113`.
    pub fn show(self, value: f64) -> String {
        format!("{value:.*}{}", self.unit().decimals(), self.unit().sign())
    }

    /// `None` if it is undefined on these images.
    pub fn measure(self, sample: &Sample) -> Option<Estimate> {
        Some(self.with_each_image(sample)?.estimate(self.unit()))
    }

    pub(crate) fn with_each_image(self, sample: &Sample) -> Option<Measured> {
        let is_possible = self.suits(sample.answers.problem()) && !sample.rows.is_empty();
        is_possible.then(|| (self.definition().measure)(sample))?
    }

    /// As in `top1, top5`.
    pub fn names(metrics: impl IntoIterator<Item = Self>) -> String {
        Vec::from_iter(metrics.into_iter().map(Self::name)).join(", ")
    }
}

/// By its name, its title or an alias, in any case and with any punctuation.
impl FromStr for Metric {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wanted = key(text);
        let is_it = |it: &Definition| [it.name, it.title].iter().chain(it.aliases).any(|name| key(name) == wanted);
        let unknown = || format!("`{}` is no metric; choose one of {}", text.trim(), Self::names(Self::ALL));
        LIST.iter().position(is_it).map(Self).ok_or_else(unknown)
    }
}

impl clap::ValueEnum for Metric {
    fn value_variants<'a>() -> &'a [Self] {
        &Self::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let Definition { name, title, aliases, .. } = self.definition();
        let spellings =
            [name, title].into_iter().flat_map(|it| ["_", "-", " "].map(|gap| it.replace(['_', '-', ' '], gap)));
        Some(PossibleValue::new(*name).aliases(aliases.iter().copied()).aliases(spellings))
    }
}

/// Its title.
impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.definition().title)
    }
}

impl fmt::Debug for Metric {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Serialize for Metric {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Metric {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(Error::custom)
    }
}
