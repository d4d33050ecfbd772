//! The `START` and `DONE` files of another trainer's run.

use std::time::Duration;

use anyhow::Result;
use dawnwatch_core::run::{clock, names};
use dawnwatch_core::units::WallTime;
use dawnwatch_storage::{Entry, Storage};

/// How far `START`'s modification time may lie from its content in a directory that was not copied.
pub const START_TOLERANCE: Duration = Duration::from_secs(2);
/// How far another host's clock may be ahead without anything being wrong.
const USUAL_CLOCK_SKEW: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct StartFile {
    pub content: WallTime,
    pub modified: WallTime,
}

impl StartFile {
    /// `None` also while the file is empty, as it is for a moment when it is written in place.
    pub fn read(storage: &dyn Storage) -> Result<Option<Self>> {
        let Some(file) = storage.stat(names::START)?.filter(|file| file.size > 0) else { return Ok(None) };
        Ok(clock::read_start(storage)?.map(|content| Self { content, modified: file.modified.into() }))
    }

    /// Whether modification times can be compared with what it holds.
    pub fn has_kept_its_time(self) -> bool {
        self.content.abs_diff(self.modified) <= START_TOLERANCE
    }

    pub fn is_in_the_future(self) -> bool {
        self.content.duration_since(WallTime::now()) > USUAL_CLOCK_SKEW
    }

    /// No run has begun at a time in the future, so that tells nothing of a file.
    pub fn is_later_than(self, file: &Entry) -> bool {
        let is_later = self.content.duration_since(file.modified.into()) > START_TOLERANCE;
        is_later && self.has_kept_its_time() && !self.is_in_the_future()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DoneFile {
    Absent,
    /// It is left from an earlier run.
    OlderThanStart,
    Present,
}

impl DoneFile {
    pub fn read(storage: &dyn Storage) -> Result<Self> {
        let Some(done) = storage.stat(names::DONE)? else { return Ok(Self::Absent) };
        let is_left_over = StartFile::read(storage)?.is_some_and(|start| start.is_later_than(&done));
        Ok(if is_left_over { Self::OlderThanStart } else { Self::Present })
    }
}
