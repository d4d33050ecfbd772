//! Numbers and lists of pairs, as flags spell them.

/// Splits `a:b,c:d` into its pairs; `None` if it has another form.
pub fn pairs(text: &str) -> Option<Vec<(&str, &str)>> {
    let mut pairs = Vec::new();
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let (left, right) = item.split_once(':')?;
        pairs.push((left.trim(), right.trim()));
    }
    if pairs.is_empty() { None } else { Some(pairs) }
}

pub fn parse_non_negative(text: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| (0.0..=1e9).contains(number));
    number.ok_or_else(|| format!("`{text}` is not a number from 0 to 1e9"))
}
