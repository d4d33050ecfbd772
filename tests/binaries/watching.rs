//! The evaluator beside a trainer, with notifications and without.

use crate::support::*;

/// With notifications, no listing that they do not cause comes within a test's patience.
pub const WAYS: [&str; 2] = ["--poll_interval 10000", "--watch poll --poll_interval 0.02"];

#[test]
fn it_may_start_before_the_directory_exists() {
    for way in ["", WAYS[1]] {
        let scratch = Scratch::new();
        let mut evaluator = scratch.start(&format!("{EVALUATE} {way}"));
        evaluator.says("run does not exist");
        scratch.run(TRAIN).ends(0);
        evaluator.ends(0);
        assert_eq!(scratch.epochs(), ["1", "2", "3"]);
    }
}

#[test]
fn a_dead_trainer_is_reported_and_waited_for() {
    for way in WAYS {
        let scratch = Scratch::new();
        let mut trainer = scratch.start(&format!("{TRAIN} {ENDLESS}"));
        trainer.says("saved model.ckpt-12");
        let mut evaluator = scratch.start(&format!("{EVALUATE} {way}"));
        evaluator.says("waiting for the next checkpoint");
        drop(trainer);
        evaluator.says("it has died");
        scratch.run(TRAIN).ends(0);
        evaluator.ends(0);
        assert_eq!(scratch.epochs(), ["2", "3"]);
    }
}

#[test]
fn once_and_the_timeout_end_it_while_the_run_goes_on() {
    let scratch = Scratch::new();
    scratch.run(&format!("{EVALUATE} --once")).ends(1).says("nothing to score");
    scratch.run(&format!("{EVALUATE} --eval_timeout 0.1")).ends(4);
    let mut trainer = scratch.start(&format!("{TRAIN} {ENDLESS}"));
    trainer.says("saved model.ckpt-12");
    scratch.run(&format!("{EVALUATE} --eval_timeout 0.1 --start_delay_secs 0.1")).ends(4).says("--start_delay_secs");
    assert_eq!(scratch.run(&format!("{EVALUATE} --once")).ends(0).output().lines().count(), 2);
}

#[test]
fn a_second_evaluator_needs_outputs_of_its_own() {
    let scratch = Scratch::trained();
    scratch.remove("run/DONE");
    scratch.remove(&checkpoint(18));
    let mut first = scratch.start(EVALUATE);
    first.says("Waiting for it to resume");
    scratch.run(EVALUATE).ends(1).says(&format!("another evaluator (process {}", first.id()));
    scratch.run(&format!("{EVALUATE} --once --eval_name second")).ends(3);
    drop(first);
    scratch.run(&format!("{EVALUATE} --once")).ends(3);
}

#[test]
fn a_directory_reused_for_a_new_run_gets_a_new_table() {
    for way in WAYS {
        let scratch = Scratch::new();
        let mut trainer = scratch.start(&format!("{TRAIN} {ENDLESS}"));
        trainer.says("saved model.ckpt-12");
        let mut evaluator = scratch.start(&format!("{EVALUATE} {way}"));
        evaluator.says("waiting for the next checkpoint");
        let old_table = scratch.text("run/results.tsv");
        drop(trainer);
        scratch.remove(&checkpoint(12));
        scratch.run(&format!("{TRAIN} --seed 1 --train_batch_size 16")).ends(0).says("starting a run");
        evaluator.ends(0).says("a new run");
        assert_eq!(scratch.epochs(), ["1", "2", "3"]);
        assert_eq!(scratch.text(&format!("run/{}", scratch.names("run", "results.kept-")[0])), old_table);
    }
}
