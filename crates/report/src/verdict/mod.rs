//! Which run is better, as far as chance cannot explain it.

mod judging;
mod pair;
mod sentences;

pub use judging::{Finding, Recipe, Verdict};
pub use pair::Pair;
