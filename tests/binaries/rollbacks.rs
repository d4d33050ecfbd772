//! A trainer that goes back to an earlier step, and one whose checkpoints cannot be read.

use crate::other_trainers::{FOREIGN, TABLE, always_answering, write_at};
use crate::support::*;

/// Steps 10 to 40. Only ants are scored, and the checkpoints from step 30 on answer that.
fn scored_run() -> (Scratch, String) {
    let scratch = Scratch::new();
    for class in ["bee", "cat"] {
        scratch.remove(&format!("data/val/{class}"));
    }
    write_at(&scratch, "START", "1600000000", 0);
    for step in [10, 20, 30, 40] {
        save(&scratch, step, usize::from(step < 30), 36 * step);
    }
    let evaluate = format!("{FOREIGN} --steps_per_epoch 10 --once");
    scratch.run(&evaluate).ends(0);
    (scratch, evaluate)
}

fn save(scratch: &Scratch, step: u64, class: usize, seconds: u64) {
    write_at(scratch, &format!("model.ckpt-{step}.safetensors"), always_answering(class, seconds), seconds);
}

#[test]
fn nothing_rests_on_abandoned_rows() {
    for deleted in [&[20, 30, 40][..], &[]] {
        let (scratch, evaluate) = scored_run();
        let report = || scratch.run("evaluator --mode report theirs --target top1=90").output();
        assert!(report().contains("reached at epoch 3"), "{}", report());
        let before = scratch.text(TABLE);
        for step in deleted {
            scratch.remove(&format!("theirs/model.ckpt-{step}.safetensors"));
        }
        save(&scratch, 20, 2, 1800);
        write_at(&scratch, "DONE", "", 1801);
        scratch.run(&evaluate).ends(0).says("the abandoned rows are set aside: 2 rows from epoch 3 on");
        assert_eq!([scratch.column(TABLE, 0), scratch.column(TABLE, 1)], [["1", "2"], ["0.100000", "0.500000"]]);
        assert_eq!(scratch.text(&format!("theirs/{}", scratch.names("theirs", "results.kept")[0])), before);
        assert!(!report().contains("reached at") && report().contains("2 abandoned"), "{}", report());
        for export in ["best", "final"] {
            assert!(scratch.json(&format!("theirs/export/{export}/metrics.json"))["step"].as_u64() < Some(30));
        }
        scratch.run(&format!("{evaluate} --target top1=90 --stop_at_target")).says("was missed");
        assert!(!scratch.has("theirs/STOP"));
    }
}

#[test]
fn a_checkpoint_that_is_copied_again_or_mended_is_no_rollback() {
    let (scratch, evaluate) = scored_run();
    let before = scratch.text(TABLE);
    let whole = scratch.bytes("theirs/model.ckpt-20.safetensors");
    for (content, seconds) in [(&whole[..], 2000), (&whole[..100], 2100), (&whole[..], 2200)] {
        write_at(&scratch, "model.ckpt-20.safetensors", content, seconds);
        assert!(!scratch.run(&evaluate).log().contains("abandoned"));
        assert_eq!(scratch.text(TABLE), before);
    }
}

#[test]
fn our_trainer_abandons_rows_when_it_resumes_from_an_earlier_checkpoint() {
    let scratch = Scratch::new();
    let train = format!("{TRAIN} --mode train_and_eval --phases 0:8");
    scratch.run(&train).ends(0);
    scratch.remove(&checkpoint(18));
    scratch.run(&format!("{train} --train_steps 14")).ends(0).says("resuming from step 12");
    assert_eq!((scratch.epochs().len(), &scratch.score(18)["status"]), (3, &"abandoned".into()));
    scratch.run(&train).ends(0);
    assert_eq!((scratch.epochs().len(), &scratch.score(18)["status"]), (4, &"scored".into()));
    assert!(scratch.column("run/results.tsv", 1).is_sorted());
}

fn cut_a_byte(scratch: &Scratch, step: u64) -> Vec<u8> {
    let mut bytes = scratch.bytes(&checkpoint(step));
    bytes.pop();
    scratch.write(&checkpoint(step), &bytes);
    bytes
}

#[test]
fn a_trainer_that_can_read_no_checkpoint_sets_the_run_aside_whole() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    let table = scratch.text("run/results.tsv");
    let damaged = [6, 12, 18].map(|step| (step, cut_a_byte(&scratch, step)));
    scratch.run(TRAIN).ends(0).says("training starts from nothing");
    let kept = format!("run/{}", scratch.names("run", "run.kept")[0]);
    for (step, bytes) in damaged {
        assert!(scratch.bytes(&format!("{kept}/model.ckpt-{step}.safetensors")) == bytes);
    }
    assert_eq!(scratch.text(&format!("{kept}/results.tsv")), table);
    assert!(scratch.run(&format!("evaluator --mode report {kept}")).ends(0).output().contains("3 scored"));
    assert!(!scratch.has("run/results.tsv"));
    scratch.run(EVALUATE).ends(0).says("3 checkpoints scored");
}

#[test]
fn one_checkpoint_that_cannot_be_read_is_not_overwritten_either() {
    let scratch = Scratch::trained();
    let damaged = cut_a_byte(&scratch, 18);
    scratch.run(TRAIN).ends(0).says("resuming from step 12");
    let kept = &scratch.names("run", "damaged.kept")[0];
    assert!(scratch.bytes(&format!("run/{kept}/model.ckpt-18.safetensors")) == damaged);
}
