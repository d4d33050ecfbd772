//! One evaluator for many runs.

use std::fs::File;
use std::time::{Duration, SystemTime};

use rand::{RngExt, SeedableRng};
use rustix::process::Signal;

use crate::other_trainers::{FOREIGN, always_answering, plain, write_at};
use crate::support::*;

fn save(scratch: &Scratch, run: &str, epoch: u64) {
    scratch.write(&format!("theirs/{run}/unfinished.tmp"), always_answering(epoch as usize % 3, epoch));
    scratch.rename(&format!("theirs/{run}/unfinished.tmp"), &format!("theirs/{run}/epoch_{epoch}.pt"));
}

fn end(scratch: &Scratch, run: &str) {
    scratch.write(&format!("theirs/{run}/DONE"), "");
}

fn epochs(scratch: &Scratch, run: &str) -> Vec<String> {
    scratch.column(&format!("theirs/{run}/results.tsv"), 0)
}

fn wait_for_rows(scratch: &Scratch, run: &str, count: usize) {
    wait_until(&format!("{run} has {count} rows"), || epochs(scratch, run).len() == count);
}

#[test]
fn a_lone_run_below_gives_the_output_of_a_named_one() {
    let scratch = Scratch::new();
    write_at(&scratch, "output/train/a/checkpoint-4.pth.tar", plain(), 200);
    for folder in ["theirs", "theirs/output", "theirs/output/train"] {
        let mut evaluator = scratch.run(&format!("{FOREIGN} --model_dir {folder}"));
        assert_eq!(
            evaluator.ends(0).says("train/a, the only run").output(),
            scratch.text("theirs/output/train/a/results.tsv")
        );
        scratch.run(&format!("dawnwatch report {folder}")).ends(0);
    }
    scratch.run(&format!("{FOREIGN} --output_dir out")).ends(0);
    assert_eq!(scratch.column("out/results.tsv", 0), ["5"]);
    assert_eq!(scratch.names("theirs", ""), ["output"]);

    write_at(&scratch, "output/train/b/checkpoint-0.pth.tar", plain(), 300);
    scratch.run(&format!("{FOREIGN} --output_dir out")).ends(0);
    let tables = ["out/results.tsv", "out/output/train/b/results.tsv"].map(|table| scratch.column(table, 0));
    assert_eq!(tables, [["5"], ["1"]]);
    let report: serde_json::Value =
        serde_json::from_str(&scratch.run("dawnwatch report out --format json").output()).unwrap();
    assert_eq!(report.as_array().unwrap().len(), 2);
}

#[test]
fn finished_runs_are_all_scored_and_an_error_in_one_stops_no_other() {
    let scratch = Scratch::new();
    for (run, time) in [("=a", 100), ("eval_b", 200), ("c", 400)] {
        write_at(&scratch, &format!("{run}/epoch_1.pt"), plain(), time);
    }
    write_at(&scratch, "broken/net_500.pt", plain(), 300);
    write_at(&scratch, "broken/net_1000.pt", plain(), 310);
    let mut evaluator = scratch.run(FOREIGN);
    let output =
        evaluator.ends(1).says("1 of 4 runs failed, for the reasons above: broken").says("--steps_per_epoch").output();
    let names = Vec::from_iter(output.lines().map(|line| line.split('\t').nth(4).unwrap()));
    assert_eq!(names, ["run", "c", "eval_b", "./=a"]);
    evaluator.says("None of 3 runs has clearly the best checkpoint");
    assert!(scratch.has("theirs/sweep.xlsx") && !scratch.text("theirs/sweep.html").contains("refresh"));

    let report = scratch.run("dawnwatch report theirs").ends(0).output();
    assert!(report.starts_with("None of 3 runs has clearly the best checkpoint"), "{report}");
    assert!(report.contains("1 run is unscored. To score it: dawnwatch eval theirs/broken"), "{report}");
    scratch.run("dawnwatch report theirs/broken").ends(1).says("theirs/broken is unscored");
}

#[test]
fn old_work_beside_a_live_run_is_scored_only_if_it_is_named() {
    let scratch = Scratch::new();
    write_at(&scratch, "old/epoch_1.pt", plain(), 100);
    save(&scratch, "live", 1);
    scratch.run(&format!("{FOREIGN} --once")).ends(0).says("dawnwatch eval theirs/old");
    assert_eq!([epochs(&scratch, "old").len(), epochs(&scratch, "live").len()], [0, 1]);
    let named = FOREIGN.replace("evaluator --model_dir theirs", "dawnwatch eval theirs theirs/old");
    scratch.run(&format!("{named} --once")).ends(0);
    assert_eq!(epochs(&scratch, "old"), ["1"]);
}

