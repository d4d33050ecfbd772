//! From the command line to an exit status: read the words, choose the mode, and call that mode's function with its
//! own struct of arguments.

mod argv;
mod benchmark;
mod benchmark_cases;
mod binding;
mod command_line;
mod companion;
mod config_file;
mod evaluate;
mod export;
#[cfg(test)]
mod failing_storage_tests;
mod files;
mod flags;
mod given_flags;
mod harness_child;
mod help;
mod logging;
mod mode;
mod parser;
mod priority;
mod program;
mod report;
mod settings;
mod signals;
mod status;
mod terminal;
mod train;

use std::process::ExitCode;

use anyhow::Result;

pub use program::Program;

use dawnwatch_core::config::Unsupported;
use dawnwatch_train::ranks;

use crate::benchmark::{ChildTask, EXIT_UNSUPPORTED};
use command_line::CommandLine;
use mode::Mode;
use program::Invocation;
use status::{BAD_USAGE, FAILURE, SUCCESS, Usage};

pub fn main(program: Program) -> ExitCode {
    terminal::set_log_name(program.name());
    logging::install();
    let status = match read_command_line(program) {
        Ok(Some(line)) => run(&line).unwrap_or_else(|error| report_error(&error, Some(&line))),
        Ok(None) => SUCCESS,
        Err(error) => report_error(&error, None),
    };
    terminal::clear_progress();
    ExitCode::from(status)
}

/// `None` if there is no mode to run.
fn read_command_line(program: Program) -> Result<Option<CommandLine>> {
    let Invocation::Mode(program, mode, words) = program.read(std::env::args_os().skip(1).collect())? else {
        return Ok(None);
    };
    terminal::set_log_name(mode.log_name());
    CommandLine::parse(program, mode, words).map(Some)
}

fn run(line: &CommandLine) -> Result<u8> {
    line.warn_of_unused_flags();
    if matches!(line.mode, Mode::Train | Mode::TrainAndEval | Mode::Eval) && !line.child.supervised {
        binding::warn_of_idle_cores();
    }
    signals::survive_file_size_limit()?;
    if matches!(line.child.for_benchmark, Some(ChildTask::Usual | ChildTask::Latency)) {
        companion::end_with_parent();
    }
    match line.mode {
        Mode::Train => train::run(&line.args()?),
        Mode::TrainAndEval => train::run_with_evaluator(&line.args()?, line),
        Mode::Eval => evaluate::run(&line.args()?, line),
        Mode::Report => report::run(&line.args()?),
        Mode::Export => export::run(&line.args()?),
        Mode::Benchmark => benchmark::run(&line.args()?, line),
    }
}

/// Prints the error, or the help that clap gives as one, and returns the exit status.
fn report_error(error: &anyhow::Error, line: Option<&CommandLine>) -> u8 {
    terminal::clear_progress();
    if let Some(help_or_error) = error.downcast_ref::<clap::Error>() {
        let _closed_pipe = help_or_error.print();
        return if help_or_error.use_stderr() { BAD_USAGE } else { SUCCESS };
    }
    log::error!("{error:#}");
    let is_in_a_benchmark = line.is_some_and(|line| line.child.is_in_a_benchmark());
    let status = if error.is::<Usage>() {
        BAD_USAGE
    } else if error.is::<Unsupported>() && is_in_a_benchmark {
        EXIT_UNSUPPORTED
    } else {
        FAILURE
    };
    ranks::abort(status);
    status
}
