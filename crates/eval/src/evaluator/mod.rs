//! The evaluator, for as long as a directory holds one run. It passes each stage what it needs from the others.
//!
//! Each of these calls only those after it: `main_loop`, `recording`, `outputs`, `catching_up` and `stages`.

mod catching_up;
mod main_loop;
mod outputs;
mod recording;
mod stages;

pub use main_loop::Ended;
pub use stages::{EvalIo, Evaluator};
