//! Signals, between whoever sends them and the user's command.
//!
//! One that is sent to the whole process group, as Ctrl-C is, reaches the command by itself. One that is sent only to us
//! has to be passed on. A shell that waits in our group tells them apart, since only the first kind ends it. It also
//! kills the command if we are killed.

use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::cli::signals::unignored;

const SENTINEL: &str =
    r#"ulimit -c 0; while read -r line; do ids=$line; done; [ -z "$ids" ] || kill -9 $ids; rm -rf -- "$SCRATCH""#;
const ENDING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];
/// How long after us the rest of the group may be signalled, one by one.
const GROUP_DELAY: Duration = Duration::from_millis(200);

pub struct Relay {
    signals: Signals,
    scratch: PathBuf,
    /// `None` where there is no shell.
    sentinel: Option<Child>,
    /// The processes that it is to kill.
    guarded: String,
}

fn send(pid: u32, signal: i32) {
    if let Some((pid, signal)) = Pid::from_raw(pid as i32).zip(Signal::from_named_raw(signal)) {
        let _may_have_ended = kill_process(pid, signal);
    }
}

impl Relay {
    pub fn new(scratch: &Path) -> io::Result<Self> {
        let signals = Signals::new(unignored(ENDING.into_iter().chain([SIGUSR1, SIGUSR2, SIGALRM])))?;
        let mut relay = Self { signals, scratch: scratch.to_owned(), sentinel: None, guarded: String::new() };
        relay.start_sentinel();
        Ok(relay)
    }

    fn start_sentinel(&mut self) {
        let mut command = Command::new("/bin/sh");
        // Its command line must not name us, or `pkill -f dawnwatch` would pass for a signal to the group.
        command.args(["-c", SENTINEL]).env("SCRATCH", &self.scratch);
        self.sentinel = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok();
        self.tell_sentinel();
    }

    fn tell_sentinel(&mut self) {
        if let Some(input) = self.sentinel.as_mut().and_then(|sentinel| sentinel.stdin.as_mut()) {
            let _told_again_once_restarted = input.write_all(format!("{}\n", self.guarded).as_bytes());
        }
    }

    pub fn guard(&mut self, child: u32, others: &[u32]) {
        let ids = Vec::from_iter([child].iter().chain(others).map(u32::to_string)).join(" ");
        if ids != self.guarded {
            self.guarded = ids;
            self.tell_sentinel();
        }
    }

    /// The signal that has ended the sentinel, if one does within this time. Another then takes its place.
    fn group_signal(&mut self, patience: Duration) -> Option<i32> {
        let began = Instant::now();
        loop {
            if let Some(status) = self.sentinel.as_mut()?.try_wait().ok()? {
                self.start_sentinel();
                return status.signal();
            }
            if began.elapsed() >= patience {
                return None;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn pass_on(&mut self, child: &Child) {
        let mut pending: Vec<_> = self.signals.pending().collect();
        let of_group = self.group_signal(if pending.is_empty() { Duration::ZERO } else { GROUP_DELAY });
        if of_group.is_some() {
            // Ours may be a moment behind.
            std::thread::sleep(Duration::from_millis(10));
            pending.extend(self.signals.pending());
        }
        for signal in pending.into_iter().filter(|&signal| Some(signal) != of_group) {
            send(child.id(), signal);
        }
    }

    pub fn terminate(child: &mut Child) {
        send(child.id(), SIGTERM);
    }

    /// For a command that has ended. One that was killed had no chance to end the processes that it started.
    pub fn release(&mut self, status: ExitStatus, others: &[u32]) {
        if status.signal() == Some(SIGKILL) {
            others.iter().for_each(|&pid| send(pid, SIGKILL));
        }
        self.guarded.clear();
        self.tell_sentinel();
        // Those were for the command.
        self.signals.pending().for_each(drop);
    }

    pub fn is_asked_to_end(&mut self) -> bool {
        self.signals.pending().any(|signal| ENDING.contains(&signal))
    }

    pub fn repeat_fatal_signal(self, status: ExitStatus) {
        drop(self);
        if let Some(signal) = status.signal() {
            // The command's core is the one worth having.
            let _best_effort = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
            let _never_returns = signal_hook::low_level::emulate_default_handler(signal);
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ends_by_itself = self.sentinel.as_mut().map(Child::wait);
    }
}
