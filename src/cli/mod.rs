//! From the command line to an exit status: parse the words, and call the mode's function with its own arguments.

mod audit;
mod benchmark;
mod benchmark_cases;
mod child_evaluator;
mod command_line;
mod config_file;
mod cpu_binding;
mod evaluate;
mod export;
mod export_source;
#[cfg(test)]
mod failing_storage_tests;
mod flags;
mod given_flags;
mod harness_child;
mod logging;
mod modes;
mod output_file;
mod priority;
mod report;
mod row_printer;
mod run;
mod settings;
mod signals;
mod status;
mod terminal;
mod tpu_script;
mod train;

use std::io::{stdin, stdout};
use std::process::ExitCode;

use anyhow::Result;
use clap_complete::Shell;
use dawnwatch_core::config::Unsupported;
use dawnwatch_train::ranks;

use crate::benchmark::{ChildTask, EXIT_UNSUPPORTED};
use command_line::CommandLine;
use modes::{Mode, PROGRAM};
use status::{BAD_USAGE, FAILURE, SUCCESS, Usage};

/// Runs the command with this process's arguments.
pub fn main() -> ExitCode {
    terminal::set_log_name(PROGRAM);
    logging::install();
    let _however_it_returns = signals::WindUp;
    let status = match tpu_script::translate(command_line::words()).and_then(CommandLine::parse) {
        Ok(line) => run(&line).unwrap_or_else(|error| report_error(&error, line.mode.child().is_in_a_benchmark())),
        Err(error) => report_error(&error, false),
    };
    terminal::clear_progress();
    ExitCode::from(status)
}

fn run(line: &CommandLine) -> Result<u8> {
    terminal::set_log_name(line.mode.log_name());
    let child = line.mode.child();
    if matches!(line.mode, Mode::Train(_) | Mode::TrainAndEval(_) | Mode::Eval(_)) && !child.supervised {
        cpu_binding::warn_of_idle_cores();
    }
    if let Mode::Eval(args) = &line.mode {
        evaluate::set_priority(args);
    }
    signals::survive_file_size_limit()?;
    if matches!(line.mode, Mode::Eval(_) | Mode::Audit(_) | Mode::Export(_)) {
        signals::wind_up_on_signals()?;
    }
    if matches!(child.for_benchmark, Some(ChildTask::Usual | ChildTask::Latency)) {
        child_evaluator::end_with_parent();
    }
    match &line.mode {
        Mode::Run(args) => run::run(args, &line.flags()),
        Mode::Store => dawnwatch_watcher::serve_run(stdin().lock(), stdout()).map(|()| SUCCESS),
        Mode::Train(args) => train::run(args),
        Mode::TrainAndEval(args) => train::run_with_evaluator(args, &line.flags()),
        Mode::Eval(args) => evaluate::run(args, &line.flags()),
        Mode::Report(args) => report::run(args),
        Mode::Audit(args) => audit::run(args, &line.flags()),
        Mode::Export(args) => export::run(args, &line.flags()),
        Mode::Benchmark(args) => benchmark::run(args, line),
        Mode::Completions { shell } => Ok(print_completions(*shell)),
    }
}

fn print_completions(shell: Shell) -> u8 {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut modes::command(), PROGRAM, &mut script);
    terminal::print(&String::from_utf8_lossy(&script));
    SUCCESS
}

/// Prints the error, or the help that clap gives as one, and returns the exit status.
fn report_error(error: &anyhow::Error, is_in_a_benchmark: bool) -> u8 {
    terminal::clear_progress();
    if let Some(help_or_error) = error.downcast_ref::<clap::Error>() {
        let _closed_pipe = help_or_error.print();
        return if help_or_error.use_stderr() { BAD_USAGE } else { SUCCESS };
    }
    log::error!("{error:#}");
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
