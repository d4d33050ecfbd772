//! `--nice`: giving way to a trainer on the same cores.

/// Against a busy trainer this is about a tenth of the time: enough to keep up with a checkpoint
/// an epoch, where 19 would give a seventieth.
pub const BESIDE_A_TRAINER: usize = 10;

/// Call it before starting threads: on Linux each has its own niceness, which it inherits.
#[cfg(unix)]
pub fn set(asked: Option<usize>, usual: usize) {
    use rustix::process::{getpriority_process, setpriority_process};

    let current = getpriority_process(None).unwrap_or(0);
    let wanted = match asked {
        Some(asked) => asked as i32,
        None if usual == 0 => return,
        None => current.max(usual as i32),
    };
    if let (Err(error), Some(_)) = (setpriority_process(None, wanted), asked) {
        log::warn!("--nice {wanted} is refused ({error}), so the niceness stays {current}");
    }
}

#[cfg(not(unix))]
pub fn set(asked: Option<usize>, _: usize) {
    if asked.is_some() {
        log::warn!("--nice has no effect on this system");
    }
}
