//! `--average`. `tests/outside` compares it with PyTorch's.

use rustix::process::Signal;

use crate::other_trainers::{FOREIGN, TABLE, always_answering, write_at};
use crate::support::*;

const AVERAGES: &str = "theirs/results_average.tsv";

/// Only ants are scored, so the loss shows the logits, which are the last layer's bias.
fn with_ants() -> (Scratch, String) {
    let scratch = Scratch::new();
    ["bee", "cat"].into_iter().for_each(|class| scratch.remove(&format!("data/val/{class}")));
    (scratch, format!("{FOREIGN} --steps_per_epoch 10 --average"))
}

fn members(scratch: &Scratch, file: &str) -> Vec<u64> {
    let averaged = scratch.json(file)["averaged"].as_array().cloned().unwrap_or_default();
    averaged.iter().map(|member| member["step"].as_u64().unwrap()).collect()
}

#[track_caller]
fn assert_logits(scratch: &Scratch, step: u64, logits: [f64; 3]) {
    let loss = scratch.json(&format!("theirs/eval_average/scores/{step}.json"))["loss"].as_f64().unwrap();
    assert!((loss - (logits.map(f64::exp).iter().sum::<f64>().ln() - logits[0])).abs() < 1e-5, "{loss}");
}

#[test]
fn a_mean_that_beats_every_checkpoint_is_exported_until_a_rollback_abandons_it() {
    let (scratch, evaluate) = with_ants();
    let evaluate = format!("{evaluate} --once --best_metric loss");
    let save = |step: u64, class, variant, seconds| {
        write_at(&scratch, &format!("model.ckpt-{step}.safetensors"), always_answering(class, variant), seconds);
    };
    write_at(&scratch, "START", "1600000000", 0);
    // Two wrong answers cancel in part.
    for (step, class) in [(10, 1), (20, 1), (30, 2), (40, 2)] {
        save(step, class, step, 36 * step);
    }
    scratch.run(&evaluate).ends(0).says("export/best has the average up to epoch 3");
    assert_logits(&scratch, 20, [0.0, 3.75, 0.0]);
    assert_logits(&scratch, 30, [0.0, 2.5, 1.5]);
    assert_logits(&scratch, 40, [0.0, 4.0 / 3.0, 9.5 / 3.0]);
    assert_eq!(scratch.column(AVERAGES, 1), scratch.column(TABLE, 1));
    assert_eq!(members(&scratch, "theirs/export/best/metrics.json"), [10, 20, 30]);
    let report = scratch.run("dawnwatch report theirs --target loss=3").ends(5).output();
    assert!(report.contains("better than the best checkpoint") && report.contains("reached at epoch 3"), "{report}");
    scratch.run("dawnwatch export theirs --best_metric loss --output mean.safetensors").ends(0);
    assert!(scratch.tensors("mean.safetensors") == scratch.tensors("theirs/export/best/model.safetensors"));

    // It follows the rows even without the flag.
    save(20, 0, 0, 1800);
    scratch.run(&evaluate.replace("--average", "")).ends(0);
    assert_eq!(scratch.column(AVERAGES, 0), ["1"]);
    assert_eq!(members(&scratch, "theirs/export/best/metrics.json"), [0; 0]);
    scratch.run(&evaluate).ends(0);
    assert_eq!(scratch.column(AVERAGES, 0), ["1", "2"]);
    assert_logits(&scratch, 20, [1.5, 1.75, 0.0]);

    scratch.run(&format!("{evaluate} --eval_name average")).ends(1).says("is written by --average");
    scratch.run(&format!("{evaluate} --image_size 8 --rescore")).ends(0).says("has the averages of the rows");
    assert_eq!(scratch.json("theirs/eval_average/scores/20.json")["image_size"], 8);
}

#[test]
fn checkpoints_that_the_trainer_deletes_stay_in_the_mean_through_a_kill() {
    let (scratch, evaluate) = with_ants();
    scratch.write("theirs/.keep", "");
    let mut evaluator = scratch.start(&evaluate);
    for epoch in 1..=5 {
        scratch.write("saving", always_answering(0, 20 * epoch));
        scratch.rename("saving", &format!("theirs/model.ckpt-{epoch}0.safetensors"));
        wait_until("it has its mean", || scratch.column(AVERAGES, 0).len() as u64 == epoch);
        if epoch > 1 {
            scratch.remove(&format!("theirs/model.ckpt-{}0.safetensors", epoch - 1));
        }
        if epoch == 3 {
            evaluator.signal(Signal::KILL);
            evaluator.wait();
            evaluator = scratch.start(&evaluate);
        }
    }
    scratch.write("theirs/DONE", "");
    evaluator.ends(0);
    assert_logits(&scratch, 40, [6.0, 0.0, 0.0]);
    assert_logits(&scratch, 50, [7.0, 0.0, 0.0]);
    assert_eq!(scratch.names("theirs/_dawnwatch/held", "0-"), [""; 0]);
}

#[test]
fn our_trainer_keeps_what_the_means_need_and_each_size_starts_afresh() {
    let scratch = Scratch::new();
    let train = format!("{TRAIN} --mode train_and_eval --train_epochs 8 --phases 0:8,5:12");
    scratch.run(&format!("{train} --model_dir plain")).ends(0);
    assert!(scratch.run("dawnwatch report plain").output().contains("Add --average"));
    scratch.run(&format!("{train} --average --keep_checkpoint_max 1")).ends(0);
    let of_epoch = |epoch: u64| members(&scratch, &format!("run/eval_average/scores/{}.json", 6 * epoch)).len();
    assert_eq!(Vec::from_iter((1..=8).map(of_epoch)), [1, 2, 3, 3, 3, 1, 2, 3]);
    assert_eq!(scratch.accuracies("run/results.tsv"), scratch.accuracies("plain/results.tsv"));
    assert!(scratch.steps("run").len() <= 3 && !scratch.has("run/_dawnwatch/averaging.json"));

    // Afterwards, and by several evaluators, it is the same.
    let shared = format!("{EVALUATE} --model_dir plain --average --shared");
    for mut evaluator in [scratch.start(&shared), scratch.start(&shared)] {
        evaluator.ends(0);
    }
    assert_eq!(scratch.accuracies("run/results_average.tsv"), scratch.accuracies("plain/results_average.tsv"));
    assert_eq!(scratch.names("plain", "kept"), [""; 0]);
}

#[test]
fn unconfirmed_rows_get_no_mean_and_another_evaluations_name_is_not_taken() {
    let (scratch, evaluate) = with_ants();
    for step in [10, 20] {
        write_at(&scratch, &format!("model.ckpt-{step}.safetensors"), always_answering(0, step), step);
    }
    scratch.run(&format!("{} --steps_per_epoch 10 --average --once", crate::other_trainers::ASSUMING)).ends(3);
    assert!(!scratch.has(AVERAGES));
    scratch.run(&format!("{FOREIGN} --steps_per_epoch 10 --once --eval_name average")).ends(0);
    let before = scratch.text(AVERAGES);
    scratch.run(&format!("{evaluate} --once")).ends(1).says("is that of --eval_name average");
    assert_eq!(scratch.text(AVERAGES), before);
}
