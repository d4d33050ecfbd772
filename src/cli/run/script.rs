//! The user's command as a child. It has our terminal and process group, gets each signal once, and ends with us.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};

use anyhow::Result;

use super::relay::Relay;
use crate::cli::status::FAILURE;

/// As a shell has them.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub struct Script {
    child: Child,
    relay: Relay,
    is_terminated: bool,
}

/// Returns the exit status.
pub fn explain_failure_to_start(command: &[OsString], error: &io::Error) -> u8 {
    let program = Path::new(&command[0]);
    let remedy = if program.to_string_lossy().contains([' ', '=']) {
        "give the command as separate words, with any variables before `dawnwatch`".to_owned()
    } else if program.extension().is_some_and(|extension| extension == "py") {
        format!("write: dawnwatch run python {}", program.display())
    } else {
        "check the command".to_owned()
    };
    log::error!("cannot start {}: {error}; {remedy}", program.display());
    if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE }
}

impl Script {
    /// `scratch` is removed if this process is killed.
    pub fn start(command: &[OsString], variables: [(&str, OsString); 2], scratch: &Path) -> io::Result<Self> {
        let mut relay = Relay::new(scratch)?;
        let child = Command::new(&command[0]).args(&command[1..]).envs(variables).spawn()?;
        relay.guard(child.id(), &[]);
        Ok(Self { child, relay, is_terminated: false })
    }

    /// Passes on signals, and returns the status once it has ended. `processes` are the Pythons that it has started.
    pub fn attend(&mut self, processes: &[u32], is_to_end: bool) -> Result<Option<ExitStatus>> {
        self.relay.guard(self.child.id(), processes);
        self.relay.pass_on(&self.child);
        if is_to_end && !std::mem::replace(&mut self.is_terminated, true) {
            Relay::terminate(&mut self.child);
        }
        let status = self.child.try_wait()?;
        if let Some(status) = status {
            self.relay.release(status, processes);
        }
        Ok(status)
    }

    /// Whether a signal has asked us to end, since the script did.
    pub fn take_signal(&mut self) -> bool {
        self.relay.is_asked_to_end()
    }

    /// Returns its exit status. If a signal ended it, the same one ends this process.
    pub fn end_like(self, status: ExitStatus) -> u8 {
        self.relay.repeat_fatal_signal(status);
        status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(FAILURE)
    }
}
