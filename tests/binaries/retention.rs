//! `--keep_checkpoint_max`.

use crate::support::*;

const KEEP_ONE: &str = "--train_epochs 8 --keep_checkpoint_max 1";

#[test]
fn only_scored_checkpoints_go_and_never_the_best() {
    let scratch = Scratch::new();
    scratch.run(&format!("{TRAIN} {KEEP_ONE}")).ends(0).says("not scored yet");
    assert_eq!(scratch.steps("run").len(), 8);
    scratch.run(&format!("{EVALUATE} --eval_name other")).ends(0);
    scratch.run(&format!("{EVALUATE} --eval_command false")).ends(3);
    scratch.run(&format!("{TRAIN} {KEEP_ONE} --train_epochs 9")).ends(0);
    assert_eq!(scratch.steps("run").len(), 9);

    scratch.run(EVALUATE).ends(0);
    let best = (1..=9).rev().map(|epoch| 6 * epoch).max_by_key(|&step| scratch.score(step)["top1_correct"].as_u64());
    scratch.run(&format!("{TRAIN} {KEEP_ONE} --train_epochs 10")).ends(0);
    assert_eq!(scratch.steps("run"), Vec::from_iter(std::collections::BTreeSet::from([best.unwrap(), 54, 60])));
    scratch.run(EVALUATE).ends(0);
    assert_eq!(scratch.epochs().len(), 10);
}

#[test]
fn checkpoints_pruned_unscored_are_accounted_for_as_vanished() {
    let scratch = Scratch::new();
    scratch.run(&format!("{TRAIN} {KEEP_ONE} --prune_unscored")).ends(0);
    assert_eq!(scratch.steps("run"), [42, 48]);
    scratch.run(EVALUATE).ends(3).says("2 checkpoints scored, 6 vanished");
}
