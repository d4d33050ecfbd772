//! A whole run on storage that fails at each of its writes in turn.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use clap::Args;
use dawnwatch_eval::{self as eval, Outcome};
use dawnwatch_models::builtin::NamedTensors;
use dawnwatch_models::checkpoint::native;
use dawnwatch_storage::StorageHandle;
use dawnwatch_train::ranks::Ranks;
use dawnwatch_train::{Plan, Trainer};

use super::{config_file, settings};
use crate::faulty_storage::Faulty;

fn storage(path: &Path) -> StorageHandle {
    dawnwatch_storage::open(path).unwrap()
}

fn args<ModeArgs: Args>(steps: u64) -> ModeArgs {
    let file = format!(
        "train_steps={steps} train_batch_size=4 phases='0:8' lr_schedule='1:0' save_checkpoints_steps=1 \
         keep_checkpoint_max=1 once=true eval_batch_size=20 eval_steps=1 settle_secs=0 poll_interval=0.01 device='cpu'"
    );
    let table = file.replace(' ', "\n").parse().unwrap();
    config_file::flags(&config_file::entries(&table)).unwrap().parse().unwrap()
}

fn train(model_dir: &StorageHandle, steps: u64) -> Result<()> {
    let plan = Plan::new(settings::for_training(&args(steps), None, Ranks::ALONE)?)?;
    Trainer::start(plan, model_dir.clone())?.run(&false.into(), &drop)?;
    Ok(())
}

fn evaluate(model_dir: &StorageHandle) -> Result<Outcome> {
    let settings = &settings::for_evaluation(&args(1), Vec::new())?;
    eval::run(
        eval::EvalIo { model_dir, output_dir: model_dir, on_row: &drop, on_progress: &drop },
        settings,
        &dawnwatch_models::device::Device::CPU,
    )
}

/// A run, its scores, an extension that prunes, and its scores.
fn run_stage(model_dir: &StorageHandle, stage: usize) -> Result<()> {
    match stage {
        0 => train(model_dir, 3)?,
        2 => train(model_dir, 5)?,
        _ => assert_eq!(evaluate(model_dir)?, Outcome::Finished),
    }
    Ok(())
}

/// Runs the stages from `first` on. The error is the stage that failed.
fn run_stages(model_dir: StorageHandle, first: usize) -> Result<(), usize> {
    for stage in first..4 {
        if let Err(error) = run_stage(&model_dir, stage) {
            assert!(format!("{error:#}").contains("injected"), "{error:#}");
            return Err(stage);
        }
    }
    Ok(())
}

/// The last weights, and the table without its hours.
fn outcome(folder: &Path) -> (NamedTensors, Vec<String>) {
    let weights = native::decode(&std::fs::read(folder.join("model.ckpt-5.safetensors")).unwrap()).unwrap().0;
    let table = std::fs::read_to_string(folder.join("results.partial.tsv")).unwrap();
    let cells = table.split(['\t', '\n']).enumerate().filter(|(index, _)| index % 4 != 1);
    (weights, cells.map(|(_, cell)| cell.to_owned()).collect())
}

#[test]
fn a_failure_at_any_write_changes_no_weight_and_costs_no_row() {
    let straight = tempfile::tempdir().unwrap();
    run_stages(storage(straight.path()), 0).unwrap();
    let expected = outcome(straight.path());
    assert_eq!(expected.1.len(), 6 * 3 + 1);
    for write in 0.. {
        let folder = tempfile::tempdir().unwrap();
        let faulty = Faulty::new(folder.path(), write);
        let Err(stage) = run_stages(faulty.clone(), 0) else {
            assert!(write > 30 && !faulty.has_failed(), "write {write} failed unnoticed");
            return;
        };
        run_stages(storage(folder.path()), stage).unwrap();
        assert!(outcome(folder.path()) == expected, "write {write}");
    }
}

#[test]
fn a_failed_listing_is_not_an_empty_directory() {
    let folder = tempfile::tempdir().unwrap();
    train(&storage(folder.path()), 2).unwrap();
    let faulty = Faulty::new(folder.path(), usize::MAX);
    faulty.fail_listings.store(true, SeqCst);
    assert!(evaluate(&(faulty as StorageHandle)).unwrap_err().to_string().contains("injected listing failure"));
    assert!(!folder.path().join("eval").exists());
}
