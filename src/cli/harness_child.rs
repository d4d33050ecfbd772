//! What a command does for the benchmark harness that has started it.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use dawnwatch_core::run::tally::Tally;
use dawnwatch_eval::single::SingleCheckpoint;
use dawnwatch_models::device::Device;
use dawnwatch_train::scoring_device;

use super::flags::ChildFlags;
use super::modes::EvalArgs;
use super::status::SUCCESS;
use super::{settings, terminal};
use crate::benchmark::{ChildReport, counts};

/// Prints nothing unless the harness has started this command.
pub fn print_report(child: ChildFlags, report: ChildReport, tally: Option<&Tally>) {
    if child.is_in_a_benchmark() {
        terminal::print(&ChildReport { counts: tally.map(counts), ..report }.into_line());
    }
}

pub fn time_inference(args: &EvalArgs, checkpoint: &Path) -> Result<u8> {
    let settings = settings::for_evaluation(args, Vec::new())?;
    let device = scoring_device(&settings.hardware)?;
    let location = settings::locate(checkpoint)?;
    let checkpoint = SingleCheckpoint::open(&location, &settings)?;
    let (tally, seconds) = checkpoint.measure_latency(&device)?;
    print_report(args.child, ChildReport::on(&[device]).with_latencies(seconds), Some(&tally));
    Ok(SUCCESS)
}

/// Writes each validation image's label and pixels, in the form that `scripts/litert_scorer.py` reads.
pub fn print_inputs(args: &EvalArgs, checkpoint: &Path) -> Result<u8> {
    let settings = settings::for_evaluation(args, Vec::new())?;
    let location = settings::locate(checkpoint)?;
    let mut output = std::io::stdout().lock();
    let checkpoint = SingleCheckpoint::open(&location, &settings)?;
    checkpoint.for_each_input(&Device::CPU, |pixels, label| {
        let mut words = vec![(label as i32).to_le_bytes()];
        words.extend(pixels.iter().map(|value| value.to_le_bytes()));
        output.write_all(words.as_flattened()).context("the scorer has stopped reading")
    })?;
    output.flush()?;
    Ok(SUCCESS)
}
