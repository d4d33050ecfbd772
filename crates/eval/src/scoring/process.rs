//! Running the user's program so that neither it nor its descendants outlive their turn.

use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::Result;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Killed, with all its descendants, when it is dropped.
pub struct Process(Child);

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        #[cfg(unix)]
        return group::start(command).map(Self);
        #[cfg(not(unix))]
        Ok(Self(command.spawn()?))
    }

    /// `None` if it was still running after `limit`.
    pub fn wait_then_kill(mut self, limit: Duration) -> Result<Option<ExitStatus>> {
        let began = Instant::now();
        while began.elapsed() < limit && self.0.try_wait()?.is_none() {
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(self.0.try_wait()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        #[cfg(unix)]
        group::kill(&self.0);
        let _ended_already = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// For a process that is ending. The terminal's signals do not reach the programs.
pub fn end_programs() {
    #[cfg(unix)]
    group::kill_all();
}

/// Each program gets a process group of its own.
#[cfg(unix)]
mod group {
    use std::os::unix::process::CommandExt;
    use std::process::{Child, Command};
    use std::sync::{Mutex, MutexGuard, PoisonError};

    use rustix::process::{Pid, Signal, kill_process_group};

    /// Those of every run, since a signal is for the whole process.
    fn running_groups() -> MutexGuard<'static, Vec<Pid>> {
        static GROUPS: Mutex<Vec<Pid>> = Mutex::new(Vec::new());
        GROUPS.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn start(command: &mut Command) -> anyhow::Result<Child> {
        let mut groups = running_groups();
        let child = command.process_group(0).spawn()?;
        groups.push(Pid::from_child(&child));
        Ok(child)
    }

    pub fn kill(leader: &Child) {
        let group = Pid::from_child(leader);
        let mut groups = running_groups();
        groups.retain(|&other| other != group);
        let _empty_already = kill_process_group(group, Signal::KILL);
    }

    pub fn kill_all() {
        let groups = running_groups();
        for &group in groups.iter() {
            let _empty_already = kill_process_group(group, Signal::KILL);
        }
        // The lock is held until this process ends, so that the killed program is not recorded as failed.
        std::mem::forget(groups);
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_one_program_leaves_another_running() {
        let [first, second] = [(); 2].map(|()| Process::start(Command::new("sleep").arg("60")).unwrap());
        drop(first);
        assert_eq!(second.wait_then_kill(Duration::from_millis(50)).unwrap(), None);
    }
}