#[test]
fn runs_that_appear_later_are_followed_and_the_page_refreshes_until_all_have_ended() {
    let scratch = Scratch::new();
    let mut evaluator = scratch.start(&format!("{FOREIGN} --poll_interval 0.05"));
    evaluator.says("waiting for a trainer");
    save(&scratch, "a", 1);
    end(&scratch, "a");
    evaluator.says("in case another begins");
    save(&scratch, "b", 1);
    wait_for_rows(&scratch, "b", 1);
    wait_until("the page is live", || scratch.text("theirs/sweep.html").contains("http-equiv=\"refresh\""));
    save(&scratch, "b", 2);
    end(&scratch, "b");
    assert_eq!(evaluator.ends(0).output().lines().last().unwrap().rsplit('\t').next(), Some("b"));
    assert!(
        epochs(&scratch, "b") == ["1", "2"] && !scratch.text("theirs/sweep.html").contains("http-equiv=\"refresh\"")
    );
}

#[test]
fn a_runs_checkpoints_are_held_while_another_is_scored() {
    let scratch = Scratch::new();
    let script = "#!/bin/sh\ntouch begun\nwhile [ ! -e go ]; do sleep 0.02; done\necho '{\"images\": 4, \"top1_correct\": 1, \"top5_correct\": 2}'\n";
    scratch.write("score.sh", script);
    save(&scratch, "a", 1);
    let mut evaluator =
        scratch.start("evaluator --model_dir theirs --eval_command 'sh score.sh' --image_size 12 --train_epochs 3");
    wait_until("the first is being scored", || scratch.has("begun"));
    for epoch in 1..=3 {
        save(&scratch, "b", epoch);
        wait_until("it is held", || !scratch.names("theirs/b/_dawnwatch/held", &format!("{epoch}-")).is_empty());
        if epoch > 1 {
            scratch.remove(&format!("theirs/b/epoch_{}.pt", epoch - 1));
        }
    }
    scratch.write("go", "");
    wait_for_rows(&scratch, "b", 3);
    assert!(evaluator.is_running());
}

#[test]
fn twelve_runs_get_the_rows_of_twelve_evaluators_through_kills() {
    let scratch = Scratch::new();
    let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(0);
    let command = format!("{FOREIGN} --poll_interval 0.05");
    let mut evaluator = scratch.start(&command);
    // Four train at once, and each saves four times.
    for moment in 0..15u64 {
        for run in (0..12).filter(|run| (*run..run + 4).contains(&moment)) {
            let (name, epoch) = (run.to_string(), moment - run + 1);
            match (run % 3, epoch) {
                (0, 1) => drop(scratch.run(&format!("{TRAIN} --model_dir theirs/{run} --seed {run}")).ends(0).id()),
                (0, _) => {}
                _ => save(&scratch, &name, epoch),
            }
            if run % 3 != 0 && epoch == 4 {
                end(&scratch, &name);
            }
        }
        // Only the first evaluator's start says which finished runs are old work.
        if moment == 1 {
            wait_for_rows(&scratch, "1", 1);
        }
        std::thread::sleep(Duration::from_secs_f64(random.random_range(0.0..0.3)));
        // From the sixth moment, a whole run passes without an evaluator.
        if moment >= 1 && !(6..11).contains(&moment) {
            evaluator = scratch.start(&command);
        } else if moment == 6 {
            evaluator.signal(Signal::KILL);
        }
    }
    drop(evaluator);
    scratch.run(&format!("{command} --eval_timeout 1")).ends(0);
    for run in 0..12 {
        let alone = if run % 3 == 0 { EVALUATE } else { FOREIGN };
        scratch.run(&format!("{alone} --model_dir theirs/{run} --output_dir alone/{run}")).ends(0);
        for table in ["results.tsv", "metrics.tsv"] {
            assert_eq!(scratch.text(&format!("theirs/{run}/{table}")), scratch.text(&format!("alone/{run}/{table}")));
        }
    }
}

#[test]
fn shared_evaluators_divide_a_sweep() {
    let scratch = Scratch::new();
    let runs = Vec::from_iter((0..6).map(|run| run.to_string()));
    for run in &runs {
        (1..=4).for_each(|epoch| save(&scratch, run, epoch));
        end(&scratch, run);
    }
    let mut evaluators = [(); 2].map(|()| scratch.start(&format!("{FOREIGN} --shared --eval_timeout 5")));
    let scored = evaluators.each_mut().map(|evaluator| evaluator.ends(0).log().matches(" px): top-1").count());
    assert_eq!(scored.iter().sum::<usize>(), 24);
    assert!(runs.iter().all(|run| epochs(&scratch, run) == ["1", "2", "3", "4"]));
}

#[test]
fn a_trainers_own_evaluator_is_not_shut_out() {
    let scratch = Scratch::new();
    let mut evaluator = scratch.start("evaluator --model_dir theirs --device cpu --poll_interval 0.01");
    evaluator.says("waiting for a trainer");
    for run in ["a", "b"] {
        let mut trainer =
            scratch.run(&format!("{TRAIN} --mode train_and_eval --model_dir theirs/{run} --start_delay_secs 0.5"));
        assert!(!trainer.ends(0).log().contains("another evaluator"), "{}", trainer.log());
    }
    wait_until("it has shown their rows", || evaluator.output().contains("\tb\n"));
}

