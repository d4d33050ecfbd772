//! Fetches what a thread will need next while it computes, so that waiting for memory overlaps arithmetic.
//!
//! Nothing is ever read through these addresses, so they may outlive their memory.

use std::cell::Cell;

use crate::arena::LINE;
use crate::simd::prefetch;

/// More floats than this would push what is in use out of the second-level cache.
const MOST_FLOATS: usize = 256 * 1024;
const MOST_RUNS: usize = 12;
/// Lines are counted in this many parts, since one multiplication earns far less than a line.
const PARTS: usize = 1 << 16;
const LINE_BYTES: usize = LINE * size_of::<f32>();

/// The addresses from `next` to `end`.
#[derive(Clone, Copy)]
struct Run {
    next: usize,
    end: usize,
}

/// Runs of memory that will soon be needed.
pub struct PrefetchList {
    runs: [Run; MOST_RUNS],
    count: usize,
    floats: usize,
}

impl PrefetchList {
    pub const NOTHING: Self = Self { runs: [Run { next: 0, end: 0 }; MOST_RUNS], count: 0, floats: 0 };

    /// What does not fit is left out.
    pub fn push(&mut self, values: &[f32]) {
        if self.count < MOST_RUNS && self.floats + values.len() <= MOST_FLOATS {
            let range = values.as_ptr_range();
            self.runs[self.count] = Run { next: range.start.addr(), end: range.end.addr() };
            self.count += 1;
            self.floats += values.len();
        }
    }

    /// Fetches it evenly over this thread's next `work` vector multiplications.
    pub fn fetch_during(self, work: usize) {
        STATE.with(|state| {
            for (cell, run) in state.runs.iter().zip(self.runs) {
                cell.set(run);
            }
            state.count.set(self.count);
            state.current.set(Run { next: 0, end: 0 });
            state.rate.set((self.floats / LINE * PARTS).div_ceil(work.max(1)));
        });
    }
}

struct State {
    /// Those that have not begun, from the last one back.
    runs: [Cell<Run>; MOST_RUNS],
    count: Cell<usize>,
    current: Cell<Run>,
    /// Parts of a line for each vector multiplication.
    rate: Cell<usize>,
}

thread_local! {
    static STATE: State = const {
        State {
            runs: [const { Cell::new(Run { next: 0, end: 0 }) }; MOST_RUNS],
            count: Cell::new(0),
            current: Cell::new(Run { next: 0, end: 0 }),
            rate: Cell::new(0),
        }
    };
}

/// What an inner loop reports its work to. It cannot leave its thread.
#[derive(Clone, Copy)]
pub struct Lookahead(*const State);

impl Lookahead {
    #[inline(always)]
    pub fn of_this_thread() -> Self {
        Self(STATE.with(std::ptr::from_ref))
    }

    /// Fetches the lines that `work` vector multiplications have earned.
    #[inline(always)]
    pub fn advance(self, work: usize) {
        // SAFETY: the state has no destructor, so it lasts as long as its thread, which is this one.
        let state = unsafe { &*self.0 };
        if state.rate.get() == 0 {
            return;
        }
        // Rounded up each time, since a count that varied would be mispredicted.
        let lines = (work * state.rate.get()).div_ceil(PARTS);
        let Run { mut next, end } = state.current.get();
        let stop = end.min(next + lines * LINE_BYTES);
        while next < stop {
            prefetch(std::ptr::without_provenance(next));
            next += LINE_BYTES;
        }
        state.current.set(Run { next, end });
        if next >= end {
            match state.count.get().checked_sub(1) {
                Some(last) => {
                    state.count.set(last);
                    state.current.set(state.runs[last].get());
                }
                None => state.rate.set(0),
            }
        }
    }
}
