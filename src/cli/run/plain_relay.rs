//! Where there are no signals to pass on. A console's Ctrl-C reaches the command by itself.

use std::io;
use std::path::Path;
use std::process::{Child, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub struct Relay {
    is_interrupted: Arc<AtomicBool>,
}

impl Relay {
    pub fn new(_scratch: &Path) -> io::Result<Self> {
        let is_interrupted = Arc::default();
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&is_interrupted))?;
        Ok(Self { is_interrupted })
    }

    pub fn guard(&mut self, _child: u32, _others: &[u32]) {}

    pub fn pass_on(&mut self, _child: &Child) {}

    pub fn terminate(child: &mut Child) {
        let _may_have_ended = child.kill();
    }

    pub fn release(&mut self, _status: ExitStatus, _others: &[u32]) {
        self.is_asked_to_end();
    }

    pub fn is_asked_to_end(&mut self) -> bool {
        self.is_interrupted.swap(false, Ordering::SeqCst)
    }

    pub fn repeat_fatal_signal(self, _status: ExitStatus) {}
}
