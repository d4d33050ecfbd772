//! A training step's units, recorded for the way back.
//!
//! Seeing all of them lets it add gradients where they are computed, and keep only the outputs
//! that are not one cheap pass away from a convolution's.

use std::rc::Rc;

use super::buffer::Buffer;
use super::conv::Algorithm;
use super::norm::{Gate, Normalization};
use super::pool::{self, MaxPool};
use crate::shape::{Summary, UnitShape};

/// Of outputs with more floats than this, only every other one is kept. Tests' tensors are small.
const LARGE_OUTPUT: usize = if cfg!(test) { 2000 } else { 1 << 22 };

/// The images, or a unit's output.
#[derive(Clone)]
pub struct Value {
    /// The unit that gave it.
    source: Option<usize>,
    values: Rc<Buffer>,
    pub dims: [usize; 4],
}

impl Value {
    pub fn summary(&self, summary: Summary) -> Buffer {
        pool::summarise(summary, &self.values, self.dims)
    }
}

/// A unit's kernel, gamma and beta, or their gradients.
pub type Parameters<T> = [T; 3];

struct Pooled {
    pool: MaxPool,
    chosen: Buffer,
    winners: Vec<u8>,
}

struct Record<'a> {
    shape: UnitShape,
    kernel: &'a [f32],
    learns: bool,
    input: Option<usize>,
    residual: Option<Option<usize>>,
    convolved: Buffer,
    pooled: Option<Pooled>,
    normalization: Normalization,
    /// Kept only after a residual, and not always then.
    output: Option<Rc<Buffer>>,
    gradient: Option<Buffer>,
}

impl Record<'_> {
    fn normalized(&self, residual: Option<&[f32]>) -> Rc<Buffer> {
        let values = self.pooled.as_ref().map_or(&self.convolved, |pooled| &pooled.chosen);
        Rc::new(self.normalization.apply(values, residual, self.shape.relu))
    }

    /// Turns `convolved` into its gradient, and `gradient` into the residual's. Returns those of gamma and beta.
    fn reverse_activation(&mut self, gradient: &mut [f32]) -> [Buffer; 2] {
        let (norm, output) = (&self.normalization, self.output.take());
        let gate = match &output {
            _ if !self.shape.relu => Gate::Open,
            Some(output) => Gate::Output(output),
            None => Gate::Recomputed,
        };
        let totals = norm.totals(self.pooled.as_ref().map_or(&self.convolved, |pooled| &pooled.chosen), gradient, gate);
        match self.pooled.take() {
            Some(Pooled { pool, mut chosen, winners }) => {
                norm.differentiate(&mut chosen, None, Some((gradient, gate)));
                norm.differentiate(&mut self.convolved, Some(&totals), None);
                pool.spread(&chosen, &winners, &mut self.convolved);
            }
            None => norm.differentiate(&mut self.convolved, Some(&totals), Some((gradient, gate))),
        }
        [totals.of_gamma, totals.of_beta].map(|values| Buffer::copy_of(&values))
    }
}

pub struct Tape<'a> {
    images: Rc<Buffer>,
    records: Vec<Record<'a>>,
}

impl<'a> Tape<'a> {
    pub fn new(images: &[f32], dims: [usize; 4]) -> (Self, Value) {
        let images = Rc::new(Buffer::copy_of(images));
        (Self { images: images.clone(), records: Vec::new() }, Value { source: None, values: images, dims })
    }

