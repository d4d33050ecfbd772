//! Finding another trainer's run and checkpoints, keeping them until they are scored, and saying what is in doubt.

use crate::other_trainers::{ASSUMING, FOREIGN, TABLE, old_run, plain, write_at};
use crate::support::*;

#[test]
fn any_name_with_an_epoch_or_a_step_is_found() {
    for (names, flags, epochs, said) in [
        (["epoch_1.pt", "epoch_2.pt"], "", ["1", "2"], "numbered from 1 (assumed"),
        (["net-ep0.pth", "net-ep1.pth"], "", ["1", "2"], "numbered from 0"),
        (["checkpoints/model_3.pth", "checkpoints/model_4.pth"], "", ["3", "4"], "numbered from 1 (assumed"),
        (["iter_50.pth", "iter_200.pth"], "--steps_per_epoch 100", ["0.5", "2"], "100 steps each"),
        (["net_500.pt", "net_1000.pt"], "--steps_per_epoch 500", ["1", "2"], "500 steps each"),
        // PyTorch's loaders keep the last, smaller batch.
        (["step11.pt", "step22.pt"], "--num_train_images 85 --train_batch_size 8", ["1", "2"], "11 steps each"),
    ] {
        let scratch = old_run(names);
        scratch.run(&format!("{FOREIGN} {flags}")).ends(0).says(said);
        assert_eq!(scratch.column(TABLE, 0), epochs, "{names:?}");
    }
    old_run(["net_500.pt", "net_1000.pt"]).run(FOREIGN).ends(1).says("--steps_per_epoch");
}

#[test]
fn epochs_keep_their_numbers_once_the_first_is_deleted() {
    let scratch = old_run(["epoch_0.pt", "epoch_1.pt"]);
    scratch.run(FOREIGN).ends(0);
    scratch.remove("theirs/epoch_0.pt");
    write_at(&scratch, "epoch_2.pt", plain(), 3600);
    scratch.run(FOREIGN).ends(0);
    assert_eq!(scratch.column(TABLE, 0), ["1", "2", "3"]);
}

#[test]
fn an_evaluator_that_finds_nothing_says_what_is_there() {
    let scratch = Scratch::new();
    scratch.write("theirs/notes.txt", "");
    scratch.run(&format!("{FOREIGN} --once")).ends(1).says("it holds notes.txt");
    scratch.write("theirs/weights.pt", plain());
    scratch.start(FOREIGN).says("it holds weights.pt, in which no step or epoch is recognised");
}

/// Takes each file's content for its count of correct images, and does not answer until `go` exists.
const WAITING_SCORER: &str = r#"touch began; while [ ! -e go ]; do sleep 0.02; done
read correct < "$1" && echo "{\"images\": 100, \"top1_correct\": $correct, \"top5_correct\": 100}""#;

#[test]
fn checkpoints_that_are_deleted_while_another_is_scored_get_their_rows_even_after_a_kill() {
    for is_killed in [false, true] {
        let scratch = Scratch::new();
        scratch.write("score.sh", WAITING_SCORER);
        let evaluate = "evaluator --model_dir theirs --steps_per_epoch 1 --train_epochs 4 --image_size 12 --eval_command 'sh score.sh'";
        let name = |step| format!("theirs/model.ckpt-{step}.txt");
        let content = |step: u64| format!("{}\n{}", 10 * step, " ".repeat(40));
        scratch.write(&name(1), content(1));
        let mut evaluator = scratch.start(evaluate);
        wait_until("the first is being scored", || scratch.has("began"));
        for step in 2..=4 {
            scratch.write(&name(step), content(step));
            wait_until("it is held", || scratch.names("theirs/_dawnwatch/held", "-").len() as u64 == step);
            scratch.remove(&name(step - 1));
        }
        if is_killed {
            evaluator.signal(rustix::process::Signal::KILL);
            evaluator.wait();
            evaluator = scratch.start(evaluate);
        }
        scratch.write("go", "");
        evaluator.ends(0);
        assert_eq!(scratch.column(TABLE, 2), ["10.00", "20.00", "30.00", "40.00"]);
        assert!(!scratch.has("theirs/_dawnwatch"));
        assert_eq!(scratch.text(&name(4)), content(4));
    }
}

