//! The runs of a sweep each have a thread, and take turns at the work that needs the cores and the memory.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use dawnwatch_runs::directory::TrainerState;
use dawnwatch_storage::locked;

/// Whether its run has finished, and its number. The lowest comes first.
type Ticket = (bool, u64);

#[derive(Default)]
pub struct Turns {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: BTreeSet<Ticket>,
    issued: u64,
    is_taken: bool,
}

/// What a run's thread is doing, for the thread that shows it.
#[derive(Clone, Copy)]
pub struct Activity {
    pub is_working: bool,
    pub last_work: Instant,
    pub backlog: usize,
    /// `None` until the run is open.
    pub trainer: Option<TrainerState>,
    /// Set by the sweep, when another run needs its place.
    pub should_leave: bool,
}

impl Default for Activity {
    fn default() -> Self {
        Self { is_working: false, last_work: Instant::now(), backlog: 0, trainer: None, should_leave: false }
    }
}

/// One run's place.
pub struct Seat<'a> {
    turns: &'a Turns,
    is_live: bool,
    ticket: Cell<Option<Ticket>>,
    has_asked: Cell<bool>,
    pub activity: Arc<Mutex<Activity>>,
}

impl<'a> Seat<'a> {
    pub fn new(turns: &'a Turns, is_live: bool, activity: Arc<Mutex<Activity>>) -> Self {
        Self { turns, is_live, ticket: Cell::new(None), has_asked: Cell::new(false), activity }
    }

    fn line_up(&self, queue: &mut Queue) {
        if self.ticket.get().is_none() {
            queue.issued += 1;
            self.ticket.set(Some((!self.is_live, queue.issued)));
            queue.waiting.extend(self.ticket.get());
        }
    }

    fn is_next(&self, queue: &Queue) -> bool {
        !queue.is_taken && queue.waiting.first().copied() == self.ticket.get()
    }

    /// Takes the turn if it is this run's, until the tick ends. Otherwise it lines up.
    pub fn try_take(&self) -> bool {
        let (mut queue, mut activity) = (locked(&self.turns.queue), locked(&self.activity));
        self.has_asked.set(true);
        if !activity.is_working {
            self.line_up(&mut queue);
            if self.is_next(&queue) {
                queue.waiting.pop_first();
                self.ticket.set(None);
                (queue.is_taken, activity.is_working) = (true, true);
            }
        }
        activity.is_working
    }

    /// Returns once the turn can be taken, or after this long.
    pub fn wait(&self, patience: Duration) {
        let waited = self.turns.changed.wait_timeout_while(locked(&self.turns.queue), patience, |it| !self.is_next(it));
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    pub fn take(&self) {
        while !self.try_take() {
            self.wait(Duration::from_secs(60));
        }
    }

    /// Gives the turn up. A run that `goes_on` after its work lines up at once, so that no finished run slips in.
    pub fn end_tick(&self, goes_on: bool) {
        let (mut queue, mut activity) = (locked(&self.turns.queue), locked(&self.activity));
        if std::mem::take(&mut activity.is_working) {
            (queue.is_taken, activity.last_work) = (false, Instant::now());
        }
        if self.has_asked.take() && goes_on {
            self.line_up(&mut queue);
        } else if let Some(ticket) = self.ticket.take() {
            queue.waiting.remove(&ticket);
        }
        self.turns.changed.notify_all();
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.end_tick(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_runs_take_turns_and_come_before_a_finished_one() {
        let turns = Turns::default();
        let seats = [false, true, true].map(|is_live| Seat::new(&turns, is_live, Arc::default()));
        let mut left = [3, 3, 2];
        let mut order = Vec::new();
        while left != [0; 3] {
            let taken = Vec::from_iter((0..3).filter(|&run| left[run] > 0 && seats[run].try_take()));
            let [run] = taken[..] else { panic!("{taken:?} have the turn") };
            left[run] -= 1;
            seats[run].end_tick(left[run] > 0);
            order.push(run);
        }
        assert_eq!(order, [0, 1, 2, 1, 2, 1, 0, 0]);
    }
}
