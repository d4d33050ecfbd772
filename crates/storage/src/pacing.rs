//! What it costs to ask a storage for news.

use std::time::Duration;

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
