//! Cuts a batch into slabs: runs of images that stay in one core's cache through all the steps of a unit's pass.
//!
//! Each task takes one part of the batch, slab by slab. A batch that is too small for that is a single slab, and all
//! the threads share each of its steps.

use std::ops::Range;

use crate::conv::Algorithm;
use crate::gemm::ROW_MULTIPLE;
use crate::parallel::{self, blocks, on_this_thread};
use crate::patches::Patches;
use crate::shape::{ConvShape, UnitShape};

/// Floats of a slab's input or output, whichever is larger.
const SLAB_FLOATS: usize = 16 * 1024;
/// A slab may be larger, to have this many pixels or tiles: all the weights are read once for each slab.
const SLAB_ROWS: usize = 3 * ROW_MULTIPLE;

/// Large tiles fill the cache sooner, so a layer with few weights is better off reading them more often.
fn slab_rows(conv: &ConvShape, algorithm: Algorithm) -> usize {
    if !Algorithm::LARGE_TILES.contains(&algorithm) {
        return SLAB_ROWS;
    }
    ((conv.inputs * conv.outputs).isqrt() / 64 * ROW_MULTIPLE).clamp(ROW_MULTIPLE, SLAB_ROWS)
}

#[derive(Clone, Copy)]
pub struct Slabs {
    /// A pointwise convolution's pixels count as images here, since it can be cut anywhere.
    conv: ConvShape,
    parts: usize,
    slab_images: usize,
    is_shared: bool,
}

/// Some images of a batch, or of one of its parts.
#[derive(Clone)]
pub struct Slab {
    images: Range<usize>,
    out_of: usize,
}

impl Slab {
    pub const WHOLE: Self = Self { images: 0..1, out_of: 1 };

    /// The slab's share of a tensor of `len` values.
    fn range(&self, len: usize) -> Range<usize> {
        let image_len = len / self.out_of;
        self.images.start * image_len..self.images.end * image_len
    }

    pub fn len_in(&self, len: usize) -> usize {
        self.range(len).len()
    }

    pub fn of<'a, T>(&self, values: &'a [T]) -> &'a [T] {
        &values[self.range(values.len())]
    }

    pub fn of_mut<'a, T>(&self, values: &'a mut [T]) -> &'a mut [T] {
        let range = self.range(values.len());
        &mut values[range]
    }
}

/// One slab of a task's part.
pub struct SlabJob {
    pub conv: ConvShape,
    pub in_batch: Slab,
    pub in_part: Slab,
}

impl Slabs {
    pub fn new(shape: &UnitShape, algorithm: Algorithm) -> Self {
        let mut conv = shape.conv;
        conv.assert_valid();
        if Patches::new(&conv).is_the_input() && shape.pool.is_none() {
            conv = ConvShape { batch: conv.output_pixels(), height: 1, width: 1, ..conv };
        }
        let threads = parallel::threads();
        let rows = algorithm.rows(&conv);
        // A part has a gradient of the weights to itself, which must cost little beside the work on its rows.
        let part_rows = conv.inputs.max(conv.outputs);
        let is_even = conv.batch.is_multiple_of(threads) || conv.batch >= 8 * threads;
        if !is_even || 2 * rows < threads * part_rows {
            return Self { conv, parts: 1, slab_images: conv.batch, is_shared: true };
        }
        // Several parts a thread, so that a thread that shares its core does not delay the others.
        let parts_each = if threads == 1 { 1 } else { (rows / (threads * 8 * part_rows)).clamp(1, 4) };
        let image = ConvShape { batch: 1, ..conv };
        let in_cache = SLAB_FLOATS / image.input_len().max(image.output_len());
        let mut slab_images = in_cache.max(slab_rows(&conv, algorithm) / algorithm.rows(&image)).max(1);
        if slab_images > ROW_MULTIPLE {
            slab_images -= slab_images % ROW_MULTIPLE;
        }
        Self { conv, parts: threads * parts_each.min(conv.batch / threads), slab_images, is_shared: false }
    }

    /// Whether there is one slab, for all the threads.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    fn part(&self, index: usize) -> Range<usize> {
        self.conv.batch * index / self.parts..self.conv.batch * (index + 1) / self.parts
    }

    /// Gives out each part's share of a tensor. Those of an empty one are empty.
    pub fn split<'a, T>(&self, mut values: &'a mut [T]) -> impl Iterator<Item = &'a mut [T]> + use<'a, T> {
        let slabs = *self;
        let image_len = values.len() / self.conv.batch;
        (0..self.parts).map(move |index| {
            values.split_off_mut(..slabs.part(index).len() * image_len).expect("the parts add up to the batch")
        })
    }

    /// Calls `task` for each part, with its slabs and its item of `targets`. Returns the results in order.
    pub fn run<T: Send, R: Send>(
        &self,
        targets: impl Iterator<Item = T>,
        task: impl Fn(&[SlabJob], T) -> R + Sync,
    ) -> Vec<R> {
        let mut jobs: Vec<_> = targets.map(|target| (Some(target), None)).collect();
        assert_eq!(jobs.len(), self.parts, "the targets have the wrong length");
        parallel::for_each_chunk(&mut jobs, 1, |index, job| {
            let (target, result) = &mut job[0];
            let mut work = || target.take().map(|target| task(&self.jobs(index), target));
            *result = if self.is_shared { work() } else { on_this_thread(work) };
        });
        jobs.into_iter().filter_map(|(_, result)| result).collect()
    }

    fn jobs(&self, index: usize) -> Vec<SlabJob> {
        let part = self.part(index);
        let job = |images: Range<usize>| SlabJob {
            conv: ConvShape { batch: images.len(), ..self.conv },
            in_part: Slab { images: images.start - part.start..images.end - part.start, out_of: part.len() },
            in_batch: Slab { images, out_of: self.conv.batch },
        };
        blocks(part.clone(), self.slab_images).map(job).collect()
    }
}
