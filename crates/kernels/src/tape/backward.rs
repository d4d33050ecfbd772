//! The backward pass, one unit at a time.

use super::records::{Activation, Parameters, Record, Source, Tape};
use crate::buffer::Buffer;
use crate::channel_sums::ChannelSums;
use crate::conv::WeightSums;
use crate::lookahead::PrefetchList;
use crate::matrix::WriteMode;
use crate::norm::NormGradients;
use crate::pool::{self, MaxPool};
use crate::shape::{GlobalPool, Nonlinearity};
use crate::slabs::{Slab, SlabJob, Slabs};
use crate::tasks::{BackwardPass, InputGradient, sum_slices};

/// A unit that has left the tape, with all that its tasks share.
struct UnitBackward<'a> {
    tape: &'a Tape<'a>,
    record: &'a Record<'a>,
    /// Of the batch norm's output.
    gradient: &'a [f32],
    norm_gradients: &'a NormGradients,
    /// `None` if the input needs no gradient.
    reversed_weights: Option<Buffer>,
    /// `Add` if later units have given the input a gradient.
    mode: WriteMode,
    /// The unit that gave the input, if this pass completes its gradient.
    completed: Option<&'a Record<'a>>,
    is_shared: bool,
}

/// What one part of the batch adds up to.
struct PartSums {
    kernel: Buffer,
    /// For the batch norm of [`UnitBackward::completed`].
    input_norm: ChannelSums,
}

impl<'a> Tape<'a> {
    /// Gives each unit's gradients as it finds them, from the last unit to the first, or `None` for one that does not
    /// learn. `summary_gradient` is the gradient of [`Self::global_pool`].
    pub fn backward(
        mut self,
        last: Activation,
        summary: GlobalPool,
        summary_gradient: &[f32],
    ) -> impl Iterator<Item = Option<Parameters<Buffer>>> + use<'a> {
        let gradient =
            pool::summary_gradient(summary, &self.values(last.source, &Slab::WHOLE), last.dims, summary_gradient);
        if let Some(index) = self.learning_unit(last.source) {
            self.records[index].gradient = Some(gradient);
        }
        std::iter::from_fn(move || self.records.pop().map(|record| self.reverse(record)))
    }

    /// The place of a unit that learns, and so needs the gradient of its output.
    fn learning_unit(&self, source: Source) -> Option<usize> {
        let Source::Unit(index) = source else { return None };
        self.records[index].unit.learns.then_some(index)
    }

    fn reverse(&mut self, mut record: Record) -> Option<Parameters<Buffer>> {
        let mut gradient = record.gradient.take()?;
        let norm_gradients =
            record.norm_gradients.take().unwrap_or_else(|| self.reverse_unread(&record, &mut gradient));
        record.output = None;
        let input = self.learning_unit(record.input);
        let shortcut = record.residual.and_then(|source| self.learning_unit(source));
        if let Some(shortcut) = shortcut {
            assert!(self.records[shortcut].gradient.is_none(), "a shortcut is its value's last use");
        }
        let earlier = match input {
            Some(_) if input == shortcut => Some(Buffer::copy_of(&gradient)),
            _ => input.and_then(|index| self.records[index].gradient.take()),
        };
        let conv = &record.unit.shape.conv;
        let algorithm = record.unit.algorithm();
        let slabs = Slabs::new(&record.unit.shape, algorithm);
        let completed = input.filter(|_| record.is_first_reader);
        let backward = UnitBackward {
            tape: self,
            record: &record,
            gradient: &gradient,
            norm_gradients: &norm_gradients,
            reversed_weights: input.map(|_| algorithm.pack_reversed(conv, record.unit.parameters.kernel)),
            mode: if earlier.is_some() { WriteMode::Add } else { WriteMode::Replace },
            completed: completed.map(|index| &self.records[index]),
            is_shared: slabs.is_shared(),
        };
        let mut input_gradient = earlier.unwrap_or_else(|| Buffer::new(input.map_or(0, |_| conv.input_len())));
        let parts = slabs.run(slabs.split(&mut input_gradient), |jobs, target| backward.run_part(jobs, target));
        drop(backward);

        let (mut kernels, input_norms): (Vec<_>, Vec<_>) =
            parts.into_iter().map(|part| (part.kernel, part.input_norm)).unzip();
        if let Some(index) = shortcut {
            self.records[index].gradient = Some(gradient);
        }
        if let Some(index) = input {
            self.records[index].gradient = Some(input_gradient);
        }
        if let Some(index) = completed {
            let input = &mut self.records[index];
            input.norm_gradients = Some(input.norm.gradients(&ChannelSums::total(input_norms)));
        }
        let kernel = match kernels.len() {
            1 => kernels.remove(0),
            _ => sum_slices(&kernels.iter().map(|kernel| &kernel[..]).collect::<Vec<_>>()),
        };
        Some(Parameters {
            kernel,
            gamma: Buffer::copy_of(&norm_gradients.gamma),
            beta: Buffer::copy_of(&norm_gradients.beta),
        })
    }

    /// Takes the gradient of an output that is no unit's input back through its nonlinearity.
    fn reverse_unread(&self, record: &Record, gradient: &mut [f32]) -> NormGradients {
        let nonlinearity = record.unit.shape.nonlinearity;
        let is_needed = nonlinearity == Nonlinearity::Relu && record.output.is_none();
        let mut computed = Buffer::new(if is_needed { gradient.len() } else { 0 });
        if is_needed {
            self.compute_output(record, &Slab::WHOLE, &mut computed);
        }
        let output = record.output.as_ref().unwrap_or(&computed);
        let mut sums = ChannelSums::new(record.unit.shape.conv.outputs);
        record.norm.reverse_nonlinearity(nonlinearity, [&record.norm_input, output], gradient, &mut sums);
        record.norm.gradients(&sums)
    }
}

