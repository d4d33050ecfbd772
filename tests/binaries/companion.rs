//! `--mode train_and_eval`.

use rustix::process::Signal;

use crate::support::*;

fn both(flags: &str) -> String {
    format!("{TRAIN} --mode train_and_eval {flags}")
}

/// The evaluator's process id, as its lock gives it.
fn evaluator_id(scratch: &Scratch) -> u32 {
    let id = || scratch.text("run/.eval.lock").split(' ').nth(1)?.parse().ok();
    wait_until("the evaluator holds its lock", || id().is_some());
    id().unwrap()
}

fn evaluator_is_gone(scratch: &Scratch) -> bool {
    std::fs::File::open(scratch.path("run/.eval.lock")).unwrap().try_lock().is_ok()
}

#[test]
fn the_demo_learns_in_three_phases_and_ends_with_its_table() {
    let scratch = Scratch::new();
    let mut demo = scratch.run("trainer --mode train_and_eval --device cpu");
    demo.ends(0).says("synthetic").says("training at 16").says("training at 24").says("training at 32");
    let table = format!("runs/{}/results.tsv", scratch.names("runs", "demo-")[0]);
    assert_eq!(demo.output(), scratch.text(&table));
    let top1: Vec<f64> = scratch.column(&table, 2).iter().map(|cell| cell.parse().unwrap()).collect();
    assert!(top1[top1.len() - 1] > 90f64.max(top1[0] + 10.0), "{top1:?}");
}

#[test]
fn an_evaluators_crash_stops_no_training_and_costs_no_row() {
    let scratch = Scratch::new();
    let mut trainer = scratch.start(&both("--train_epochs 60 --save_checkpoints_steps 60"));
    trainer.says("saved model.ckpt-12").signal(Signal::STOP);
    send(evaluator_id(&scratch), Signal::KILL);
    trainer.signal(Signal::CONT);
    trainer.ends(0).says("starting the evaluator again");
    assert_eq!(scratch.epochs(), ["2", "10", "20", "30", "40", "50", "60"]);
}

#[test]
fn no_evaluator_outlives_its_trainer() {
    for (signal, status) in [(Signal::KILL, None), (Signal::TERM, Some(143))] {
        let scratch = Scratch::new();
        let mut trainer = scratch.start(&both(ENDLESS));
        assert_ne!(evaluator_id(&scratch), trainer.id());
        trainer.signal(signal);
        assert_eq!(trainer.wait(), status);
        wait_until("the evaluator is gone", || evaluator_is_gone(&scratch));
    }
}

#[test]
fn a_failed_trainer_ends_both_with_status_1() {
    let scratch = Scratch::new();
    scratch.run(&both("--base_learning_rate 1e9 --lr_schedule 1e9:0")).ends(1).says("diverged");
    assert!(evaluator_is_gone(&scratch));
}