#[test]
fn images_that_are_edited_between_two_runs_are_read_again() {
    let scratch = Scratch::new();
    let bitmap = |seed| {
        for (class, name) in ["ant", "bee", "cat"].into_iter().enumerate() {
            // Beyond the sample that a fingerprint reads, and always of one size.
            for index in 0..70 {
                let seed = if index == 1 { seed } else { 0 };
                scratch.write(&format!("bitmaps/val/{name}/.keep"), "");
                picture(class, seed).save(scratch.path(&format!("bitmaps/val/{name}/{index:02}.bmp"))).unwrap();
            }
        }
    };
    let flags = format!("{FOREIGN} --data_dir bitmaps --poll_interval 0.05");
    bitmap(1);
    for run in ["a", "b"] {
        scratch.write(&format!("theirs/{run}/epoch_1.pt"), plain());
    }
    let _evaluator = scratch.start(&flags);
    ["a", "b"].into_iter().for_each(|run| wait_for_rows(&scratch, run, 1));
    bitmap(2);
    scratch.write("theirs/c/epoch_1.pt", plain());
    wait_for_rows(&scratch, "c", 1);
    let losses = ["a", "b", "c"].map(|run| scratch.json(&format!("theirs/{run}/eval/scores/1.json"))["loss"].clone());
    assert!(losses[0] == losses[1] && losses[1] != losses[2], "{losses:?}");
    let report = scratch.run("dawnwatch report theirs/b theirs/c").output();
    assert!(report.starts_with("There is no verdict, because these runs were scored on different images"), "{report}");
}

#[test]
fn the_live_run_is_found_among_many_and_a_search_that_is_cut_short_says_so() {
    let scratch = Scratch::new();
    save(&scratch, "live", 1);
    File::open(scratch.path("theirs/live")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    (0..2500).for_each(|run| write_at(&scratch, &format!("{run}/epoch_1.pt"), "", 0));
    let mut evaluator = scratch.run(&format!("{FOREIGN} --once"));
    assert!(!evaluator.ends(0).says("leaving 2500 finished runs").log().contains("its limit"));
    assert_eq!(epochs(&scratch, "live"), ["1"]);

    (0..2500).for_each(|folder| scratch.write(&format!("notes/{folder}/a.txt"), ""));
    scratch.run(&format!("{FOREIGN} --model_dir notes --once")).ends(1).says("stopped at its limit");
}

#[test]
fn a_dead_run_is_named_and_asked_to_stop_only_by_the_flag() {
    let scratch = Scratch::new();
    // Every image's loss is 52, but in the class that it answers.
    (1..=2).for_each(|epoch| scratch.write(&format!("theirs/epoch_{epoch}.pt"), always_answering(0, 990 + epoch)));
    scratch.run(&format!("{FOREIGN} --once")).ends(0).says("the run is dead: its loss has exploded to 35");
    assert!(scratch.run("dawnwatch report theirs").output().contains("dead    its loss has exploded"));
    assert!(!scratch.has("theirs/STOP"));
    scratch.start(&format!("{FOREIGN} --stop_dead_runs")).says("asking its trainer to stop");
    assert!(scratch.has("theirs/STOP"));
}

#[test]
fn a_link_to_the_latest_run_is_no_run_of_its_own() {
    let scratch = Scratch::new();
    write_at(&scratch, "a/epoch_1.pt", plain(), 100);
    write_at(&scratch, "z/epoch_1.pt", plain(), 200);
    std::os::unix::fs::symlink("z", scratch.path("theirs/latest")).unwrap();
    let output = scratch.run(FOREIGN).ends(0).output();
    assert_eq!(Vec::from_iter(output.lines().filter_map(|line| line.rsplit('\t').next())), ["run", "z", "a"]);
    assert!(!scratch.run("dawnwatch report theirs").output().contains("latest"));
}

#[test]
fn an_old_folder_with_nothing_to_score_is_mentioned_once_and_waited_beside() {
    let scratch = Scratch::new();
    write_at(&scratch, "old/checkpoint-5/notes.txt", "", 0);
    File::open(scratch.path("theirs/old/checkpoint-5")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let log = scratch.run(&format!("{FOREIGN} --eval_timeout 1")).ends(4).log();
    assert_eq!(log.matches("there is nothing to score").count(), 1, "{log}");
}

#[test]
fn named_runs_that_only_a_pattern_shows_are_followed_together() {
    let scratch = Scratch::new();
    let runs = ["a", "b"];
    runs.iter().for_each(|run| scratch.write(&format!("theirs/{run}/weights/1/net.pt"), plain()));
    let named = FOREIGN.replace("evaluator --model_dir theirs", "dawnwatch eval theirs/a theirs/b");
    let mut evaluator = scratch.start(&format!(r"{named} --checkpoint_pattern 'weights/(?<epoch>\d+)/net\.pt'"));
    runs.iter().for_each(|run| wait_for_rows(&scratch, run, 1));
    runs.iter().for_each(|run| end(&scratch, run));
    evaluator.ends(0);
}
