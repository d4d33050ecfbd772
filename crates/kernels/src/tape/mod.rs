//! A training step's units, recorded for the backward pass.
//!
//! The tape keeps what each batch norm is given, and few of the units' outputs. Whoever reads an output computes it, a
//! slab at a time, so that it is in cache. Likewise, the unit that completes a gradient takes it back through the
//! nonlinearity that it belongs to.

mod backward;
mod forward;
mod records;

pub use records::{Activation, LARGE_OUTPUT, Parameters, Tape, Unit, UnitOutput};
