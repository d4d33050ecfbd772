//! Another trainer's directory that is renamed, or has an odd `START` or `config.json`.

use std::fs::File;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::process::Signal;

use crate::other_trainers::{FOREIGN, TABLE, always_answering, old_run, plain, write_at};
use crate::support::*;

#[test]
fn a_renamed_directory_is_not_made_again_and_loses_no_checkpoint() {
    let scratch = Scratch::new();
    scratch.run(&format!("{TRAIN} --save_checkpoints_steps 1")).ends(0);
    let mut evaluator = scratch.start(&format!("{EVALUATE} --throttle_secs 0.5"));
    evaluator.says("(step ").signal(Signal::STOP);
    scratch.rename("run", "renamed");
    evaluator.signal(Signal::CONT);
    evaluator.says("no longer in").says("run does not exist");
    assert!(!scratch.has("run"));
    scratch.run(&format!("{EVALUATE} --model_dir renamed")).ends(0).says("18 checkpoints scored;");
}

#[test]
fn a_start_in_the_future_is_named_and_does_not_hide_done() {
    let scratch = Scratch::new();
    let start = SystemTime::now() + Duration::from_secs(3600);
    scratch.write("theirs/START", start.duration_since(UNIX_EPOCH).unwrap().as_secs().to_string());
    File::open(scratch.path("theirs/START")).unwrap().set_modified(start).unwrap();
    scratch.write("theirs/epoch_1.safetensors", plain());
    scratch.write("theirs/DONE", "");
    scratch.run(FOREIGN).ends(0).says("in the future");
    assert_eq!(scratch.column(TABLE, 1), [""]);
}

#[test]
fn an_empty_start_counts_by_its_own_time() {
    let scratch = old_run(["epoch_1.safetensors", "epoch_2.safetensors"]);
    write_at(&scratch, "START", "", 0);
    scratch.run(FOREIGN).ends(0);
    assert_eq!(scratch.column(TABLE, 1), ["0.250000", "0.750000"]);
}

#[test]
fn class_names_are_not_taken_for_pythons_numbers() {
    let scratch = Scratch::new();
    for class in ["NaN bread", "Infinity pool", "x"] {
        scratch.write(&format!("named/train/{class}/0.png"), scratch.bytes("data/val/ant/16.png"));
    }
    scratch.write("named/val/NaN bread/0.png", scratch.bytes("data/val/ant/16.png"));
    scratch.write("theirs/epoch_1.safetensors", always_answering(0, 0));
    let config = r#"{"id2label": {"0": "NaN bread", "1": "Infinity pool", "2": "x"}, "best": NaN, "worst": -Infinity,
                     "pretrained_cfg": {"input_size": [3.0, 32.0, 32.0], "crop_pct": 1.0}}"#;
    scratch.write("theirs/config.json", config);
    scratch
        .run("evaluator --model_dir theirs --data_dir named --network resnet --device cpu --once")
        .ends(0)
        .says("32 px");
    assert_eq!(scratch.column(TABLE, 2), ["100.00"]);
    let export = scratch.text("theirs/export/best/config.json");
    assert!(export.contains("NaN bread") && export.contains("Infinity pool"), "{export}");
}

#[test]
fn oversized_text_is_neither_quoted_nor_kept() {
    let scratch = Scratch::new();
    scratch.write("line.txt", "class ".repeat(2_500_000));
    let log = scratch.run(&format!("{TRAIN} --classes line.txt")).ends(1).says("one name a line").log();
    assert!(log.len() < 500, "{}", log.len());

    scratch.write("theirs/epoch_1.safetensors", plain());
    scratch.write("theirs/config.json", format!(r#"{{"history": [{}0], "num_classes": 3}}"#, "0,".repeat(5_000_000)));
    scratch.run(&format!("{FOREIGN} --once")).ends(0).says("`history` in").says("is left unread");
}

#[test]
fn a_code_page_is_named_because_it_is_a_guess() {
    let scratch = Scratch::new();
    scratch.write("names.txt", b"ma\xe7\xe3\r\nna\xefve\r\n");
    let mut trainer = scratch.run(&format!("{TRAIN} --classes names.txt"));
    trainer.ends(1).says("names.txt is not UTF-8, and is read as windows-1252").says("the first is `maçã`");
}