    /// The unit's output, and the batch's mean and biased variance. Units that do not learn must come first.
    pub fn unit(
        &mut self,
        (shape, learns): (UnitShape, bool),
        [kernel, gamma, beta]: Parameters<&'a [f32]>,
        input: Value,
        residual: Option<Value>,
    ) -> (Value, [&[f32]; 2]) {
        assert!(shape.pool.is_none() || residual.is_none(), "a residual would have to be added before pooling");
        let (conv, algorithm) = (&shape.conv, Algorithm::for_training(&shape.conv));
        let (convolved, moments) = algorithm.forward_with_moments(conv, &input.values, &algorithm.pack(conv, kernel));
        // So that the output can take its place while that is in cache.
        drop(input.values);
        let normalization = Normalization::new(&moments, conv.output_pixels(), gamma, beta, shape.epsilon);
        let pooled = shape.pool.map(|window| {
            let pool = MaxPool { input: conv.output_dims(), window };
            let (chosen, winners) = pool.choose(&convolved, &normalization.scale);
            Pooled { pool, chosen, winners }
        });
        let mut record = Record {
            shape,
            kernel,
            learns,
            input: input.source,
            residual: residual.as_ref().map(|residual| residual.source),
            convolved,
            pooled,
            normalization,
            output: None,
            gradient: None,
        };
        let values = record.normalized(residual.as_ref().map(|residual| &residual.values[..]));
        let is_cheap = |source: Option<usize>| {
            source
                .map(|index| &self.records[index])
                .is_none_or(|source| source.residual.is_none() || source.output.is_some())
        };
        record.output =
            record.residual.filter(|&source| values.len() <= LARGE_OUTPUT || !is_cheap(source)).map(|_| values.clone());
        drop(residual);
        let index = self.records.len();
        self.records.push(record);
        let Normalization { mean, variance, .. } = &self.records[index].normalization;
        (Value { source: Some(index), values, dims: shape.output_dims() }, [mean, variance])
    }

    /// One that follows a residual is then kept, since its own unit's ReLU needs it next.
    fn output(&mut self, source: Option<usize>) -> Rc<Buffer> {
        let Some(index) = source else { return self.images.clone() };
        match (&self.records[index].output, self.records[index].residual) {
            (Some(output), _) => output.clone(),
            (None, None) => self.records[index].normalized(None),
            (None, Some(residual)) => {
                let residual = self.output(residual);
                let record = &mut self.records[index];
                let output = record.normalized(Some(&residual));
                record.output.insert(output).clone()
            }
        }
    }

    /// Where a unit's gradient gathers, if it needs one.
    fn gradient_of(&mut self, source: Option<usize>) -> Option<&mut Option<Buffer>> {
        Some(&mut self.records[source?]).filter(|record| record.learns).map(|record| &mut record.gradient)
    }

    /// From the gradient of the summary of `last`, those of the units that learn, in the order that they ran.
    pub fn backward(
        mut self,
        (last, summary): (Value, Summary),
        of_summary: &[f32],
    ) -> Vec<Option<Parameters<Buffer>>> {
        if let Some(gradient) = self.gradient_of(last.source) {
            *gradient = Some(pool::summary_gradient(summary, &last.values, last.dims, of_summary));
        }
        drop(last);
        let mut gradients: Vec<_> =
            std::iter::from_fn(|| self.records.pop().map(|record| self.reverse(record))).collect();
        gradients.reverse();
        gradients
    }

    fn reverse(&mut self, mut record: Record) -> Option<Parameters<Buffer>> {
        if let (None, Some(residual)) = (&record.output, record.residual) {
            record.output = Some(record.normalized(Some(&self.output(residual))));
        }
        let mut gradient = record.gradient.take()?;
        let [of_gamma, of_beta] = record.reverse_activation(&mut gradient);
        match record.residual.and_then(|source| self.gradient_of(source)) {
            Some(earlier) => assert!(earlier.replace(gradient).is_none(), "a shortcut is its value's last use"),
            None => drop(gradient),
        }
        let (conv, algorithm) = (&record.shape.conv, Algorithm::for_training(&record.shape.conv));
        let of_kernel = algorithm.weight_gradient(conv, &self.output(record.input), &record.convolved);
        if let Some(earlier) = self.gradient_of(record.input) {
            *earlier = Some(algorithm.input_gradient(conv, &record.convolved, record.kernel, earlier.take()));
        }
        Some([of_kernel, of_gamma, of_beta])
    }
}
