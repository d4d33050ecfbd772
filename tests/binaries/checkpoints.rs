//! Checkpoints that are half written, damaged, late, gone or rewritten.

use crate::support::*;
use crate::watching::WAYS;

/// A run that looks as if it were still going: its last checkpoint is held back in `last`.
pub fn unfinished() -> Scratch {
    let scratch = Scratch::trained();
    scratch.rename(&checkpoint(18), "last");
    scratch.remove("run/DONE");
    scratch.remove("run/train/journal.jsonl");
    scratch
}

#[test]
fn one_still_being_copied_is_not_yet_and_holds_up_no_other() {
    for way in WAYS {
        let scratch = unfinished();
        let whole = scratch.bytes(&checkpoint(6));
        scratch.write(&checkpoint(6), &whole[..whole.len() / 2]);
        let mut evaluator = scratch.start(&format!("{EVALUATE} {way} --settle_secs 10000"));
        scratch.wait_for_status(12, "scored");
        assert!(!scratch.has("run/eval/scores/6.json"));
        scratch.write(&checkpoint(6), whole);
        scratch.rename("last", &checkpoint(18));
        evaluator.ends(0).says("not whole yet");
        assert_eq!(scratch.epochs(), ["1", "2", "3"]);
        assert!(scratch.names("run", "kept").is_empty());
    }
}

#[test]
fn one_that_stays_damaged_is_corrupt_until_it_is_replaced() {
    for way in WAYS {
        let scratch = unfinished();
        let whole = scratch.bytes(&checkpoint(6));
        let mut flipped = whole.clone();
        flipped[whole.len() - 9] ^= 1;
        scratch.write(&checkpoint(6), flipped);
        let mut evaluator = scratch.start(&format!("{EVALUATE} {way}"));
        scratch.wait_for_status(6, "corrupt");
        scratch.run(&format!("{EVALUATE} --once --eval_name other")).ends(3).says("fails its checksum");
        scratch.write(&checkpoint(6), whole);
        scratch.rename("last", &checkpoint(18));
        evaluator.ends(0);
        assert_eq!(scratch.epochs(), ["1", "2", "3"]);
    }
}

#[test]
fn one_deleted_before_its_turn_has_vanished_until_it_arrives_late() {
    let scratch = Scratch::trained();
    scratch.rename(&checkpoint(12), "away");
    scratch.run(EVALUATE).ends(3).says("vanished");
    assert_eq!(scratch.epochs(), ["1", "3"]);
    scratch.rename("away", &checkpoint(12));
    scratch.run(EVALUATE).ends(0);
    assert_eq!(scratch.epochs(), ["1", "2", "3"]);
    assert!(scratch.names("run", "kept").is_empty());
}

#[test]
fn a_step_rewritten_after_a_rollback_replaces_its_row() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    let before = [12, 18].map(|step| scratch.score(step));
    scratch.remove(&checkpoint(18));
    scratch.run(&format!("{TRAIN} --phases 0:8,2:10")).ends(0);
    scratch.run(EVALUATE).ends(0);
    assert_eq!(scratch.epochs(), ["1", "2", "3"]);
    assert!(scratch.score(12) == before[0] && scratch.score(18)["weights"] != before[1]["weights"]);
    assert_eq!(scratch.score(18)["image_size"], 10);
}

#[test]
fn another_runs_checkpoint_gets_no_row() {
    let scratch = Scratch::trained();
    scratch.run(&format!("{TRAIN} --model_dir other --seed 1")).ends(0);
    scratch.rename("other/model.ckpt-12.safetensors", &checkpoint(12));
    scratch.run(EVALUATE).ends(3).says("another run");
    assert_eq!(scratch.epochs(), ["1", "3"]);
}
