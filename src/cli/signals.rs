//! Signals. The first asks a trainer for a save, and the second ends it. An evaluator winds up and ends at once.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Shells report a process that a signal ended as this plus the signal's number.
const SIGNALLED: i32 = 128;
/// How long stopping may take before the delay is explained.
const QUIET_DELAY: Duration = Duration::from_secs(1);
/// A log that nobody reads, or a disk that hangs, must not keep the process from ending.
const LONGEST_WINDING_UP: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Stop {
    pub requested: Arc<AtomicBool>,
    status: Arc<AtomicUsize>,
}

/// A step, a lock or a bucket may keep the process for long after the signal.
fn explain_delay(requested: &Weak<AtomicBool>) {
    while let Some(is_requested) = requested.upgrade().map(|requested| requested.load(Ordering::SeqCst)) {
        std::thread::sleep(QUIET_DELAY);
        if is_requested {
            log::info!("stopping once the work so far is saved; a second signal gives that up");
            return;
        }
    }
}

impl Stop {
    pub fn on_signals() -> Result<Self> {
        let stop = Self::default();
        let seen_interrupt = Arc::new(AtomicBool::new(false));
        let seen_terminate = Arc::new(AtomicBool::new(false));
        stop.register(SIGINT, &seen_interrupt, &seen_terminate)?;
        stop.register(SIGTERM, &seen_terminate, &seen_interrupt)?;
        let requested = Arc::downgrade(&stop.requested);
        std::thread::spawn(move || explain_delay(&requested));
        Ok(stop)
    }

    fn register(&self, signal: i32, seen: &Arc<AtomicBool>, seen_other: &Arc<AtomicBool>) -> Result<()> {
        let status = SIGNALLED + signal;
        // Handlers run in this order. Of two signals on two threads at once, at least one then sees the other.
        flag::register_conditional_shutdown(signal, status, seen.clone())?;
        flag::register(signal, seen.clone())?;
        flag::register_conditional_shutdown(signal, status, seen_other.clone())?;
        flag::register_usize(signal, self.status.clone(), status as usize)?;
        flag::register(signal, self.requested.clone())?;
        Ok(())
    }

    /// For the benchmark harness. A scheduler's SIGTERM reaches this process too, and a second would end it unsaved.
    pub fn also_on_request(&self) -> Result<()> {
        #[cfg(unix)]
        flag::register(signal_hook::consts::SIGUSR1, self.requested.clone())?;
        Ok(())
    }

    pub fn is_requested(&self) -> bool {
        self.requested.load(Ordering::SeqCst)
    }

    /// That of SIGTERM if the signal went to another process of the job.
    pub fn exit_status(&self) -> u8 {
        match self.status.load(Ordering::SeqCst) {
            0 => (SIGNALLED + SIGTERM) as u8,
            status => status as u8,
        }
    }
}

/// For a process that exits next.
pub fn wind_up() {
    let (finished, is_finished) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || {
        dawnwatch_eval::wind_up();
        drop(finished);
    });
    let _finished_or_too_slow = is_finished.recv_timeout(LONGEST_WINDING_UP);
}

/// Winds up when it is dropped, so after a panic too.
pub struct WindUp;

impl Drop for WindUp {
    fn drop(&mut self) {
        wind_up();
    }
}

/// The signals that the process was started to ignore, as `nohup` and `&` do, with signal 1 as the lowest bit.
#[cfg(unix)]
fn ignored_signals() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?.trim(), 16).ok()
}

/// Those that the process was not started to ignore.
#[cfg(unix)]
pub fn unignored(signals: impl IntoIterator<Item = i32>) -> Vec<i32> {
    let bit = |signal: i32| 1u64 << (signal - 1);
    // Where the system does not tell, `nohup` must go on working.
    let ignored = ignored_signals().unwrap_or(bit(signal_hook::consts::SIGHUP));
    signals.into_iter().filter(|&signal| ignored & bit(signal) == 0).collect()
}

/// The signal then ends the process as it would have.
pub fn wind_up_on_signals() -> Result<()> {
    #[cfg(unix)]
    {
        let wanted = unignored([SIGINT, SIGTERM, signal_hook::consts::SIGHUP]);
        let mut signals = signal_hook::iterator::Signals::new(wanted)?;
        std::thread::spawn(move || {
            for signal in signals.forever() {
                wind_up();
                let _never_returns = signal_hook::low_level::emulate_default_handler(signal);
            }
        });
    }
    Ok(())
}

/// Makes a write past `ulimit -f` fail as on a full disk, instead of ending the process unexplained.
pub fn survive_file_size_limit() -> Result<()> {
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGXFSZ, Arc::default())?;
    Ok(())
}
