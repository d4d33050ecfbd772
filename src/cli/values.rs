//! Parsers for flags' values, with messages that say what would do.

use std::ops::RangeInclusive;

use chrono::{DateTime, Local, NaiveDateTime};

pub fn count(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("give a whole number from {} to {}", range.start(), range.end()))
    }
}

fn number(text: &str, fits: fn(f64) -> bool, wanted: &str) -> Result<f64, String> {
    text.trim().parse().ok().filter(|&number| fits(number)).ok_or_else(|| format!("give a number {wanted}"))
}

pub fn above_zero(text: &str) -> Result<f64, String> {
    number(text, |number| number > 0.0 && number <= 1e9, "above 0, up to 1e9")
}

pub fn lease_term(text: &str) -> Result<f64, String> {
    number(text, |number| (0.1..=86_400.0).contains(&number), "from 0.1 to 86400")
}

pub fn fraction(text: &str) -> Result<f64, String> {
    number(text, |number| (0.0..1.0).contains(&number), "from 0 to below 1")
}

/// A fraction, or a percentage with its sign.
pub fn share(text: &str) -> Result<f64, String> {
    match text.trim().strip_suffix('%') {
        Some(percent) => Ok(number(percent, |number| (0.0..100.0).contains(&number), "from 0% to below 100%")? / 100.0),
        None => fraction(text),
    }
}

/// A fraction up to one, or a percentage with its sign.
pub fn accuracy(text: &str) -> Result<f64, String> {
    let wanted = "from 0 to 1, or a percentage with its sign, as in 92.9%";
    match text.trim().strip_suffix('%') {
        // Rounded, so that 92.9% is exactly 0.929.
        Some(percent) => Ok((number(percent, |number| (0.0..=100.0).contains(&number), wanted)? * 1e10).round() / 1e12),
        None => number(text, |number| (0.0..=1.0).contains(&number), wanted),
    }
}

pub fn crop_share(text: &str) -> Result<f64, String> {
    number(text, |number| (0.1..=1.0).contains(&number), "from 0.1 to 1")
}

/// Three numbers, or one for all three.
pub fn channels(text: &str) -> Result<[f32; 3], String> {
    let words = text.split([',', ' ', '[', ']', '(', ')']).filter(|word| !word.is_empty());
    let numbers = words
        .map(|word| Ok(number(word, |number| (0.0..=1.0).contains(&number), "from 0 to 1 for each channel")? as f32));
    match numbers.collect::<Result<Vec<_>, String>>()?[..] {
        [same] => Ok([same; 3]),
        [red, green, blue] => Ok([red, green, blue]),
        _ => Err("give three numbers, as in 0.485,0.456,0.406, or one for all channels".into()),
    }
}

/// Unix seconds, or a date and time, which is local unless it has an offset.
pub fn time(text: &str) -> Result<f64, String> {
    let local =
        || text.trim().replacen(' ', "T", 1).parse::<NaiveDateTime>().ok()?.and_local_timezone(Local).earliest();
    let dated =
        text.trim().parse::<DateTime<Local>>().ok().or_else(local).map(|time| time.timestamp_micros() as f64 / 1e6);
    dated.map_or_else(
        || number(text, |number| (0.0..1e11).contains(&number), "of Unix seconds, or a time like 2026-01-31T09:30:00Z"),
        Ok,
    )
}

/// Abseil's spellings of a switch's value.
pub fn switch(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}
