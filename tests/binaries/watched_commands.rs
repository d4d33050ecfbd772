//! `dawnwatch run` as a parent: streams, signals and exit statuses. The commands are shells, so no Python is needed.

use std::fs;

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process};

use crate::support::*;

/// It names each signal that it gets, and ends at the file `end`.
const LISTENER: &str = "sh -c 'for name in INT TERM USR1; do trap \"echo $name\" $name; done; echo $$ >pid; \
                        echo ready >&2; until [ -e end ]; do sleep 0.01; done 2>/dev/null'";

#[test]
fn the_commands_streams_arguments_and_status_are_its_own() {
    let scratch = Scratch::empty();
    scratch.write("script", "cat; echo \"$@\"; exit 7");
    let mut process = scratch.run("sh -c 'echo in | dawnwatch run sh script --mean 1 2 3 --help --target x'");
    process.ends(7);
    assert_eq!((&*process.output(), &*process.log()), ("in\n--mean 1 2 3 --help --target x\n", ""));
    assert!(!scratch.has("dawnwatch-runs"));

    assert_eq!(scratch.run("dawnwatch run sh -c 'kill -TERM $$'").wait(), None);
    scratch.run("dawnwatch run true").ends(0).says("no PyTorch training was seen").says("dawnwatch.Run");
}

#[test]
fn each_signal_arrives_once_whether_it_is_sent_to_us_or_to_the_group() {
    let scratch = Scratch::empty();
    let mut process = scratch.start(&format!("setsid env --default-signal dawnwatch run {LISTENER}"));
    process.says("ready");
    let mut expected = String::new();
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::USR1, "USR1")] {
        for is_for_group in [true, false] {
            match is_for_group {
                true => kill_process_group(Pid::from_raw(process.id() as i32).unwrap(), signal).unwrap(),
                false => process.signal(signal),
            }
            expected += &format!("{name}\n");
            wait_until(name, || process.output().len() >= expected.len());
            // Time for a second one to arrive.
            std::thread::sleep(std::time::Duration::from_millis(300));
        }
    }
    scratch.write("end", "");
    assert_eq!(process.ends(0).output(), expected);
}

#[test]
fn a_kill_leaves_neither_the_command_nor_a_temporary_file() {
    let scratch = Scratch::empty();
    fs::create_dir(scratch.path("tmp")).unwrap();
    let mut process = scratch.start(&format!("env TMPDIR=tmp dawnwatch run {LISTENER}"));
    process.says("ready").signal(Signal::KILL);
    let pid = scratch.text("pid").trim().parse().unwrap();
    // Nothing may be there to collect it.
    let is_zombie = || fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") Z "));
    wait_until("the command ends", || test_kill_process(Pid::from_raw(pid).unwrap()).is_err() || is_zombie());
    wait_until("its files are gone", || scratch.names("tmp", "").is_empty());
}

#[test]
fn a_command_or_a_folder_that_cannot_serve_is_named() {
    let scratch = Scratch::trained();
    scratch.write("train.py", "");
    scratch.run("dawnwatch run train.py").ends(127).says("dawnwatch run python train.py");
    scratch.run("dawnwatch run 'python train.py'").ends(127).says("separate words");
    scratch.run("dawnwatch run --stop_at_target true").ends(2).says("--target");
    scratch.run("dawnwatch run --model_dir s3://bucket/run true").ends(1).says("local folder");
    scratch.run("dawnwatch run --model_dir run touch ran").ends(1).says("another --model_dir");
    assert!(!scratch.has("ran"));
}
