//! What a run was trained with, as far as that tells it from the others in a sweep.
//!
//! Reports are passed on, so a secret is never kept, and a path only as its hash.

mod command;
mod kinds;
mod record;
#[cfg(test)]
mod tests;

pub use record::{Hyperparameters, Settings};
