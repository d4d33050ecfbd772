//! `dawnwatch benchmark`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use dawnwatch_storage as storage;
use dawnwatch_train::ranks;

use super::command_line::CommandLine;
use super::flags::HarnessFlags;
use super::modes::BenchmarkArgs;
use super::signals::Stop;
use super::status::{FAILURE, MISSED, SUCCESS, Usage};
use super::{benchmark_cases, terminal};
use crate::benchmark::{Baseline, Case, Harness, TrialResult, Verdict, table};

const OUTPUT_VARIABLE: &str = "BENCHMARK_OUTPUT_DIR";

pub fn run(args: &BenchmarkArgs, line: &CommandLine) -> Result<u8> {
    let cases = benchmark_cases::choose(args, line)?;
    if args.harness.list {
        terminal::print(&table::catalogue(&cases));
        return Ok(SUCCESS);
    }
    ensure!(ranks::launched().is_none(), Usage("benchmarks run on one host; start this without mpirun or srun".into()));
    let baseline = read_baseline(&args.harness, &cases)?;
    let stop = Stop::on_signals()?;
    let harness = Harness {
        output_dir: output_dir(&args.harness),
        trials: args.harness.trials,
        baseline,
        stop: &stop.requested,
        relay: &terminal::relay,
    };
    let trials = harness.run(&cases)?;
    if !trials.is_empty() {
        log::info!("the summaries are in {}", harness.output_dir.display());
        terminal::print(&table::results(&trials));
    }
    if stop.is_requested() {
        log::info!("interrupted; the same command continues an accuracy benchmark where it stopped");
        return Ok(stop.exit_status());
    }
    exit_status(&trials)
}

fn read_baseline(flags: &HarnessFlags, cases: &[Case]) -> Result<Option<Baseline>> {
    let Some(path) = &flags.baseline else { return Ok(None) };
    let folder = storage::open(path)?;
    Ok(Some(Baseline::read(&*folder, flags.max_regression, cases)?))
}

/// The variable comes first, as in Model Garden.
fn output_dir(flags: &HarnessFlags) -> PathBuf {
    let given = &flags.output_dir;
    let Some(variable) = std::env::var_os(OUTPUT_VARIABLE).filter(|value| !value.is_empty()) else {
        return given.clone().unwrap_or_else(|| std::env::temp_dir().join("dawnwatch-benchmarks"));
    };
    if given.is_some() {
        log::warn!("{OUTPUT_VARIABLE} is set, so --output_dir is unused");
    }
    variable.into()
}

/// That of the worst verdict.
fn exit_status(trials: &[TrialResult]) -> Result<u8> {
    if trials.iter().any(|trial| matches!(trial.verdict, Verdict::Crashed(_))) {
        Ok(FAILURE)
    } else if trials.iter().any(|trial| matches!(trial.verdict, Verdict::Missed(_))) {
        Ok(MISSED)
    } else if trials.iter().any(|trial| trial.verdict == Verdict::Passed) {
        Ok(SUCCESS)
    } else {
        bail!("no benchmark could run here; the table gives the reasons")
    }
}
