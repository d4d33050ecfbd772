//! `START` and `DONE`: when a run began, and that it ended.

use anyhow::{Context, Result};
use dawnwatch_storage::Storage;

use super::names::{DONE, START};
use crate::config::text;
use crate::units::{Step, WallTime};

const MAX_BYTES: u64 = 4096;

/// Which hours the results show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Clock {
    #[default]
    Wall,
    Train,
}

pub fn write_start(storage: &dyn Storage, start: WallTime) -> Result<()> {
    storage.publish(START, format!("{start:.6}\n").as_bytes())
}

/// The one line that begins with a digit; others may be titles or blank.
fn only_number(bytes: &[u8]) -> Option<String> {
    let text = text::decode(bytes);
    let mut numbers = text.lines().map(text::only_cell).filter(|cell| cell.starts_with(|c: char| c.is_ascii_digit()));
    match (numbers.next(), numbers.next()) {
        (Some(only), None) => Some(only.replace(',', ".")),
        _ => None,
    }
}

fn parse_start(bytes: &[u8]) -> Option<f64> {
    let number = only_number(bytes)?;
    // A spreadsheet rounds the time to 1.77E+09, which is months off.
    let is_rounded = number.split_once(['e', 'E']).is_some_and(|(digits, _)| digits.len() < 11);
    let seconds = number.parse().ok()?;
    // A time in milliseconds would be past the year 5000.
    let is_plausible = (0.0..1e11).contains(&seconds);
    (is_plausible && !is_rounded).then_some(seconds)
}

pub fn read_start(storage: &dyn Storage) -> Result<Option<WallTime>> {
    let Some(bytes) = storage.read(START, MAX_BYTES)? else { return Ok(None) };
    let seconds = parse_start(&bytes).with_context(|| {
        format!(
            "{} must hold one number, the run's start in Unix seconds with all its digits, \
             such as 1767225600.25; correct it",
            storage.locate(START)
        )
    })?;
    Ok(Some(WallTime::from_unix_seconds(seconds)))
}

/// What `DONE` holds.
pub struct Done {
    /// `None` if the file does not say.
    pub last_step: Option<Step>,
}

pub fn write_done(storage: &dyn Storage, last_step: Step) -> Result<()> {
    storage.publish(DONE, format!("{last_step}\n").as_bytes())
}

/// `None` unless the run is done.
pub fn read_done(storage: &dyn Storage) -> Result<Option<Done>> {
    let Some(bytes) = storage.read_range(DONE, 0, MAX_BYTES)? else { return Ok(None) };
    let last_step = only_number(&bytes).and_then(|number| number.parse().ok());
    Ok(Some(Done { last_step }))
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn start_is_read_as_people_save_it() {
        for text in [
            "1538000000.25",
            "\u{feff}1538000000.25\r\n\r\n",
            " \"1538000000,25\";;\n",
            "start\n1538000000.25\n",
            "1.53800000025e9",
        ] {
            assert_eq!(parse_start(text.as_bytes()), Some(1_538_000_000.25), "{text:?}");
        }
        for text in ["", "soon", "1.54E+09", "1538000000250", "2018-09-26", "1\n2", "1,538,000,000"] {
            assert_eq!(parse_start(text.as_bytes()), None, "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_damaged_start_is_refused_or_a_plausible_time(bytes in damaged(b"1538000000.25\n".into())) {
            prop_assert!(parse_start(&bytes).is_none_or(|seconds| (0.0..1e11).contains(&seconds)));
        }
    }
}
