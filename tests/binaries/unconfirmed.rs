//! Scores that rest on an assumption, or that the trainer's own number contradicts.

use crate::other_trainers::{ASSUMING, FOREIGN, TABLE, always_answering, old_run, write_at};
use crate::support::*;

const UNCONFIRMED: &str = "theirs/results.unconfirmed.tsv";
const EPOCHS: [&str; 2] = ["epoch_1.pt", "epoch_2.pt"];

/// Returns the log's last advice.
#[track_caller]
fn gets_no_row(scratch: &Scratch, command: &str) -> String {
    let mut evaluator = scratch.run(command);
    assert_eq!(evaluator.ends(3).output(), "");
    assert_eq!(scratch.column(TABLE, 0), [""; 0]);
    assert_eq!(scratch.column(UNCONFIRMED, 0), ["1", "2"]);
    assert!(!scratch.has("theirs/export"));
    let log = evaluator.log();
    log.lines().rfind(|line| line.contains(UNCONFIRMED)).unwrap_or_else(|| panic!("{log}")).to_owned()
}

#[test]
fn an_assumed_run_gets_its_rows_once_the_logs_flags_are_given() {
    let scratch = Scratch::new();
    // That leaves 7 ants, 6 bees and 7 cats.
    scratch.remove("data/val/bee/16.png");
    write_at(&scratch, "START", "1600000000", 0);
    write_at(&scratch, EPOCHS[0], always_answering(1, 0), 900);
    write_at(&scratch, EPOCHS[1], always_answering(2, 0), 2700);
    let advice = gets_no_row(&scratch, ASSUMING);
    let (_, flags) = advice.rsplit_once(": ").unwrap();
    assert_eq!(flags, "--network resnet --crop_pct 1 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225");

    let rows = format!("{HEADER}1\t0.250000\t30.00\t100.00\n2\t0.750000\t35.00\t100.00\n");
    assert_eq!(scratch.run(&format!("{ASSUMING} {flags}")).ends(0).output(), rows);
    assert_eq!(scratch.text(TABLE), rows);
    assert!(!scratch.has(UNCONFIRMED));
}

/// What `torch.save({"val_acc": accuracy})` writes in its older format: five pickles.
fn saved_with(accuracy: f64) -> Vec<u8> {
    let magic_number = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";
    let version = b"\x80\x02M\xe9\x03.";
    let system = b"\x80\x02}X\x0d\0\0\0little_endian\x88s.";
    let content = [&b"\x80\x02}X\x07\0\0\0val_accG"[..], &accuracy.to_be_bytes(), b"s."].concat();
    let storages = b"\x80\x02].";
    [&magic_number[..], version, system, &content, storages].concat()
}

#[test]
fn a_commands_count_gets_a_row_only_if_the_trainer_agrees() {
    let evaluate = "evaluator --model_dir theirs --eval_command 'sh score.sh {checkpoint}'";
    let run_with = |accuracy: f64| {
        let scratch = old_run(EPOCHS);
        scratch.write("score.sh", r#"echo '{"images": 100, "top1_correct": 70, "top5_correct": 100}'"#);
        write_at(&scratch, EPOCHS[0], saved_with(accuracy), 900);
        write_at(&scratch, EPOCHS[1], saved_with(accuracy), 2700);
        scratch
    };
    let advice = gets_no_row(&run_with(0.9), evaluate);
    assert!(advice.contains("Top-1 70.00% at epoch 2 differs from the trainer's own 90.00%"), "{advice}");

    let agreeing = run_with(0.7);
    agreeing.run(evaluate).ends(0).says("against the trainer's 70.00%");
    assert_eq!(agreeing.column(TABLE, 2), ["70.00", "70.00"]);
}

#[test]
fn a_file_that_only_some_loaders_read_is_named() {
    let scratch = old_run(EPOCHS);
    scratch.write("data/val/ant/scan.bmp", scratch.bytes("data/val/ant/16.png"));
    let advice = gets_no_row(&scratch, FOREIGN);
    assert!(advice.contains("loaders differ here") && advice.contains("ant/scan.bmp"), "{advice}");

    scratch.remove("data/val/ant/scan.bmp");
    scratch.run(FOREIGN).ends(0);
    assert_eq!(scratch.column(TABLE, 2), ["33.33", "33.33"]);
}

#[test]
fn an_export_passes_on_what_it_assumed() {
    let scratch = Scratch::new();
    scratch.write("theirs.safetensors", crate::other_trainers::plain());
    for format in ["safetensors", "onnx", "tflite"] {
        let source = "--checkpoint theirs.safetensors --image_size 12 --mean 0.5 --std 0.1";
        scratch.run(&format!("dawnwatch export {source} --format {format}")).ends(0).says("assumed");
        let evaluate = format!("dawnwatch eval --checkpoint export/model.{format} --data_dir data --device cpu");
        scratch.run(&evaluate).ends(3).says(": --crop_pct 0.875 --interpolation bilinear\n");
        scratch.run(&format!("{evaluate} --crop_pct 0.875 --interpolation bilinear")).ends(0);
    }
}
