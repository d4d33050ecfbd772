//! Stopping, continuing and extending a run.

use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_signal_saves_and_the_same_command_continues_exactly() {
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let scratch = Scratch::new();
        let mut trainer = scratch.start(&format!("{TRAIN} {ENDLESS}"));
        trainer.says("training at 12 pixels").signal(signal);
        trainer.ends(status).says("stopped after saving");
        let start = scratch.text("run/START");
        let reached = scratch.steps("run").pop().unwrap();
        assert!(reached > 12 && !scratch.has("run/DONE"));

        let rest = format!("{TRAIN} {ENDLESS} --train_steps {}", reached + 8);
        scratch.run(&rest).ends(0).says(&format!("resuming from step {reached} "));
        scratch.run(&format!("{rest} --model_dir straight")).ends(0);
        assert!(scratch.weights("run", reached + 8) == scratch.weights("straight", reached + 8));
        assert_eq!(scratch.text("run/START"), start);
    }
}

#[test]
fn a_second_signal_exits_without_saving() {
    let scratch = Scratch::new();
    let mut trainer = scratch.start(&format!("{TRAIN} {ENDLESS} --phases 0:12"));
    trainer.says("training at");
    // Both arrive at one moment.
    for signal in [Signal::STOP, Signal::INT, Signal::TERM, Signal::CONT] {
        trainer.signal(signal);
    }
    assert!(matches!(trainer.wait(), Some(130 | 143)));
    assert!(scratch.steps("run").is_empty(), "{}", trainer.log());
}

#[test]
fn a_damaged_checkpoint_is_passed_over_and_written_again() {
    let scratch = Scratch::trained();
    let weights = scratch.weights("run", 18);
    scratch.write(&checkpoint(18), &scratch.bytes(&checkpoint(18))[..50_000]);
    scratch.run(TRAIN).ends(0).says("resuming from step 12 ");
    assert!(scratch.weights("run", 18) == weights);
}

#[test]
fn an_extension_keeps_the_last_size_and_rate() {
    let scratch = Scratch::new();
    let train = "trainer --data_dir data --model_dir run --train_batch_size 8 --log_steps 1 --device cpu";
    scratch.run(&format!("{train} --train_epochs 3")).ends(0);
    scratch.run(&format!("{train} --train_epochs 3")).ends(0).says("already finished");
    scratch.run(&format!("{train} --train_epochs 5")).ends(0);
    let journal = scratch.text("run/train/journal.jsonl");
    let lines = journal.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let steps: Vec<_> = lines.filter(|line| line["event"] == "progress").collect();
    assert_eq!((steps.len(), scratch.text("run/DONE")), (30, "30\n".into()));
    assert!(
        steps[17..].iter().all(|step| step["image_size"] == 12 && step["learning_rate"] == steps[17]["learning_rate"])
    );
}

#[test]
fn a_different_run_is_refused_by_its_difference() {
    let scratch = Scratch::trained();
    let before = scratch.text("run/run.json");
    for (flags, difference) in [
        ("--model resnet32", "--model: was resnet20, now resnet32"),
        ("--train_batch_size 4", "--train_batch_size: was 8, now 4"),
        ("--phases 0:8,1:12", "was 0:8,2:12, now 0:8,1:12"),
        ("--base_learning_rate 0.3", "the learning rate"),
        ("--train_epochs 2.5", "past the 2.5 asked for"),
    ] {
        scratch.run(&format!("{TRAIN} {flags}")).ends(1).says(difference);
    }
    scratch.remove("data/train/ant/0.png");
    scratch.run(TRAIN).ends(1).says("the training data");
    assert!(scratch.text("run/run.json") == before && scratch.has("run/DONE"));
}

#[test]
fn the_train_clock_leaves_out_downtime() {
    let scratch = Scratch::trained();
    std::thread::sleep(std::time::Duration::from_secs(1));
    scratch.run(&format!("{TRAIN} --train_epochs 4")).ends(0);
    let hours = |flags: &str, table: &str| {
        scratch.run(&format!("{EVALUATE} {flags}")).ends(0);
        scratch.column(table, 1).iter().map(|hours| hours.parse().unwrap()).collect::<Vec<f64>>()
    };
    let wall = hours("", "run/results.tsv");
    let train = hours("--clock train --eval_name t", "run/results_t.tsv");
    assert!(wall.is_sorted() && train.is_sorted(), "{wall:?} {train:?}");
    assert!((wall[3] - train[3]) * 3600.0 > 0.99, "{wall:?} {train:?}");
}
