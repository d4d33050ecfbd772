//! SIGINT and SIGTERM: the first asks for a save, the second ends the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Shells report a process that a signal ended as this plus the signal's number.
const SIGNALLED: i32 = 128;

#[derive(Default)]
pub struct Stop {
    requested: Arc<AtomicBool>,
    status: Arc<AtomicUsize>,
}

impl Stop {
    pub fn on_signals() -> Result<Self> {
        let stop = Self::default();
        for signal in [SIGINT, SIGTERM] {
            // Handlers run in this order, so the first sees only an earlier signal's request.
            flag::register_conditional_shutdown(signal, SIGNALLED + signal, stop.requested.clone())?;
            flag::register_usize(signal, stop.status.clone(), (SIGNALLED + signal) as usize)?;
            flag::register(signal, stop.requested.clone())?;
        }
        Ok(stop)
    }

    pub fn requested(&self) -> &AtomicBool {
        &self.requested
    }

    pub fn exit_status(&self) -> u8 {
        self.status.load(Ordering::SeqCst) as u8
    }
}

/// Makes a write past `ulimit -f` fail as on a full disk, instead of ending the process unexplained.
pub fn survive_file_size_limit() -> Result<()> {
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGXFSZ, Arc::default())?;
    Ok(())
}
