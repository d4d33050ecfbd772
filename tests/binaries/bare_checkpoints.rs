//! A file that is overwritten, and tells neither its epoch nor its step.

use crate::other_trainers::{FOREIGN, TABLE, always_answering, write_at};
use crate::support::*;

fn started_long_ago() -> Scratch {
    let scratch = Scratch::new();
    write_at(&scratch, "START", "1600000000", 0);
    scratch
}

#[test]
fn each_content_gets_a_row_with_its_hours_and_no_epoch() {
    let scratch = started_long_ago();
    let evaluate = format!("{FOREIGN} --once");
    for (save, seconds) in [(0, 900), (1, 2700)] {
        write_at(&scratch, "best.pth", always_answering(0, save), seconds);
        write_at(&scratch, "last.pth", always_answering(0, save), seconds + 1);
        scratch.run(&evaluate).ends(0).says("passing over last.pth");
    }
    // A file that tells its epoch takes its place in time, and is no rollback.
    write_at(&scratch, "epoch_10.pt", always_answering(0, 2), 3600);
    scratch.run(&evaluate).ends(0);
    scratch.remove(TABLE);
    scratch.run(&evaluate).ends(0);
    assert_eq!(scratch.column(TABLE, 0), ["", "", "10"]);
    assert_eq!(scratch.column(TABLE, 1), ["0.250000", "0.750000", "1.000000"]);
    assert!(scratch.json("theirs/eval/scores/1600000900000.json")["epoch"].is_null());

    for source in ["theirs", TABLE] {
        let report = scratch.run(&format!("dawnwatch report {source} --target top1=30")).ends(0).output();
        assert!(report.contains("epoch unknown, 0.250000 hours"), "{report}");
    }
    assert!(scratch.has("theirs/results.xlsx") && scratch.has("theirs/report.html"));
    assert!(!scratch.text("theirs/report.html").contains("NaN"));
    scratch.run("dawnwatch eval --checkpoint theirs/export/best --data_dir data --device cpu").ends(0);
}

#[test]
fn a_live_one_is_followed() {
    let scratch = started_long_ago();
    let mut evaluator = scratch.start(&format!("{FOREIGN} --poll_interval 0.05"));
    evaluator.says("no checkpoints");
    for save in 1..=3 {
        scratch.write("next", always_answering(0, save));
        scratch.rename("next", "theirs/best_model.pt");
        wait_until("it has a row", || scratch.column(TABLE, 0).len() == save as usize);
    }
    scratch.write("theirs/DONE", "");
    evaluator.ends(0);
    assert_eq!(scratch.column(TABLE, 0), ["", "", ""]);
}

#[test]
fn none_is_followed_among_its_like_or_beside_a_run() {
    let scratch = Scratch::new();
    write_at(&scratch, "best_fold0.pth", always_answering(0, 0), 900);
    write_at(&scratch, "best_fold1.pth", always_answering(0, 1), 1800);
    scratch.run(&format!("{FOREIGN} --once")).ends(1).says("best_fold0.pth, best_fold1.pth");
    scratch.remove("theirs/best_fold1.pth");
    write_at(&scratch, "tuned/epoch_1.pt", always_answering(0, 2), 2700);
    scratch.run(&format!("{FOREIGN} --once")).ends(0);
    assert_eq!(scratch.column("theirs/tuned/results.tsv", 0), ["1"]);
    assert!(!scratch.has(TABLE));
}
