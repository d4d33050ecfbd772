//! Parsers for flags' values, with messages that say what would do.

use std::ops::RangeInclusive;

use chrono::{DateTime, Local, NaiveDateTime};
use dawnwatch_core::config::{CROP_PCTS, Crop};

pub const MAX_BATCH: usize = 1 << 20;
pub const MAX_STEPS: usize = 1 << 40;

pub fn count(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("give a whole number from {} to {}", range.start(), range.end()))
    }
}

fn number(text: &str, fits: fn(f64) -> bool, wanted: &str) -> Result<f64, String> {
    match text.trim().parse() {
        Ok(number) if fits(number) => Ok(number),
        _ => Err(format!("give a number {wanted}")),
    }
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
    let Some(percent) = text.trim().strip_suffix('%') else { return fraction(text) };
    let percent = number(percent, |number| (0.0..100.0).contains(&number), "from 0% to below 100%")?;
    Ok(percent / 100.0)
}

/// A fraction up to one, or a percentage with its sign.
pub fn accuracy(text: &str) -> Result<f64, String> {
    let wanted = "from 0 to 1, or a percentage with its sign, as in 92.9%";
    let Some(percent) = text.trim().strip_suffix('%') else {
        return number(text, |number| (0.0..=1.0).contains(&number), wanted);
    };
    let percent = number(percent, |number| (0.0..=100.0).contains(&number), wanted)?;
    // Rounded, so that 92.9% is exactly 0.929.
    Ok((percent * 1e10).round() / 1e12)
}

pub fn crop(text: &str) -> Result<Crop, String> {
    if text.eq_ignore_ascii_case("squash") {
        return Ok(Crop::Squash);
    }
    let wanted = format!("from {} to {}, or squash", CROP_PCTS.start(), CROP_PCTS.end());
    number(text, |number| CROP_PCTS.contains(&number), &wanted).map(Crop::Share)
}

/// Three numbers, or one for all three.
pub fn channels(text: &str) -> Result<[f32; 3], String> {
    let words = text.split([',', ' ', '[', ']', '(', ')']).filter(|word| !word.is_empty());
    let mut numbers = Vec::new();
    for word in words {
        numbers.push(number(word, |number| (0.0..=1.0).contains(&number), "from 0 to 1 for each channel")? as f32);
    }
    match numbers[..] {
        [same] => Ok([same; 3]),
        [red, green, blue] => Ok([red, green, blue]),
        _ => Err("give three numbers, as in 0.485,0.456,0.406, or one for all channels".into()),
    }
}

/// Unix seconds, or a date and time, which is local unless it has an offset.
pub fn time(text: &str) -> Result<f64, String> {
    if let Some(time) = date_and_time(text.trim()) {
        return Ok(time.timestamp_micros() as f64 / 1e6);
    }
    number(text, |number| (0.0..1e11).contains(&number), "of Unix seconds, or a time like 2026-01-31T09:30:00Z")
}

fn date_and_time(text: &str) -> Option<DateTime<Local>> {
    if let Ok(with_offset) = text.parse() {
        return Some(with_offset);
    }
    let local: NaiveDateTime = text.replacen(' ', "T", 1).parse().ok()?;
    local.and_local_timezone(Local).earliest()
}

/// The ways to write a switch's value.
pub fn switch(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}
