//! Advisory file locks, which the operating system releases when their process ends.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::time::Duration;

use crate::interface::{LockAttempt, Sharing};
use crate::lease::holder;

pub fn lock(path: &Path, sharing: Sharing) -> io::Result<LockAttempt> {
    let mut file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
    // `is_locked` in another process holds the lock for an instant.
    for _ in 0..20 {
        let attempt = if sharing == Sharing::Alone { file.try_lock() } else { file.try_lock_shared() };
        match attempt {
            Ok(()) => {
                let holder = if sharing == Sharing::Alone { holder() } else { "one with --shared".to_owned() };
                file.set_len(0)?;
                file.write_all(format!("{holder}\n").as_bytes())?;
                return Ok(LockAttempt::Granted(Box::new(Held(file))));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(15)),
            Err(TryLockError::Error(error)) if error.kind() == ErrorKind::Unsupported => {
                log::warn!("{} cannot be locked here, so nothing stops a second writer", path.display());
                return Ok(LockAttempt::Granted(Box::new(())));
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
    let mut holder = String::new();
    let known = file.take(256).read_to_string(&mut holder).is_ok_and(|len| len > 0);
    Ok(LockAttempt::Refused(if known { holder.trim().to_owned() } else { "another process".to_owned() }))
}

struct Held(File);

impl Drop for Held {
    /// Closing is not enough while a child being started still has a copy of the descriptor.
    fn drop(&mut self) {
        let _closing_follows = self.0.unlock();
    }
}
