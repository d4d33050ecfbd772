//! A training step's units, recorded for the backward pass.
//!
//! Because the tape sees all the units, it can add gradients where they are computed. It also
//! drops each output that one cheap pass can recompute from the convolution's.

use std::rc::Rc;

use crate::buffer::Buffer;
use crate::conv::Algorithm;
use crate::norm::{BatchNorm, NormGradients, OutputGradient, ReluMask};
use crate::pool::{self, MaxPool, Selection};
use crate::shape::{GlobalPool, UnitShape, len_of};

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
}

pub struct UnitOutput<'a> {
    pub activation: Activation,
    /// Of the convolution's output over the batch.
    pub mean: &'a [f32],
    /// Biased.
    pub variance: &'a [f32],
}

#[derive(Clone, Copy)]
enum Source {
    Images,
    /// By its place on the tape.
    Unit(usize),
}

/// The images, or a unit's output.
#[derive(Clone)]
pub struct Activation {
    source: Source,
    values: Rc<Buffer>,
    dims: [usize; 4],
}

impl Activation {
    pub fn dims(&self) -> [usize; 4] {
        self.dims
    }

    pub fn global_pool(&self, summary: GlobalPool) -> Buffer {
        pool::global_pool(summary, &self.values, self.dims)
    }
}

struct Pooled {
    pool: MaxPool,
    selection: Selection,
}

/// What the backward pass needs of one unit.
struct Record<'a> {
    unit: Unit<'a>,
    input: Source,
    residual: Option<Source>,
    convolved: Buffer,
    pooled: Option<Pooled>,
    norm: BatchNorm,
    /// Kept only after a residual, and not always then.
    output: Option<Rc<Buffer>>,
    /// Of the output, from the later units that have been reversed so far.
    gradient: Option<Buffer>,
}

impl Record<'_> {
    /// What the batch norm is applied to.
    fn norm_input(&self) -> &[f32] {
        match &self.pooled {
            Some(pooled) => &pooled.selection.values,
            None => &self.convolved,
        }
    }

    fn compute_output(&self, residual: Option<&[f32]>) -> Rc<Buffer> {
        Rc::new(self.norm.apply(self.norm_input(), residual, self.unit.shape.relu))
    }

    /// The backward pass through all that follows the convolution. It replaces `convolved` by its
    /// gradient, and turns `gradient` from the output's into the residual's.
    fn reverse_activation(&mut self, gradient: &mut [f32]) -> NormGradients {
        let output = self.output.take();
        let mask = match &output {
            _ if !self.unit.shape.relu => ReluMask::NoRelu,
            Some(output) => ReluMask::FromOutput(output),
            None => ReluMask::Recomputed,
        };
        let parameters = self.norm.parameter_gradients(self.norm_input(), gradient, mask);
        let output_gradient = OutputGradient { values: gradient, mask };
        if let Some(Pooled { pool, mut selection }) = self.pooled.take() {
            // Every value counts in the mean and variance, but only the selected ones have an output.
            self.norm.input_gradient(&mut selection.values, None, Some(output_gradient));
            self.norm.input_gradient(&mut self.convolved, Some(&parameters), None);
            pool.add_gradient(&selection.values, &selection.taps, &mut self.convolved);
        } else {
            self.norm.input_gradient(&mut self.convolved, Some(&parameters), Some(output_gradient));
        }
        parameters
    }
}

/// Each method panics if a slice or an activation does not have the size that its shape gives it.
pub struct Tape<'a> {
    images: Rc<Buffer>,
    records: Vec<Record<'a>>,
    large_output: usize,
}

impl<'a> Tape<'a> {
    /// An empty tape, and the images as the first unit's input.
    ///
    /// `large_output` trades memory for time, and changes no result. In a chain of residual outputs
    /// with more floats than that, every other one is recomputed instead of kept.
    pub fn new(images: &[f32], dims: [usize; 4], large_output: usize) -> (Self, Activation) {
        assert_eq!(images.len(), len_of(dims), "the images have the wrong length");
        let images = Rc::new(Buffer::copy_of(images));
        let activation = Activation { source: Source::Images, values: images.clone(), dims };
        (Self { images, records: Vec::new(), large_output }, activation)
    }

