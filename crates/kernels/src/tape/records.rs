//! What the tape keeps of each unit, and computing again what it does not.

use std::ops::Deref;

use crate::bf16::Precision;
use crate::buffer::{Buffer, ByteBuffer};
use crate::conv::Algorithm;
use crate::lookahead::PrefetchList;
use crate::norm::{BatchNorm, NormGradients};
use crate::pool;
use crate::shape::{GlobalPool, UnitShape, len_of};
use crate::slabs::Slab;

/// The `large_output` for [`Tape::new`] in training: 16 MiB of floats.
pub const LARGE_OUTPUT: usize = 1 << 22;

/// A unit's learnt tensors, or their gradients.
#[derive(Clone, Copy, Debug)]
pub struct Parameters<T> {
    /// In the order that [`crate::ConvShape`] gives.
    pub kernel: T,
    pub gamma: T,
    pub beta: T,
}

impl<T> Parameters<T> {
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Parameters<U> {
        Parameters { kernel: convert(self.kernel), gamma: convert(self.gamma), beta: convert(self.beta) }
    }

    pub fn as_ref(&self) -> Parameters<&T> {
        Parameters { kernel: &self.kernel, gamma: &self.gamma, beta: &self.beta }
    }

    pub fn into_array(self) -> [T; 3] {
        [self.kernel, self.gamma, self.beta]
    }
}

/// A unit in one training step.
#[derive(Clone, Copy)]
pub struct Unit<'a> {
    pub shape: UnitShape,
    pub parameters: Parameters<&'a [f32]>,
    /// Units that do not learn must come first.
    pub learns: bool,
    pub precision: Precision,
}

impl Unit<'_> {
    pub(super) fn algorithm(&self) -> Algorithm {
        Algorithm::for_training(&self.shape.conv, self.precision)
    }

    /// Winograd's rounding in bf16 is little in a gradient, but it would switch many ReLUs and max pools.
    pub(super) fn forward_algorithm(&self) -> Algorithm {
        let algorithm = self.algorithm();
        if algorithm.is_winograd() { Algorithm::for_training(&self.shape.conv, Precision::F32) } else { algorithm }
    }
}

pub struct UnitOutput<'a> {
    pub activation: Activation,
    /// Over the batch, of what the batch norm is given.
    pub mean: &'a [f32],
    /// Biased.
    pub variance: &'a [f32],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Images,
    /// By its place on the tape.
    Unit(usize),
}

/// The images, or a unit's output.
#[derive(Clone, Copy)]
pub struct Activation {
    pub(super) source: Source,
    pub(super) dims: [usize; 4],
}

impl Activation {
    pub fn dims(&self) -> [usize; 4] {
        self.dims
    }
}

/// What the backward pass needs of one unit.
pub(super) struct Record<'a> {
    pub(super) unit: Unit<'a>,
    pub(super) input: Source,
    pub(super) residual: Option<Source>,
    /// Whether no earlier unit has the same input. This one then completes the input's gradient.
    pub(super) is_first_reader: bool,
    /// The convolution's output, or the values that the pool selected from it.
    pub(super) norm_input: Buffer,
    /// Where the selected values came from. Empty without a pool.
    pub(super) taps: ByteBuffer,
    /// The convolution's output, if it is pooled and yet all of it counts in the batch's statistics. Otherwise empty.
    pub(super) unpooled: Buffer,
    pub(super) norm: BatchNorm,
    /// Kept only for the last unit, and at times after a residual.
    pub(super) output: Option<Buffer>,
    /// Of the output, from the later units that have been reversed so far.
    pub(super) gradient: Option<Buffer>,
    /// Known once `gradient` is complete, and has been taken back through the nonlinearity.
    pub(super) norm_gradients: Option<NormGradients>,
}

/// A slab of an activation.
pub(super) enum Values<'a> {
    Kept(&'a [f32]),
    Computed(Buffer),
}

impl Deref for Values<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match self {
            Self::Kept(values) => values,
            Self::Computed(values) => values,
        }
    }
}

/// Each method panics if a slice or an activation does not have the size that its shape gives it.
pub struct Tape<'a> {
    pub(super) images: &'a [f32],
    pub(super) records: Vec<Record<'a>>,
    pub(super) large_output: usize,
}

impl<'a> Tape<'a> {
    /// An empty tape, and the images as the first unit's input.
    ///
    /// `large_output` trades memory for time, and changes no result. In a chain of residual outputs
    /// with more floats than that, every other one is computed again instead of kept.
    pub fn new(images: &'a [f32], dims: [usize; 4], large_output: usize) -> (Self, Activation) {
        assert_eq!(images.len(), len_of(dims), "the images have the wrong length");
        (Self { images, records: Vec::new(), large_output }, Activation { source: Source::Images, dims })
    }

    /// It keeps that output, which the backward pass begins with.
    pub fn global_pool(&mut self, last: Activation, summary: GlobalPool) -> Buffer {
        if let (Source::Unit(index), Values::Computed(output)) = (last.source, self.values(last.source, &Slab::WHOLE)) {
            self.records[index].output = Some(output);
        }
        pool::global_pool(summary, &self.values(last.source, &Slab::WHOLE), last.dims)
    }

    /// The record of an output that is not kept, or else the values.
    pub(super) fn look_up(&self, source: Source) -> Result<&[f32], &Record<'a>> {
        match source {
            Source::Images => Ok(self.images),
            Source::Unit(index) => self.records[index].output.as_deref().ok_or(&self.records[index]),
        }
    }

    pub(super) fn values(&self, source: Source, slab: &Slab) -> Values<'_> {
        match self.look_up(source) {
            Ok(kept) => Values::Kept(slab.of(kept)),
            Err(record) => {
                let mut output = Buffer::new(slab.len_in(record.norm_input.len()));
                self.compute_output(record, slab, &mut output);
                Values::Computed(output)
            }
        }
    }

    pub(super) fn compute_output(&self, record: &Record, slab: &Slab, output: &mut [f32]) {
        let residual = record.residual.map(|source| self.values(source, slab));
        record.norm.apply(slab.of(&record.norm_input), residual.as_deref(), record.unit.shape.nonlinearity, output);
    }

    /// Lists the memory that [`Self::values`] will read.
    pub(super) fn prefetch_values(&self, source: Source, slab: &Slab, prefetch: &mut PrefetchList) {
        match self.look_up(source) {
            Ok(kept) => prefetch.push(slab.of(kept)),
            Err(record) => {
                prefetch.push(slab.of(&record.norm_input));
                if let Some(residual) = record.residual {
                    self.prefetch_values(residual, slab, prefetch);
                }
            }
        }
    }
}
