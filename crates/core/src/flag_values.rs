//! Gives clap the spellings of `config`'s choices.

use crate::config::{
    Augmentation, DeviceChoice, FloatType, Interpolation, Kernels, Metric, Optimizer, PhaseBoundary, RecipeName,
    Strategy, Tta, WeightSet,
};
use crate::run::clock::Clock;

#[macro_export]
macro_rules! impl_value_enum {
    ($($choice:ty),*) => {$(
        impl clap::ValueEnum for $choice {
            fn value_variants<'a>() -> &'a [Self] {
                <Self as $crate::config::Choice>::ALL
            }

            fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
                use $crate::config::Choice;
                Some(clap::builder::PossibleValue::new(Choice::name(*self)).aliases(self.aliases()))
            }
        }
    )*};
}

impl_value_enum!(
    Augmentation,
    Clock,
    DeviceChoice,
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
