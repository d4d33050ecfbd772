//! `--eval_command`.

use rustix::process::Signal;

use crate::support::*;

const EVALUATE: &str = "evaluator --model_dir 'their $(run)' --steps_per_epoch 1 --phases 0:8,1:12 --settle_secs 0";

/// Each checkpoint is a script, which the scorer runs.
fn with_checkpoints(scripts: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    for (step, script) in (1..).zip(scripts) {
        scratch.write(&format!("their $(run)/model.ckpt-{step}.anything"), script);
    }
    scratch.write("their $(run)/DONE", "");
    scratch
}

const ANSWER: &str =
    r#"echo loading; echo "{\"images\": 100, \"top1_correct\": $1, \"top5_correct\": 5$DAWNWATCH_STEP}""#;
const HANG: &str = "flock held sh -c 'touch holding; sleep 1000'";

fn is_released(scratch: &Scratch) -> bool {
    std::fs::File::open(scratch.path("held")).unwrap().try_lock().is_ok()
}

#[test]
fn path_and_size_go_in_and_counts_come_back() {
    for command in ["sh", "'sh {checkpoint} {image_size}'"] {
        let scratch = with_checkpoints(&[ANSWER, ANSWER]);
        scratch.run(&format!("{EVALUATE} --eval_command {command}")).ends(0);
        assert_eq!(scratch.accuracies("their $(run)/results.tsv"), [["1", "2"], ["8.00", "12.00"], ["51.00", "52.00"]]);
        scratch.run(&format!("{EVALUATE} --eval_command {command} --data_dir data")).ends(1).says("--eval_name");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_failure_or_a_hang_is_recorded_and_stops_nothing() {
    let scratch = with_checkpoints(&["exit 7", HANG, "echo done", ANSWER]);
    scratch.run(&format!("{EVALUATE} --eval_command sh --eval_command_timeout 2")).ends(3);
    for (step, cause) in [(1, "exit status: 7"), (2, "--eval_command_timeout"), (3, "no JSON object")] {
        let score = scratch.json(&format!("their $(run)/eval/scores/{step}.json"));
        assert!(score["status"] == "corrupt" && score["reason"].as_str().unwrap().contains(cause), "{score}");
    }
    assert_eq!(scratch.column("their $(run)/results.tsv", 0), ["4"]);
    wait_until("the hung program's children are gone", || is_released(&scratch));
}

#[cfg(target_os = "linux")]
#[test]
fn a_signal_ends_the_program_too() {
    let scratch = with_checkpoints(&[HANG]);
    let mut evaluator = scratch.start(&format!("{EVALUATE} --eval_command sh"));
    wait_until("the program runs", || scratch.has("holding"));
    evaluator.signal(Signal::TERM);
    assert!(evaluator.wait().is_none() && !scratch.has("their $(run)/eval"));
    wait_until("the program is gone", || is_released(&scratch));
}

#[test]
fn a_program_that_does_not_exist_is_an_error() {
    with_checkpoints(&[ANSWER]).run(&format!("{EVALUATE} --eval_command ./none")).ends(1).says("cannot start `./none`");
}