impl UnitBackward<'_> {
    /// `input_gradient` is the part's, or empty.
    fn run_part(&self, jobs: &[SlabJob], input_gradient: &mut [f32]) -> PartSums {
        let unit = &self.record.unit;
        let algorithm = unit.algorithm();
        let mut input_norm = ChannelSums::new(unit.shape.conv.inputs);
        if self.is_shared {
            let kernel = self.run_slab(&jobs[0], input_gradient, &mut input_norm, |pass| algorithm.backward(pass));
            return PartSums { kernel, input_norm };
        }
        let mut sums = WeightSums::new(algorithm, &unit.shape.conv);
        let passes = if self.reversed_weights.is_some() { 2 } else { 1 };
        for (index, job) in jobs.iter().enumerate() {
            let prefetch =
                jobs.get(index + 1).map_or(PrefetchList::NOTHING, |next| self.prefetch_list(next, input_gradient));
            self.run_slab(job, job.in_part.of_mut(input_gradient), &mut input_norm, |pass| {
                // The two gradients share some of their work.
                prefetch.fetch_during(passes * algorithm.work(&job.conv) * 4 / 5);
                sums.add(pass);
            });
        }
        PartSums { kernel: sums.into_gradient(), input_norm }
    }

    /// Does all that comes before and after the convolution's backward pass, which `convolve` is given.
    fn run_slab<T>(
        &self,
        job: &SlabJob,
        input_gradient: &mut [f32],
        input_norm: &mut ChannelSums,
        convolve: impl FnOnce(BackwardPass) -> T,
    ) -> T {
        let gradient = self.convolved_gradient(job);
        let input = self.tape.values(self.record.input, &job.in_batch);
        let result = convolve(BackwardPass {
            shape: &job.conv,
            input: &input,
            gradient: &gradient,
            input_gradient: (self.reversed_weights.as_deref()).map(|weights| InputGradient {
                weights,
                values: input_gradient,
                mode: self.mode,
            }),
        });
        if let Some(Record { unit, norm, norm_input, .. }) = self.completed {
            let values = [job.in_batch.of(norm_input), &input];
            norm.reverse_nonlinearity(unit.shape.nonlinearity, values, input_gradient, input_norm);
        }
        result
    }

    /// The gradient of a slab of the convolution's output.
    fn convolved_gradient(&self, job: &SlabJob) -> Buffer {
        let Record { unit, norm, norm_input, taps, unpooled, .. } = self.record;
        let slab = &job.in_batch;
        let gradient = slab.of(self.gradient);
        let mut of_norm_input = Buffer::new(gradient.len());
        if unpooled.is_empty() {
            norm.input_gradient(self.norm_gradients, slab.of(norm_input), gradient, &mut of_norm_input);
        } else {
            norm.gradient_through_output(gradient, &mut of_norm_input);
        }
        let Some(window) = unit.shape.pool else { return of_norm_input };
        let mut result = Buffer::new(job.conv.output_len());
        let mut mode = WriteMode::Replace;
        if !unpooled.is_empty() {
            // Every value counts in the mean and variance, but only the selected ones have an output.
            norm.gradient_through_statistics(self.norm_gradients, slab.of(unpooled), &mut result);
            mode = WriteMode::Add;
        }
        MaxPool { input: job.conv.output_dims(), window }.gradient(&of_norm_input, slab.of(taps), &mut result, mode);
        result
    }

    /// The memory that a job will touch.
    fn prefetch_list(&self, job: &SlabJob, input_gradient: &[f32]) -> PrefetchList {
        let Record { input, norm_input, unpooled, .. } = self.record;
        let slab = &job.in_batch;
        let mut prefetch = PrefetchList::NOTHING;
        prefetch.push(slab.of(self.gradient));
        prefetch.push(slab.of(if unpooled.is_empty() { norm_input } else { unpooled }));
        self.tape.prefetch_values(*input, slab, &mut prefetch);
        if let Some(kept) = self.completed.filter(|input| input.output.is_some()) {
            prefetch.push(slab.of(&kept.norm_input));
        }
        prefetch.push(job.in_part.of(input_gradient));
        prefetch
    }
}
