//! What the evaluator keeps of another trainer's checkpoints and images, and what it leaves when it ends.

use std::fs::File;

use rustix::process::Signal;

use crate::other_trainers::{FOREIGN, TABLE, always_answering};
use crate::support::*;

const HELD: &str = "theirs/_dawnwatch/held";

fn save(scratch: &Scratch, epoch: u64, variant: u64) {
    scratch.write("theirs/.partial", always_answering(0, variant));
    scratch.rename("theirs/.partial", &format!("theirs/epoch_{epoch}.pt"));
}

/// An evaluator that has opened the data and holds checkpoints, but waits for a table of slices that is a pipe.
fn stuck(scratch: &Scratch, command: &str) -> (Process, File) {
    scratch.run("sh -c 'mkdir -p tmp; rm -f slices.csv; mkfifo slices.csv'").ends(0);
    let evaluator = scratch.start(&format!("env TMPDIR=tmp {command} --slices slices.csv"));
    (evaluator, File::options().write(true).open(scratch.path("slices.csv")).unwrap())
}

#[cfg(target_os = "linux")]
#[test]
fn however_it_ends_it_leaves_no_image_and_names_what_it_holds() {
    let scratch = Scratch::new();
    for (label, class) in ["ant", "bee", "cat"].into_iter().enumerate() {
        scratch.write(&format!("{label}.png"), scratch.bytes(&format!("data/val/{class}/16.png")));
        scratch.write(&format!("{label}.cls"), label.to_string());
    }
    scratch.run("sh -c 'mkdir shards; tar czf shards/val-0.tar.gz 0.* 1.* 2.*'").ends(0);
    (1..=2).for_each(|epoch| save(&scratch, epoch, epoch));
    for signal in [None, Some(Signal::INT), Some(Signal::TERM), Some(Signal::HUP), Some(Signal::KILL)] {
        // Whatever runs the tests may ignore some.
        let (mut evaluator, slices) = stuck(&scratch, &format!("env --default-signal {FOREIGN} --data_dir shards"));
        wait_until("both are held", || scratch.names(HELD, "-").len() == 2);
        match signal {
            Some(signal) => evaluator.signal(signal),
            None => drop(slices),
        }
        assert_eq!(evaluator.wait(), signal.is_none().then_some(1), "{}", evaluator.log());
        assert_eq!(scratch.run("find tmp -type f").ends(0).output(), "");
        if signal != Some(Signal::KILL) {
            evaluator.says(&format!("{HELD} still holds 2 checkpoints (")).says("kB)").says("delete the folder");
            assert_eq!(scratch.names("tmp", ""), [""; 0]);
        }
    }
}

#[test]
fn nohup_still_works() {
    let scratch = Scratch::new();
    save(&scratch, 1, 1);
    let mut evaluator = scratch.start(&format!("nohup {FOREIGN} --train_epochs 2"));
    evaluator.says("waiting for the next checkpoint").signal(Signal::HUP);
    save(&scratch, 2, 2);
    evaluator.ends(0);
}

#[test]
fn what_release_2_held_is_taken_over_and_still_counts_the_epochs() {
    let scratch = Scratch::new();
    scratch.write("theirs/.eval.held/1-00000000000000a1/epoch_0.pt", always_answering(0, 0));
    scratch.write("theirs/.eval.held/2-00000000000000a2/epoch_1.pt", always_answering(0, 1));
    save(&scratch, 2, 2);
    scratch.run(&format!("{FOREIGN} --once")).ends(0);
    assert_eq!(scratch.column(TABLE, 0), ["1", "2", "3"]);
    assert!(!scratch.has("theirs/.eval.held") && !scratch.has(HELD));
}

#[test]
fn an_emptied_folders_checkpoints_get_no_row_in_the_next_run() {
    for (outputs, has_start, first_epoch) in [("theirs", false, 7), ("apart", false, 1), ("apart", true, 7)] {
        let scratch = Scratch::new();
        let evaluate = format!("{FOREIGN} --output_dir {outputs}");
        (5..=6).for_each(|epoch| save(&scratch, epoch, epoch));
        scratch.run("touch -d '-10 minutes' theirs/epoch_5.pt").ends(0);
        scratch.run("touch -d '-9 minutes' theirs/epoch_6.pt").ends(0);
        let (evaluator, _slices) = stuck(&scratch, &evaluate);
        wait_until("both are held", || scratch.names(&format!("{outputs}/_dawnwatch/held"), "-").len() == 2);
        drop(evaluator);

        scratch.run("sh -c 'rm -rf theirs/*'").ends(0);
        if has_start {
            scratch.run("sh -c 'date +%s > theirs/START'").ends(0);
        }
        save(&scratch, first_epoch, 0);
        scratch.run(&format!("{evaluate} --once")).ends(0);
        assert_eq!(scratch.column(&format!("{outputs}/results.tsv"), 0), [first_epoch.to_string()]);
        assert!(!scratch.has(&format!("{outputs}/_dawnwatch/held")));
    }
}
