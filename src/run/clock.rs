//! `START` and `DONE`: when a run began, and that it ended.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use dawnwatch_storage::Storage;

use super::names::{DONE, START};
use crate::config::text;

const MAX_BYTES: u64 = 4096;

/// Which hours the results show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Clock {
    #[default]
    Wall,
    Train,
}

/// Unix seconds, to the microsecond so that they survive being written down.
pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as f64 / 1e6
}

pub fn write_start(storage: &dyn Storage, seconds: f64) -> Result<()> {
    storage.publish(START, format!("{seconds:.6}\n").as_bytes())
}

/// The one line that begins with a digit; others may be titles or blank.
fn only_number(bytes: &[u8]) -> Option<String> {
    let text = text::decode(bytes);
    let mut numbers = text.lines().map(text::only_cell).filter(|cell| cell.starts_with(|c: char| c.is_ascii_digit()));
    numbers.next().filter(|_| numbers.next().is_none()).map(|cell| cell.replace(',', "."))
}

fn parse_start(bytes: &[u8]) -> Option<f64> {
    let number = only_number(bytes)?;
    // A spreadsheet's 1.77E+09 has lost months; milliseconds would be past the year 5000.
    let rounded = number.split_once(['e', 'E']).is_some_and(|(digits, _)| digits.len() < 11);
    number.parse().ok().filter(|seconds| !rounded && (0.0..1e11).contains(seconds))
}

pub fn read_start(storage: &dyn Storage) -> Result<Option<f64>> {
    let parse = |bytes: Vec<u8>| {
        parse_start(&bytes).with_context(|| {
            format!(
                "{} must hold one number, the run's start in Unix seconds with all its digits, \
                 such as 1767225600.25; correct it",
                storage.locate(START)
            )
        })
    };
    storage.read(START, MAX_BYTES)?.map(parse).transpose()
}

pub fn write_done(storage: &dyn Storage, last_step: u64) -> Result<()> {
    storage.publish(DONE, format!("{last_step}\n").as_bytes())
}

/// `Some` if the run is done, with its last step unless the file does not say.
pub fn read_done(storage: &dyn Storage) -> Result<Option<Option<u64>>> {
    let bytes = storage.read_range(DONE, 0, MAX_BYTES)?;
    Ok(bytes.map(|bytes| only_number(&bytes)?.parse().ok()))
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
