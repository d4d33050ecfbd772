//! Time to accuracy: a trainer that only saves checkpoints, and an evaluator that scores every one.
//!
//! The product is the command and the files it writes. This library is its body, and offers nothing but [`main`].

mod benchmark;
mod cli;
#[cfg(test)]
mod faulty_storage;
mod python_sources;

pub use cli::main;
