//! Sums over the pixels of a tensor, channel by channel.

use crate::buffer::Buffer;
use crate::parallel;

/// Rows in one task.
pub const TASK_ROWS: usize = 64;

/// A row is enough whole pixels that even few channels make a loop long enough to vectorise.
fn row_len(channels: usize) -> usize {
    channels * 256usize.div_ceil(channels)
}

/// Each channel's value, repeated to fill a row.
pub fn as_row(values: impl Iterator<Item = f32>) -> Vec<f32> {
    let values: Vec<_> = values.collect();
    values.repeat(row_len(values.len()) / values.len())
}

/// Two sums for each channel.
pub struct ChannelSums {
    channels: usize,
    /// A row of first sums, and then a row of second ones.
    rows: Vec<f64>,
}

impl ChannelSums {
    pub fn new(channels: usize) -> Self {
        Self { channels, rows: vec![0.0; 2 * row_len(channels)] }
    }

    pub fn channels(&self) -> usize {
        self.channels
    }

    /// The sum of several, in order. There is at least one.
    pub fn total(parts: impl IntoIterator<Item = Self>) -> Self {
        let add = |mut total: Self, part: Self| {
            for (total, value) in total.rows.iter_mut().zip(part.rows) {
                *total += value;
            }
            total
        };
        parts.into_iter().reduce(add).expect("there are no sums")
    }

    /// Adds each channel's values, and their squares.
    pub fn add_moments(&mut self, values: &[f32]) {
        const AT_ONCE: usize = 4;
        let width = row_len(self.channels);
        let mut task_sums = self.task_sums(values.len());
        parallel::for_each_chunk(&mut task_sums, 2 * width, |task, sums| {
            sums.fill(0.0);
            let (sums, squares) = sums.split_at_mut(width);
            let mut groups =
                values[parallel::block(task, TASK_ROWS * width, values.len())].chunks_exact(AT_ONCE * width);
            vectorized!(|_| {
                // Several rows at a time save most of the sums' loads and stores.
                for group in &mut groups {
                    add_moments::<AT_ONCE>(sums, squares, group);
                }
                for row in groups.remainder().chunks(width) {
                    add_moments::<1>(sums, squares, row);
                }
            })
        });
        self.add_task_sums(&task_sums);
    }

    /// Room for the two rows of each task, when there are `len` values.
    pub fn task_sums(&self, len: usize) -> Buffer {
        Buffer::new(len.div_ceil(TASK_ROWS * row_len(self.channels)) * self.rows.len())
    }

    pub fn add_task_sums(&mut self, task_sums: &[f32]) {
        vectorized!(|_| for sums in task_sums.chunks(self.rows.len()) {
            for (total, &value) in self.rows.iter_mut().zip(sums) {
                *total += f64::from(value);
            }
        });
    }

    pub fn of_channel(&self, channel: usize) -> [f64; 2] {
        let (first, second) = self.rows.split_at(self.rows.len() / 2);
        [first, second].map(|row| row[channel..].iter().step_by(self.channels).sum())
    }
}

#[inline(always)]
fn add_moments<const ROWS: usize>(sums: &mut [f32], squares: &mut [f32], rows: &[f32]) {
    let len = rows.len() / ROWS;
    let [sums, squares] = [&mut sums[..len], &mut squares[..len]];
    let rows: [&[f32]; ROWS] = std::array::from_fn(|row| &rows[row * len..][..len]);
    for i in 0..len {
        let mut sum = sums[i];
        let mut square = squares[i];
        for row in 0..ROWS {
            sum += rows[row][i];
            square += rows[row][i] * rows[row][i];
        }
        sums[i] = sum;
        squares[i] = square;
    }
}
