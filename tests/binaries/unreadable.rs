//! Files that no number of tries can read. Permissions do not stop root, but a link that leads to itself does.

use std::os::unix::fs::symlink;

use crate::other_trainers::{TABLE, plain};
use crate::reused_folders::STATED;
use crate::support::*;

#[test]
fn a_checkpoint_that_cannot_be_opened_is_given_up_on_even_while_the_run_goes_on() {
    for (flags, status) in [("--once", Some(3)), ("--poll_interval 0.1", None)] {
        let scratch = Scratch::new();
        scratch.write("theirs/epoch_1.pt", plain());
        symlink("epoch_2.pt", scratch.path("theirs/epoch_2.pt")).unwrap();
        scratch.write("theirs/epoch_3.pt", plain());
        let mut evaluator = scratch.start(&format!("{STATED} {flags}"));
        evaluator.says("epoch_2.pt is recorded as corrupt: cannot").says("symbolic links");
        if let Some(status) = status {
            evaluator.ends(status);
        }
        assert_eq!(scratch.column(TABLE, 0), ["1", "3"]);
    }
}
