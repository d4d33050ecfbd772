//! `--nice`: giving way to a trainer on the same cores.

/// Against a busy trainer this is about a tenth of the time: enough to keep up with a checkpoint
/// an epoch, where 19 would give a seventieth.
pub const BESIDE_A_TRAINER: usize = 10;

/// Sets the niceness to `asked`, or else raises it to `at_least`.
/// Call it before starting threads: on Linux each has its own niceness, which it inherits.
#[cfg(unix)]
pub fn set(asked: Option<usize>, at_least: Option<usize>) {
    use rustix::process::{getpriority_process, setpriority_process};

    let current = getpriority_process(None).unwrap_or(0);
    let wanted = match (asked, at_least) {
        (Some(asked), _) => asked as i32,
        (None, Some(at_least)) => current.max(at_least as i32),
        (None, None) => return,
    };
    let outcome = setpriority_process(None, wanted);
    if let Err(error) = outcome
        && asked.is_some()
    {
        log::warn!("--nice {wanted} is refused ({error}), so the niceness stays {current}");
    }
}

#[cfg(not(unix))]
pub fn set(asked: Option<usize>, _at_least: Option<usize>) {
    if asked.is_some() {
        log::warn!("--nice has no effect on this system");
    }
}
