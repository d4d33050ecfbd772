//! Several evaluators on one run, with `--shared`.

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rustix::process::Signal;

use crate::support::*;

const SHARED: &str = "--shared --claim_secs 0.6 --threads 1 --save_predictions";

/// With `run/` of so many checkpoints, and in `one/` what a single evaluator makes of it.
fn backlog(steps: u64) -> Scratch {
    let scratch = Scratch::new();
    scratch.run(&format!("{TRAIN} --train_steps {steps} --train_epochs 100 --save_checkpoints_steps 1")).ends(0);
    scratch.run(&format!("{EVALUATE} --threads 1 --save_predictions --output_dir one")).ends(0);
    scratch
}

fn assert_same_outputs(scratch: &Scratch, last_step: u64) {
    assert_eq!(scratch.text("run/results.tsv"), scratch.text("one/results.tsv"));
    assert_eq!(scratch.text("run/metrics.tsv"), scratch.text("one/metrics.tsv"));
    assert_eq!([scratch.names("run", "kept"), scratch.names("run/export", "kept")], [[""; 0]; 2]);
    for name in ["export/best/model.onnx", "export/final/model.onnx", "_dawnwatch/mistakes.json"] {
        assert!(scratch.bytes(&format!("run/{name}")) == scratch.bytes(&format!("one/{name}")), "{name}");
    }
    for name in (1..=last_step).map(|step| format!("eval/predictions-{step}.tsv")) {
        assert_eq!(scratch.text(&format!("run/{name}")), scratch.text(&format!("one/{name}")));
    }
}

/// `DAWNWATCH_TEST_KILLS` sets how many kills and pauses.
#[test]
fn three_evaluators_killed_and_paused_give_the_table_of_one() {
    let wanted = std::env::var("DAWNWATCH_TEST_KILLS").map_or(20, |count| count.parse().unwrap());
    let scratch = backlog(48);
    let command = format!("{EVALUATE} {SHARED}");
    let expected = scratch.text("one/results.tsv");
    let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(8);
    let mut blows = 0;
    while blows < wanted {
        let mut workers = [(); 3].map(|()| scratch.start(&command));
        let mut is_paused = [false; 3];
        let mut table = String::new();
        while table != expected {
            std::thread::sleep(Duration::from_millis(random.random_range(0..150)));
            let now = scratch.text("run/results.tsv");
            assert!(expected.starts_with(&now) && now.len() >= table.len(), "rows only arrive, in order:\n{now}");
            table = now;
            let victim = random.random_range(0..3);
            if !workers[victim].is_running() {
                workers[victim].ends(0);
            } else if random.random_bool(0.25) {
                (workers[victim], is_paused[victim]) = (scratch.start(&command), false);
                blows += 1;
            } else if !is_paused[victim] && is_paused.iter().filter(|&&is| is).count() < 2 {
                workers[victim].signal(Signal::STOP);
                is_paused[victim] = true;
                blows += 1;
            } else if random.random_bool(0.4) {
                workers[victim].signal(Signal::CONT);
                is_paused[victim] = false;
            }
        }
        // Those that are paused wake only when all else is over.
        for wakes in [false, true] {
            for (worker, _) in workers.iter_mut().zip(is_paused).filter(|(_, is_paused)| *is_paused == wakes) {
                if wakes && worker.is_running() {
                    worker.signal(Signal::CONT);
                }
                assert_eq!(worker.ends(0).output(), expected);
                assert_same_outputs(&scratch, 48);
            }
        }
        for name in ["eval", "export", "results.tsv", "metrics.tsv"] {
            scratch.remove(&format!("run/{name}"));
        }
    }
    println!("{blows} kills and pauses");
}

