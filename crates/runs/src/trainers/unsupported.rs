//! What a run records and we cannot follow. No guess takes its place: the run is refused, unless flags set it aside.

use anyhow::Result;

/// What a flag can set in the place of the record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    Size,
    Crop,
    Interpolation,
    Normalization,
    Classes,
    Weights,
    Tta,
}

#[derive(Clone, Debug)]
pub struct Obstacle {
    /// The trainer's own word for it, where that is recorded, and why it cannot be followed.
    pub cause: String,
    /// It does not matter once flags give all of these. If there are none, no flag can set it aside.
    pub settings: Vec<Setting>,
}

#[derive(Clone, Debug, Default)]
pub struct Unsupported(pub Vec<Obstacle>);

impl Unsupported {
    pub fn add(&mut self, cause: impl Into<String>, settings: &[Setting]) {
        self.0.push(Obstacle { cause: cause.into(), settings: settings.into() });
    }

    /// The value that `place` gives a setting, if it can be followed.
    pub fn follow<T>(&mut self, setting: Setting, place: &str, value: Result<Option<T>>) -> Option<T> {
        value.map_err(|error| self.add(format!("{place}: {error:#}"), &[setting])).ok().flatten()
    }
}
