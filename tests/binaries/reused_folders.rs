//! A folder that a second run writes to, after the first or beside it, and one that is a copy.

use std::time::Duration;

use crate::other_trainers::{FOREIGN, TABLE, always_answering, write_at};
use crate::support::*;

/// Each save has other weights, and takes 0.01 hours for each of its `ticks`.
fn save(scratch: &Scratch, saves: &[(u64, u64)]) {
    for &(epoch, ticks) in saves {
        write_at(scratch, &format!("epoch_{epoch}.pt"), always_answering(0, ticks), 36 * ticks);
    }
}

/// The epoch of each row, and its hours in ticks.
fn rows(scratch: &Scratch, table: &str) -> Vec<(u64, u64)> {
    let ticks =
        scratch.column(table, 1).into_iter().map(|hours| (100.0 * hours.parse::<f64>().unwrap()).round() as u64);
    scratch.column(table, 0).into_iter().map(|epoch| epoch.parse().unwrap()).zip(ticks).collect()
}

const FIRST_RUN: [(u64, u64); 4] = [(1, 1), (2, 2), (3, 3), (4, 4)];

#[test]
fn a_second_run_without_start_gets_its_own_table_and_hours() {
    for was_scored in [true, false] {
        let scratch = Scratch::new();
        save(&scratch, &FIRST_RUN);
        write_at(&scratch, "DONE", "", 150);
        if was_scored {
            scratch.run(FOREIGN).ends(0);
        }
        let first_table = scratch.text(TABLE);
        save(&scratch, &[(1, 100), (2, 103)]);
        scratch.run(FOREIGN).ends(0).says("a new run has begun").says("passing over DONE");
        assert_eq!(rows(&scratch, TABLE), [(1, 0), (2, 3)]);
        let kept = scratch.names("theirs", "results.kept");
        assert_eq!(String::from_iter(kept.iter().map(|name| scratch.text(&format!("theirs/{name}")))), first_table);

        scratch.run(&format!("{FOREIGN} --eval_name other")).ends(0);
        assert_eq!(rows(&scratch, "theirs/results_other.tsv"), [(1, 0), (2, 3)]);
        scratch.remove("theirs/_dawnwatch");
        save(&scratch, &[(3, 106)]);
        scratch.run(FOREIGN).ends(0);
        assert_eq!(rows(&scratch, TABLE), [(1, 0), (2, 3), (3, 6)]);
    }
}

#[test]
fn a_trainer_that_goes_back_to_an_epoch_without_a_row_abandons_the_later_rows() {
    let scratch = Scratch::new();
    save(&scratch, &[(2, 2), (4, 4), (6, 6)]);
    scratch.run(FOREIGN).ends(0);
    save(&scratch, &[(3, 50)]);
    scratch.run(FOREIGN).ends(0).says("the trainer has gone back");
    assert_eq!(rows(&scratch, TABLE), [(2, 0), (3, 48)]);
}

#[test]
fn a_rollback_from_before_the_evaluator_started_is_seen_in_the_files() {
    let scratch = Scratch::new();
    save(&scratch, &FIRST_RUN);
    save(&scratch, &[(2, 50), (3, 51)]);
    scratch.run(FOREIGN).ends(0);
    assert_eq!(rows(&scratch, TABLE), [(1, 0), (2, 49), (3, 50)]);
}

#[test]
fn two_trainers_in_one_folder_give_no_mixed_table() {
    for is_watched in [true, false] {
        let scratch = Scratch::new();
        // Under assumed labels, a first score near chance would wait for later ones.
        scratch.write("classes.txt", "ant\nbee\ncat\n");
        let evaluate = format!("{FOREIGN} --classes classes.txt");
        let first_trainer = [(1, 10), (2, 20), (3, 30), (4, 40)];
        for saves in [&first_trainer[..], &[(1, 45)]] {
            save(&scratch, saves);
            if is_watched {
                scratch.run(&evaluate).ends(0);
            }
        }
        save(&scratch, &[(5, 50), (2, 55), (6, 60)]);
        scratch.run(&evaluate).ends(1).says("two trainers are writing to theirs");
        assert_eq!(rows(&scratch, TABLE), [(1, 0), (2, 10)]);
    }
}

#[test]
fn a_slow_copy_without_start_gets_no_hours() {
    use std::io::Write;

    let scratch = Scratch::new();
    scratch.write("theirs/DONE", "");
    if scratch.path("theirs").metadata().unwrap().created().is_err() {
        return eprintln!("skipped: this file system does not record when a file was made");
    }
    for epoch in 1..=2 {
        let mut file = std::fs::File::create(scratch.path(&format!("theirs/epoch_{epoch}.pt"))).unwrap();
        std::thread::sleep(Duration::from_millis(800));
        file.write_all(&always_answering(0, epoch)).unwrap();
    }
    scratch.run(FOREIGN).ends(0).says("hours are left empty");
    assert_eq!(scratch.column(TABLE, 1), ["", ""]);
}
