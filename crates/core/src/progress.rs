//! Progress reports from long work, and the wording of counts and times in them.

pub struct Progress {
    pub done: u64,
    pub total: u64,
    /// A whole status line, which must make sense without the bar.
    pub note: String,
}

/// Called often; the receiver decides how much to show.
pub type OnProgress<'a> = &'a (dyn Fn(Progress) + Sync);

/// Given a file's name, the bytes received so far, and its size if that is known.
pub type OnDownload<'a> = &'a dyn Fn(&str, u64, Option<u64>);

/// `75` as `1m 15s`.
pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// `1 image`, `2 images`.
pub fn counted(count: usize, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{plural}")
}

/// The log target of what every MPI rank says; otherwise all but the first report only their errors.
pub const EVERY_RANK: &str = concat!(env!("CARGO_CRATE_NAME"), "::every_rank");