#[test]
fn a_corrected_flag_needs_only_rescore() {
    let scratch = old_run(["epoch_1.pt", "epoch_2.pt"]);
    scratch.run(&format!("{FOREIGN} --mean 0.9")).ends(0);
    let corrected = format!("{FOREIGN} --mean 0.4 0.5 0.6");
    scratch.run(&corrected).ends(1).says("--rescore");
    scratch.run(&format!("{corrected} --rescore")).ends(0).says("set aside");
    for name in ["theirs/eval/scores/2.json", "theirs/export/best/metrics.json"] {
        assert!(scratch.json(name)["preprocessing"].as_str().unwrap().contains("mean [0.4, 0.5, 0.6]"), "{name}");
    }
    // A flag that is left in a script must not cost the rows of deleted checkpoints.
    scratch.remove("theirs/epoch_1.pt");
    scratch.run(&format!("{corrected} --rescore")).ends(0);
    assert_eq!(scratch.column(TABLE, 0), ["1", "2"]);
    assert_eq!(scratch.names("theirs", "eval.kept-").len(), 1);
}

#[test]
fn a_flag_beats_only_its_own_part_of_the_record() {
    let scratch = old_run(["epoch_1.pt", "epoch_2.pt"]);
    scratch
        .write("theirs/config.json", r#"{"pretrained_cfg": {"crop_pct": 0.9, "mean": [0.1, 0.2, 0.3], "std": 0.5}}"#);
    scratch
        .run(&format!("{ASSUMING} --network resnet --mean 0.7"))
        .ends(0)
        .says("crop: centre crop of 0.9 (from config.json)")
        .says("interpolation: bicubic (from config.json)")
        .says("mean [0.7, 0.7, 0.7], std [0.5, 0.5, 0.5] (from --mean or --std)");
}

#[test]
fn what_is_assumed_is_marked_in_the_log_the_score_and_the_report() {
    let scratch = old_run(["epoch_1.pt", "epoch_2.pt"]);
    let assumption = "centre crop of 1 (assumed; set it with --crop_pct)";
    scratch.run(ASSUMING).ends(3).says(assumption);
    let statements = &scratch.json("theirs/eval/scores/1.json")["basis"]["statements"];
    let crop = statements.as_array().unwrap().iter().find(|statement| statement["topic"] == "crop").unwrap();
    assert_eq!(crop["origin"], "assumed");
    let report = || scratch.run("evaluator --mode report theirs").ends(0).output();
    assert!(report().contains("2 unconfirmed and left out"), "{}", report());

    // This one cannot change a score, so it stays beside the rows.
    let assumption = "numbered from 1 (assumed; set it with --steps_per_epoch or --checkpoint_pattern)";
    scratch.run(FOREIGN).ends(0).says(assumption);
    assert!(report().contains(assumption), "{}", report());
    assert!(scratch.text("theirs/report.html").contains(assumption));
}

#[test]
fn a_time_that_is_only_a_bound_is_given_as_one_and_does_not_win() {
    let scratch = old_run(["epoch_1.pt", "epoch_2.pt"]);
    scratch.run(FOREIGN).ends(0);
    scratch.rename("theirs", "whole");
    for (folder, first_epoch, has_start) in [("pruned", 3, true), ("unstarted", 1, false), ("neither", 3, false)] {
        if has_start {
            write_at(&scratch, "START", "1600000000", 0);
        }
        write_at(&scratch, &format!("epoch_{first_epoch}.pt"), plain(), 1800);
        write_at(&scratch, &format!("epoch_{}.pt", first_epoch + 1), plain(), 2700);
        scratch.run(FOREIGN).ends(0);
        scratch.rename("theirs", folder);
    }
    let report = "evaluator --mode report neither unstarted pruned whole --target top5=1";
    let text = scratch.run(report).ends(0).output();
    for words in [
        "reached at epoch 3 or before, hours unknown",
        "reached at epoch 1, at least 0.000000 hours",
        "reached at epoch 3 or before, at most 0.500000 hours",
        "reached at epoch 1, 0.250000 hours",
        "no row for epochs 1 to 2",
    ] {
        assert!(text.contains(words), "{words} is not in {text}");
    }
    let runs: serde_json::Value =
        serde_json::from_str(&scratch.run(&format!("{report} --format json")).ends(0).output()).unwrap();
    let column =
        |key: &str| runs.as_array().unwrap().iter().map(|run| run[key].to_string()).collect::<Vec<_>>().join(" ");
    assert_eq!(column("rank"), "3 4 2 1");
    assert_eq!(column("target_bound"), r#""unknown" "at_least" "at_most" "exact""#);
}

#[test]
fn saves_a_fraction_of_a_second_apart_are_no_copy() {
    let scratch = Scratch::new();
    for epoch in 1..=3 {
        scratch.write(&format!("theirs/epoch_{epoch}.pt"), plain());
        let file = std::fs::File::open(scratch.path(&format!("theirs/epoch_{epoch}.pt"))).unwrap();
        file.set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_millis(1_600_000_000_000 + 360 * epoch))
            .unwrap();
    }
    scratch.run(FOREIGN).ends(0);
    assert_eq!(scratch.column(TABLE, 1), ["0.000000", "0.000100", "0.000200"]);
}
