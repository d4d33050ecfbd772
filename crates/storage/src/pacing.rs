//! What it costs to ask a storage for news.

use std::collections::VecDeque;
use std::time::Duration;

const LOOKS_REMEMBERED: usize = 8;

/// Callers pace themselves by this, and so need not know what kind of storage they have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pacing {
    /// How often to look for something that the caller is waiting for.
    pub poll_interval: Duration,
    /// How often to look for something that may never come, for as long as a run lasts.
    pub background_poll_interval: Duration,
    /// The share of a listing's time that is work for this machine. The rest is waiting for a server.
    pub listing_work_share: f64,
    /// In an object store files cannot be appended to, folders move file by file, and large writes cannot be conditional.
    pub(crate) is_object_store: bool,
}

impl Pacing {
    pub(crate) const DISK: Self = Self {
        poll_interval: Duration::from_millis(250),
        background_poll_interval: Duration::from_millis(250),
        listing_work_share: 1.0,
        is_object_store: false,
    };

    /// Requests are paid for.
    pub(crate) const BUCKET: Self = Self {
        poll_interval: Duration::from_secs(2),
        background_poll_interval: Duration::from_secs(5),
        listing_work_share: 0.05,
        is_object_store: true,
    };
}

/// How long the latest looks at a directory took.
#[derive(Default)]
pub struct Looks(VecDeque<Duration>);

impl Looks {
    /// The quickest is their cost. A slower one has waited for a core that the trainer was using.
    pub fn cost_after(&mut self, last: Duration) -> Duration {
        self.0.truncate(LOOKS_REMEMBERED - 1);
        self.0.push_front(last);
        self.0.iter().copied().fold(last, Duration::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_looks_that_stay_slow_count_as_slow() {
        let [quick, slow] = [1, 100].map(Duration::from_millis);
        let mut looks = Looks::default();
        assert_eq!(looks.cost_after(quick), quick);
        for _ in 1..LOOKS_REMEMBERED {
            assert_eq!(looks.cost_after(slow), quick);
        }
        assert_eq!(looks.cost_after(slow), slow);
    }
}
