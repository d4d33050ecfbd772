//! Times as people say them, for the page and the charts. They are seconds in an `f64`, since they are positions on a chart's axis.

const MINUTE: f64 = 60.0;
pub const HOUR: f64 = 60.0 * MINUTE;
pub const DAY: f64 = 24.0 * HOUR;

/// The intervals that an axis may have between its ticks, from the shortest.
pub fn round_intervals() -> impl Iterator<Item = f64> {
    let milliseconds = [1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0].map(|count| count / 1000.0);
    let seconds = [1.0, 2.0, 5.0, 10.0, 15.0, 30.0];
    let minutes = seconds.map(|count| count * MINUTE);
    let hours = [1.0, 2.0, 3.0, 6.0, 12.0].map(|count| count * HOUR);
    let days = [1.0, 2.0, 7.0, 14.0].map(|count| count * DAY);
    milliseconds.into_iter().chain(seconds).chain(minutes).chain(hours).chain(days)
}

/// A measured time: `420ms`, `28.1s`, `12m 52s`, `2h 03m` or `9d 04h 30m`.
pub fn rounded(seconds: f64) -> String {
    if seconds < 0.0 {
        return format!("-{}", rounded(-seconds));
    }
    // Each unit is chosen after rounding, so that 59.99 seconds is a minute.
    let milliseconds = (seconds * 1000.0).round() as u64;
    if milliseconds < 1000 {
        return format!("{milliseconds}ms");
    }
    let tenths = (seconds * 10.0).round() as u64;
    if tenths < 600 {
        return format!("{}.{}s", tenths / 10, tenths % 10);
    }
    let whole_seconds = seconds.round() as u64;
    if whole_seconds < 3600 {
        return format!("{}m {:02}s", whole_seconds / 60, whole_seconds % 60);
    }
    let minutes = (seconds / MINUTE).round() as u64;
    let hours = minutes / 60;
    if hours < 24 {
        format!("{hours}h {:02}m", minutes % 60)
    } else {
        format!("{}d {:02}h {:02}m", hours / 24, hours % 24, minutes % 60)
    }
}

/// A multiple of one of the [`round_intervals`], without the units that are zero: `30s`, `1m 30s`, `2h`.
pub fn tick_label(seconds: f64) -> String {
    if seconds < 0.0 {
        return format!("-{}", tick_label(-seconds));
    }
    let mut milliseconds = (seconds * 1000.0).round() as u64;
    if milliseconds == 0 {
        return "0".to_owned();
    }
    if milliseconds < 1000 {
        return format!("{milliseconds}ms");
    }
    let mut parts = Vec::new();
    for (unit, symbol) in [(DAY, "d"), (HOUR, "h"), (MINUTE, "m")] {
        let unit_milliseconds = 1000 * unit as u64;
        if milliseconds >= unit_milliseconds {
            parts.push(format!("{}{symbol}", milliseconds / unit_milliseconds));
            milliseconds %= unit_milliseconds;
        }
    }
    if milliseconds > 0 {
        parts.push(format!("{}s", milliseconds as f64 / 1000.0));
    }
    parts.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_said_in_units_that_suit_it() {
        for (seconds, expected) in [
            (0.0, "0ms"),
            (0.4204, "420ms"),
            (28.06, "28.1s"),
            (0.214395 * HOUR, "12m 52s"),
            (2.0 * HOUR + 190.0, "2h 03m"),
            (23.0 * DAY + 4.5 * HOUR, "23d 04h 30m"),
            (-75.0, "-1m 15s"),
        ] {
            assert_eq!(rounded(seconds), expected);
        }
    }

    #[test]
    fn rounding_carries_into_the_next_unit() {
        let times = [0.9996, 59.96, HOUR - 0.4, DAY - 20.0];
        assert_eq!(times.map(rounded), ["1.0s", "1m 00s", "1h 00m", "1d 00h 00m"]);
    }
}
