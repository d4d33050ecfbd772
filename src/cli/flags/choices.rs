//! Gives clap the spellings of `config`'s choices.

use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::benchmark::ExecutionMode;
use crate::config::{
    Augmentation, Choice, DeviceChoice, FloatType, Interpolation, Kernels, Metric, Optimizer, PhaseBoundary,
    RecipeName, Strategy, Tta, WeightSet,
};
use crate::run::clock::Clock;

macro_rules! impl_value_enum {
    ($($choice:ty),*) => {$(
        impl ValueEnum for $choice {
            fn value_variants<'a>() -> &'a [Self] {
                Self::ALL
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                Some(PossibleValue::new(Choice::name(*self)).aliases(self.aliases()))
            }
        }
    )*};
}

impl_value_enum!(
    Augmentation,
    Clock,
    DeviceChoice,
    ExecutionMode,
    FloatType,
    Interpolation,
    Kernels,
    Metric,
    Optimizer,
    PhaseBoundary,
    RecipeName,
    Strategy,
    Tta,
    WeightSet
);
