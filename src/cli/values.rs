//! Parsers for flags' values, with messages that say what would do.

use std::ops::RangeInclusive;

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

/// Abseil's spellings of a switch's value.
pub fn switch(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}
