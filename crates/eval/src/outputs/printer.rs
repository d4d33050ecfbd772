//! The rows on standard output.

use std::collections::BTreeMap;

use anyhow::Result;
use dawnwatch_core::run::clock::Clock;
use dawnwatch_core::run::results::Row;
use dawnwatch_core::run::score::{Score, Status};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_storage::Sharing;

use super::interface::{Output, OutputContext};

pub struct Printer<'a> {
    on_row: &'a dyn Fn(Row),
    clock: Clock,
    /// Whether this evaluator's own scores are partial, and so which table it prints.
    is_partial: bool,
    sharing: Sharing,
    /// Each step's last row, and when it was scored.
    latest: BTreeMap<Step, (Row, WallTime)>,
    unprinted: BTreeMap<Step, Row>,
}

impl<'a> Printer<'a> {
    pub fn new(on_row: &'a dyn Fn(Row), clock: Clock, is_partial: bool, sharing: Sharing) -> Self {
        Self { on_row, clock, is_partial, sharing, latest: BTreeMap::new(), unprinted: BTreeMap::new() }
    }
}

impl Output for Printer<'_> {
    fn insert(&mut self, score: &Score) {
        if score.status == Status::Abandoned {
            self.latest.remove(&score.step);
            self.unprinted.remove(&score.step);
        }
        if score.status != Status::Scored || score.tally.partial != self.is_partial {
            return;
        }
        let row = Row::of(score, self.clock);
        let is_new = match self.latest.insert(score.step, (row, score.evaluated_at)) {
            None => true,
            // A lone evaluator prints each score that it makes. Shared ones print each change in the table.
            Some((_, scored_at)) if self.sharing == Sharing::Alone => scored_at != score.evaluated_at,
            Some((earlier_row, _)) => earlier_row != row,
        };
        if is_new {
            self.unprinted.insert(score.step, row);
        }
    }

    fn write(&mut self, context: &mut OutputContext) -> Result<()> {
        let held_back = context.held_back_from.map(|step| self.unprinted.split_off(&step)).unwrap_or_default();
        std::mem::replace(&mut self.unprinted, held_back).into_values().for_each(self.on_row);
        Ok(())
    }
}
