//! A moment on the calendar.

use std::cmp::Ordering;
use std::fmt;
use std::num::ParseFloatError;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// A time that can be stored, and compared between processes. Files hold it as Unix seconds.
///
/// The system's clock can jump, so waits and deadlines use [`std::time::Instant`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct WallTime(f64);

impl WallTime {
    /// Whole microseconds, so that the time is the same after it has been written to `START` and read back.
    pub fn now() -> Self {
        Self(UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as f64 / 1e6)
    }

    pub const fn from_unix_seconds(seconds: f64) -> Self {
        Self(seconds)
    }

    pub fn unix_seconds(self) -> f64 {
        self.0
    }

    /// `None` if `earlier` is in fact later.
    pub fn hours_since(self, earlier: Self) -> Option<f64> {
        (self >= earlier).then(|| (self.0 - earlier.0) / 3600.0)
    }

    pub fn plus_hours(self, hours: f64) -> Self {
        Self(self.0 + 3600.0 * hours)
    }

    /// Zero if `earlier` is in fact later.
    pub fn duration_since(self, earlier: Self) -> Duration {
        if self > earlier { self.abs_diff(earlier) } else { Duration::ZERO }
    }

    /// Zero for a time in the future.
    pub fn elapsed(self) -> Duration {
        Self::now().duration_since(self)
    }

    pub fn abs_diff(self, other: Self) -> Duration {
        Duration::try_from_secs_f64((self.0 - other.0).abs()).unwrap_or(Duration::MAX)
    }
}

impl From<SystemTime> for WallTime {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64())
    }
}

impl Ord for WallTime {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for WallTime {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for WallTime {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for WallTime {}

/// As Unix seconds. Checkpoints and run ids hold this form, so it must not change.
impl fmt::Display for WallTime {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for WallTime {
    type Err = ParseFloatError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_before_the_start_has_no_hours_and_no_duration() {
        let start = WallTime::from_unix_seconds(1000.0);
        let later = start.plus_hours(0.5);
        assert_eq!(later.hours_since(start), Some(0.5));
        assert_eq!(later.duration_since(start), Duration::from_secs(1800));
        assert_eq!(start.hours_since(later), None);
        assert_eq!(start.duration_since(later), Duration::ZERO);
    }

    #[test]
    fn the_present_survives_six_decimals() {
        let now = WallTime::now();
        assert_eq!(format!("{now:.6}").parse(), Ok(now));
    }
}
