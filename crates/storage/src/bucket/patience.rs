//! How long a request waits for a bucket. By default it waits out any outage.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

thread_local! {
    /// `Some` within [`without_waiting`], and then the outage that it has met.
    static IMPATIENCE: RefCell<Option<Option<Outage>>> = const { RefCell::new(None) };
}

/// The bucket is silent or busy, and the request did not wait. The log has said so.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Outage(pub(super) String);

/// The bucket refuses the request, and has done so for as long as that might pass.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub(super) String);

/// For a caller that has other things to do meanwhile. Once a request of this thread meets an outage, it and every
/// later one in `work` fail. The outage is returned too, since `work` may have taken the failure for something else.
pub fn without_waiting<T>(work: impl FnOnce() -> T) -> (T, Option<Outage>) {
    let outer = IMPATIENCE.replace(Some(None));
    let value = work();
    (value, IMPATIENCE.replace(outer).flatten())
}

/// When requests stop waiting for a failing bucket. Its copies share it, and it never comes unless it is started.
#[derive(Clone, Default)]
pub struct Deadline(Arc<OnceLock<Instant>>);

impl Deadline {
    pub fn start(&self, time_left: Duration) {
        self.0.get_or_init(|| Instant::now() + time_left);
    }

    pub fn is_past(&self) -> bool {
        self.0.get().is_some_and(|&deadline| Instant::now() >= deadline)
    }
}

pub(super) fn note_outage(message: &str) {
    IMPATIENCE.with_borrow_mut(|scope| {
        if let Some(met) = scope {
            *met = Some(Outage(message.to_owned()));
        }
    });
}

pub(super) fn outage_met() -> Option<Outage> {
    IMPATIENCE.with_borrow(|scope| scope.clone().flatten())
}
