//! Files that no number of tries can read. Permissions do not stop root, but a link that leads to itself does.

use std::os::unix::fs::symlink;

use crate::other_trainers::{FOREIGN, TABLE, plain, write_at};
use crate::support::*;

#[test]
fn a_checkpoint_that_cannot_be_opened_is_given_up_on_even_while_the_run_goes_on() {
    for (flags, status) in [("--once", Some(3)), ("--poll_interval 0.1", None)] {
        let scratch = Scratch::new();
        write_at(&scratch, "epoch_1.pt", plain(), 0);
        symlink("epoch_2.pt", scratch.path("theirs/epoch_2.pt")).unwrap();
        // A fresh one may still be being written, and `--once` does not wait for that.
        scratch.run("touch -h -t 202101010000 theirs/epoch_2.pt").ends(0);
        scratch.write("theirs/epoch_3.pt", plain());
        let mut evaluator = scratch.start(&format!("{FOREIGN} {flags}"));
        evaluator.says("epoch_2.pt is recorded as corrupt: cannot").says("symbolic links");
        match status {
            Some(status) => evaluator.ends(status),
            None => evaluator.says("waiting for the next checkpoint"),
        };
        assert_eq!(scratch.column(TABLE, 0), ["1", "3"]);
    }
}
