//! Time to accuracy: a trainer that only saves checkpoints, and an evaluator that scores every one.
//!
//! The product is the commands and the files they write. This library is their shared body,
//! and offers nothing but their entry points.

mod benchmark;
mod cli;
#[cfg(test)]
mod faulty_storage;
mod python_worker;

use std::process::ExitCode;

/// Runs the `trainer` command with this process's arguments.
pub fn trainer() -> ExitCode {
    cli::main(cli::Program::Trainer)
}

/// Runs the `evaluator` command with this process's arguments.
pub fn evaluator() -> ExitCode {
    cli::main(cli::Program::Evaluator)
}

/// Runs the `dawnwatch` command with this process's arguments.
pub fn dawnwatch() -> ExitCode {
    cli::main(cli::Program::Dawnwatch)
}
