//! What people and spreadsheets do to `results.tsv`.

use crate::checkpoints::unfinished;
use crate::support::*;
use crate::watching::WAYS;

const TABLE: &str = "run/results.tsv";

fn as_people_save_it(table: &str) -> Vec<Vec<u8>> {
    let sorted: String = table.lines().take(1).chain(table.lines().rev().take(2)).flat_map(|row| [row, "\n"]).collect();
    vec![
        table.replace('\n', "\r\n").into(),
        format!("\u{feff}{table}").into(),
        format!("\u{feff}{table}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        table.replace('\t', ";").replace('.', ",").into(),
        sorted.into(),
        format!("{table}best so far!\n").into(),
        "epoch\thours\ttop1Accuracy\n90\t7.5\t76.1\n".into(),
    ]
}

#[test]
fn the_table_comes_back_and_every_edit_is_kept() {
    for way in WAYS {
        let scratch = unfinished();
        let mut evaluator = scratch.start(&format!("{EVALUATE} {way}"));
        evaluator.says("Waiting for it to resume");
        let table = scratch.text(TABLE);
        let mut edits = as_people_save_it(&table);
        for edit in &edits {
            scratch.write("saved", edit);
            scratch.rename("saved", TABLE);
            wait_until("the table is back", || scratch.text(TABLE) == table);
        }
        scratch.remove(TABLE);
        scratch.rename("last", &checkpoint(18));
        evaluator.ends(0);
        assert!(scratch.text(TABLE).starts_with(&table) && scratch.epochs() == ["1", "2", "3"]);
        let mut kept: Vec<_> =
            scratch.names("run", "kept").iter().map(|name| scratch.bytes(&format!("run/{name}"))).collect();
        kept.sort();
        edits.sort();
        assert_eq!(kept, edits);
    }
}

#[test]
fn a_torn_last_row_is_repaired_in_place() {
    use std::os::unix::fs::MetadataExt;

    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    let table = scratch.text(TABLE);
    let inode = || scratch.path(TABLE).metadata().unwrap().ino();
    let before = inode();
    scratch.write(TABLE, &table[..table.len() - 7]);
    scratch.run(EVALUATE).ends(0);
    assert_eq!((scratch.text(TABLE), inode(), scratch.names("run", "kept").len()), (table, before, 0));
}

#[test]
fn scoring_goes_on_while_the_table_cannot_be_written() {
    let scratch = unfinished();
    // Permissions do not stop root, but a folder in the way of the temporary file does.
    scratch.write("run/.results.tsv.tmp/in the way", "");
    let mut evaluator = scratch.start(&format!("{EVALUATE} {}", WAYS[1]));
    evaluator.says("Scoring goes on");
    scratch.wait_for_status(12, "scored");
    scratch.remove("run/.results.tsv.tmp");
    scratch.rename("last", &checkpoint(18));
    evaluator.ends(0);
    assert_eq!(scratch.epochs(), ["1", "2", "3"]);
}
