//! `--mode benchmark`, and the part of the commands that it starts.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_storage as storage;

use super::arguments::Invocation;
use super::flags::Flags;
use super::signals::Stop;
use super::{FAILURE, MISSED, SUCCESS, Usage, cases, settings, terminal};
use crate::benchmark::{Answer, Baseline, Harness, Verdict, table};
use crate::compute::Compute;
use crate::eval;
use crate::run::score::Tally;
use crate::train::ranks;

const OUTPUT_VARIABLE: &str = "BENCHMARK_OUTPUT_DIR";

/// The variable comes first, as in Model Garden.
fn output_dir(flags: &Flags) -> PathBuf {
    let (given, set) =
        (&flags.evaluation.output_dir, std::env::var_os(OUTPUT_VARIABLE).filter(|value| !value.is_empty()));
    if given.is_some() && set.is_some() {
        log::warn!("{OUTPUT_VARIABLE} is set, so --output_dir is unused");
    }
    set.map(PathBuf::from).or(given.clone()).unwrap_or_else(|| std::env::temp_dir().join("dawnwatch-benchmarks"))
}

pub fn run(invocation @ Invocation { flags, .. }: &Invocation) -> Result<u8> {
    let cases = cases::chosen(invocation)?;
    if flags.benchmark.list {
        terminal::print(&table::catalogue(&cases));
        return Ok(SUCCESS);
    }
    ensure!(ranks::launched().is_none(), Usage("benchmarks run on one host; start this without mpirun or srun".into()));
    let read = |path: &Path| Baseline::read(&*storage::open(path)?, flags.benchmark.max_regression, &cases);
    let (baseline, stop) = (flags.benchmark.baseline.as_deref().map(read).transpose()?, Stop::on_signals()?);
    let harness = Harness {
        output_dir: output_dir(flags),
        trials: flags.benchmark.trials,
        baseline,
        stop: stop.requested(),
        relay: &terminal::relay,
    };
    let trials = harness.run(&cases)?;
    if !trials.is_empty() {
        log::info!("the summaries are in {}", harness.output_dir.display());
        terminal::print(&table::results(&trials));
    }
    let count = |is_it: fn(&Verdict) -> bool| trials.iter().filter(|trial| is_it(&trial.verdict)).count();
    if stop.requested().load(std::sync::atomic::Ordering::SeqCst) {
        log::info!("interrupted; the same command continues an accuracy benchmark where it stopped");
        Ok(stop.exit_status())
    } else if count(|verdict| matches!(verdict, Verdict::Crashed(_))) > 0 {
        Ok(FAILURE)
    } else if count(|verdict| matches!(verdict, Verdict::Missed(_))) > 0 {
        Ok(MISSED)
    } else if count(|verdict| *verdict == Verdict::Passed) > 0 {
        Ok(SUCCESS)
    } else {
        bail!("no benchmark could run here; the table gives the reasons")
    }
}

/// Prints nothing unless the harness has started this command.
pub fn answer(flags: &Flags, answer: Answer, tally: Option<&Tally>) {
    if flags.benchmark.for_benchmark.is_some() {
        let counts = tally.map(|tally| [tally.images, tally.top1_correct, tally.top5_correct]);
        terminal::print(&Answer { counts, ..answer }.into_line());
    }
}

pub fn time_inference(flags: &Flags, checkpoint: &Path) -> Result<u8> {
    let settings = settings::for_evaluation(flags, Vec::new())?;
    let compute = Compute::select(&settings.hardware)?;
    let (tally, seconds) = eval::single::time(&settings::locate(checkpoint)?, &settings, &compute)?;
    answer(flags, Answer::on(&[compute]).with_latencies(seconds), Some(&tally));
    Ok(SUCCESS)
}

/// In the form that `scripts/litert_scorer.py` reads.
pub fn print_inputs(flags: &Flags, checkpoint: &Path) -> Result<u8> {
    let (settings, mut output) = (settings::for_evaluation(flags, Vec::new())?, std::io::stdout().lock());
    eval::single::for_each_input(&settings::locate(checkpoint)?, &settings, |pixels, label| {
        let words = [(label as i32).to_le_bytes()].into_iter().chain(pixels.iter().map(|value| value.to_le_bytes()));
        output.write_all(words.collect::<Vec<_>>().as_flattened()).context("the scorer has stopped reading")
    })?;
    Ok(output.flush().map(|()| SUCCESS)?)
}