#[test]
fn a_paused_evaluators_checkpoint_is_taken_over_and_its_late_score_is_dropped() {
    let scratch = Scratch::trained();
    // The slow one would give each checkpoint no hits, if its scores counted.
    scratch.write(
        "score.sh",
        r#"if [ -n "$SLOW" ]; then touch busy; until [ -e go ]; do sleep 0.02; done; fi
        echo "{\"images\": 4, \"top1_correct\": ${SLOW:-2}, \"top5_correct\": 4}""#,
    );
    let command = format!("{EVALUATE} --shared --claim_secs 0.6 --eval_command 'sh score.sh'");
    let mut slow = scratch.start(&format!("env SLOW=0 {command}"));
    wait_until("the slow one is scoring", || scratch.has("busy"));
    scratch.run(EVALUATE).ends(1).says("give both --shared");
    let mut other = scratch.start(&command);
    scratch.wait_for_status(18, "scored");
    assert_eq!(scratch.epochs(), [""; 0], "later rows wait for the first");

    slow.signal(Signal::STOP);
    other.ends(0).says("taking over the claim `6`");
    scratch.write("go", "");
    slow.signal(Signal::CONT);
    assert_eq!(slow.ends(0).says("leaving step 6").output(), scratch.text("run/results.tsv"));
    assert_eq!(scratch.column("run/results.tsv", 2), ["50.00"; 3]);
    assert_eq!(scratch.names("run/.eval.claims", ""), [""; 0]);
}

#[test]
fn shared_evaluators_follow_a_trainer_and_agree_on_what_is_lost() {
    let scratch = Scratch::new();
    let mut workers = [(); 2].map(|()| scratch.start(&format!("{EVALUATE} {SHARED}")));
    scratch.run(&format!("{TRAIN} --save_checkpoints_steps 2 --keep_checkpoint_max 1")).ends(0);
    for worker in &mut workers {
        worker.ends(0).says("9 checkpoints scored");
    }

    scratch.run(&format!("{TRAIN} --save_checkpoints_steps 2 --train_epochs 5")).ends(0);
    scratch.write(&checkpoint(20), "damaged");
    scratch.remove(&checkpoint(22));
    let mut workers = [(); 2].map(|()| scratch.start(&format!("{EVALUATE} {SHARED} --target top1=1")));
    for worker in &mut workers {
        worker.ends(3).says("13 checkpoints scored, 1 corrupt, 1 vanished").says("reached at epoch 0.3333");
    }
    // One without the flag carries on from them.
    let table = scratch.text("run/results.tsv");
    assert_eq!(scratch.run(EVALUATE).ends(3).output(), table);
    assert_eq!(scratch.names("run", "kept"), [""; 0]);
    scratch.run(&format!("{EVALUATE} {SHARED} --image_size 10")).ends(1).says("in another way");
}

#[test]
fn a_late_once_and_an_earlier_runs_score_undo_nothing() {
    let scratch = Scratch::new();
    scratch.run(&format!("{TRAIN} --train_steps 14")).ends(0);
    scratch.remove("run/DONE");
    // It has listed the directory, and waits for this checkpoint to settle.
    scratch.write(&checkpoint(1), "damaged");
    let mut late = scratch.start(&format!("{EVALUATE} --shared --claim_secs 0.6 --once --settle_secs 1000"));
    late.says("(step 14,").signal(Signal::STOP);
    scratch.remove(&checkpoint(1));
    scratch.run(TRAIN).ends(0);
    scratch.run(&format!("{EVALUATE} --shared")).ends(0);
    late.signal(Signal::CONT);
    late.ends(3);
    assert_eq!(
        (&scratch.json("run/export/final/metrics.json")["step"], scratch.names("run/export", "kept").len()),
        (&18.into(), 0)
    );

    let table = scratch.text("run/results.tsv");
    let mut stray = scratch.score(6);
    (stray["step"], stray["run_id"]) = (100.into(), "earlier".into());
    scratch.write("run/eval/scores/100.json", stray.to_string());
    assert_eq!(scratch.run(&format!("{EVALUATE} --shared")).ends(3).output(), table);
    assert_eq!(scratch.names("run", "kept"), [""; 0]);
}