    /// Runs a unit and records it.
    pub fn forward(&mut self, unit: Unit<'a>, input: Activation, residual: Option<Activation>) -> UnitOutput<'_> {
        let Unit { shape, parameters, .. } = unit;
        let conv = &shape.conv;
        assert_eq!(input.dims, conv.input_dims(), "the input has the wrong shape");
        if let Some(residual) = &residual {
            assert!(shape.pool.is_none(), "a residual would have to be added before pooling");
            assert_eq!(residual.dims, conv.output_dims(), "the residual has the wrong shape");
        }
        let algorithm = Algorithm::for_training(conv);
        let (convolved, moments) =
            algorithm.forward_with_moments(conv, &input.values, &algorithm.pack(conv, parameters.kernel));
        // So that the output can take its place while that is in cache.
        drop(input.values);
        let norm = BatchNorm::new(&moments, conv.output_pixels(), parameters.gamma, parameters.beta, shape.epsilon);
        let pooled = shape.pool.map(|window| {
            let pool = MaxPool { input: conv.output_dims(), window };
            Pooled { pool, selection: pool.select(&convolved, &norm.scale) }
        });
        let mut record = Record {
            unit,
            input: input.source,
            residual: residual.as_ref().map(|residual| residual.source),
            convolved,
            pooled,
            norm,
            output: None,
            gradient: None,
        };
        let values = record.compute_output(residual.as_ref().map(|residual| &residual.values[..]));
        if let Some(residual) = residual
            && (values.len() <= self.large_output || !self.is_cheap_to_get(residual.source))
        {
            record.output = Some(values.clone());
        }
        let index = self.records.len();
        self.records.push(record);
        let BatchNorm { mean, variance, .. } = &self.records[index].norm;
        let activation = Activation { source: Source::Unit(index), values, dims: shape.output_dims() };
        UnitOutput { activation, mean, variance }
    }

    /// Each unit's gradients, in the order that the units ran, or `None` for one that does not learn.
    /// `summary_gradient` is the gradient of `last.summarise(summary)`.
    pub fn backward(
        mut self,
        last: Activation,
        summary: GlobalPool,
        summary_gradient: &[f32],
    ) -> Vec<Option<Parameters<Buffer>>> {
        if let Some(record) = self.learning_record(last.source) {
            record.gradient = Some(pool::summary_gradient(summary, &last.values, last.dims, summary_gradient));
        }
        drop(last);
        let mut gradients = Vec::new();
        while let Some(record) = self.records.pop() {
            gradients.push(self.reverse(record));
        }
        gradients.reverse();
        gradients
    }

    /// The backward pass through one unit, which has left the tape.
    fn reverse(&mut self, mut record: Record) -> Option<Parameters<Buffer>> {
        if let Some(residual) = record.residual
            && record.output.is_none()
        {
            record.output = Some(record.compute_output(Some(&self.values_of(residual))));
        }
        let mut gradient = record.gradient.take()?;
        let norm = record.reverse_activation(&mut gradient);
        let gamma = Buffer::copy_of(&norm.gamma);
        let beta = Buffer::copy_of(&norm.beta);
        if let Some(shortcut) = record.residual.and_then(|source| self.learning_record(source)) {
            assert!(shortcut.gradient.is_none(), "a shortcut is its value's last use");
            shortcut.gradient = Some(gradient);
        } else {
            // So that the buffers below can take its place.
            drop(gradient);
        }
        let conv = &record.unit.shape.conv;
        let algorithm = Algorithm::for_training(conv);
        let kernel = algorithm.weight_gradient(conv, &self.values_of(record.input), &record.convolved);
        if let Some(input) = self.learning_record(record.input) {
            let earlier = input.gradient.take();
            input.gradient =
                Some(algorithm.input_gradient(conv, &record.convolved, record.unit.parameters.kernel, earlier));
        }
        Some(Parameters { kernel, gamma, beta })
    }

    /// Whether `values_of` takes at most one pass.
    fn is_cheap_to_get(&self, source: Source) -> bool {
        match source {
            Source::Images => true,
            Source::Unit(index) => self.records[index].residual.is_none() || self.records[index].output.is_some(),
        }
    }

    /// Recomputes an output that was not kept. One that follows a residual is then kept, since its
    /// own unit's ReLU needs it next.
    fn values_of(&mut self, source: Source) -> Rc<Buffer> {
        let Source::Unit(index) = source else { return self.images.clone() };
        if let Some(output) = &self.records[index].output {
            return output.clone();
        }
        let Some(residual) = self.records[index].residual else { return self.records[index].compute_output(None) };
        let residual = self.values_of(residual);
        let output = self.records[index].compute_output(Some(&residual));
        self.records[index].output = Some(output.clone());
        output
    }

    /// The record of a unit that learns, and so needs the gradient of its output.
    fn learning_record(&mut self, source: Source) -> Option<&mut Record<'a>> {
        let Source::Unit(index) = source else { return None };
        let record = &mut self.records[index];
        record.unit.learns.then_some(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{POINTWISE, conv_shape};

    /// Which outputs are kept in a chain of four residual units, each with 32 floats of output.
    fn kept_outputs(large_output: usize) -> Vec<bool> {
        let dims = [2, 4, 4, 1];
        let shape = UnitShape { conv: conv_shape(dims, 1, POINTWISE), epsilon: 1e-5, relu: true, pool: None };
        let parameters = Parameters::<&[f32]> { kernel: &[1.0], gamma: &[1.0], beta: &[0.0] };
        let (mut tape, mut last) = Tape::new(&[0.5; 32], dims, large_output);
        for _ in 0..4 {
            last = tape.forward(Unit { shape, parameters, learns: true }, last.clone(), Some(last)).activation;
        }
        tape.records.iter().map(|record| record.output.is_some()).collect()
    }

    #[test]
    fn only_every_other_large_output_is_kept() {
        assert_eq!(kept_outputs(32), [true; 4]);
        assert_eq!(kept_outputs(31), [false, true, false, true]);
    }
}
