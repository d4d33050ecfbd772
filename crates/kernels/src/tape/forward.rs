//! One unit's forward pass.

use super::records::{Activation, Record, Source, Tape, Unit, UnitOutput, Values};
use crate::buffer::{Buffer, ByteBuffer};
use crate::channel_sums::ChannelSums;
use crate::epilogue::Epilogue;
use crate::lookahead::PrefetchList;
use crate::norm::BatchNorm;
use crate::pool::MaxPool;
use crate::shape::{Nonlinearity, len_of};
use crate::slabs::{Slab, SlabJob, Slabs};

/// What a task writes, for its part of the batch. What the unit does not keep is empty.
struct Targets<'a> {
    input: &'a mut [f32],
    norm_input: &'a mut [f32],
    taps: &'a mut [u8],
    unpooled: &'a mut [f32],
}

impl<'a> Tape<'a> {
    /// Runs a unit and records it.
    pub fn forward(&mut self, unit: Unit<'a>, input: Activation, residual: Option<Activation>) -> UnitOutput<'_> {
        let Unit { shape, parameters, .. } = unit;
        assert_eq!(input.dims, shape.conv.input_dims(), "the input has the wrong shape");
        assert_eq!(parameters.gamma.len(), shape.conv.outputs, "gamma has the wrong length");
        if let Some(residual) = &residual {
            assert!(shape.pool.is_none(), "a residual would have to be added before pooling");
            assert!(shape.nonlinearity != Nonlinearity::Gelu, "a GELU cannot follow a residual");
            assert_eq!(residual.dims, shape.conv.output_dims(), "the residual has the wrong shape");
        }
        let packed = unit.forward_algorithm().pack(&shape.conv, parameters.kernel);
        let is_pooled = shape.pool.is_some();
        let mut kept_input = Buffer::new(if self.should_keep(input.source) { shape.conv.input_len() } else { 0 });
        let mut norm_input = Buffer::new(len_of(shape.output_dims()));
        let mut taps = ByteBuffer::new(if is_pooled { norm_input.len() } else { 0 });
        let mut unpooled = Buffer::new(if is_pooled && !shape.pools_first { shape.conv.output_len() } else { 0 });

        let slabs = Slabs::new(&shape, unit.forward_algorithm());
        let parts = (slabs.split(&mut kept_input).zip(slabs.split(&mut norm_input)))
            .zip(slabs.split(&mut taps).zip(slabs.split(&mut unpooled)))
            .map(|((input, norm_input), (taps, unpooled))| Targets { input, norm_input, taps, unpooled });
        let moments = slabs.run(parts, |jobs, targets| self.forward_part(&unit, &packed, input.source, jobs, targets));

        if let Source::Unit(index) = input.source
            && !kept_input.is_empty()
        {
            self.records[index].output = Some(kept_input);
        }
        let moments = ChannelSums::total(moments);
        let index = self.records.len();
        self.records.push(Record {
            unit,
            input: input.source,
            residual: residual.map(|residual| residual.source),
            is_first_reader: self.records.iter().all(|earlier| earlier.input != input.source),
            norm_input,
            taps,
            unpooled,
            norm: BatchNorm::new(&moments, shape.normalised_pixels(), parameters.gamma, parameters.beta, shape.epsilon),
            output: None,
            gradient: None,
            norm_gradients: None,
        });
        let BatchNorm { mean, variance, .. } = &self.records[index].norm;
        UnitOutput { activation: Activation { source: Source::Unit(index), dims: shape.output_dims() }, mean, variance }
    }

    /// Returns the moments of what the batch norm is given.
    fn forward_part(
        &self,
        unit: &Unit,
        packed: &[f32],
        source: Source,
        jobs: &[SlabJob],
        part: Targets,
    ) -> ChannelSums {
        let algorithm = unit.forward_algorithm();
        let shape = unit.shape;
        let mut moments = ChannelSums::new(shape.conv.outputs);
        for (index, SlabJob { conv, in_batch, in_part }) in jobs.iter().enumerate() {
            let input = self.input_values(source, in_batch, in_part.of_mut(part.input));
            let mut prefetch = PrefetchList::NOTHING;
            if let Some(next) = jobs.get(index + 1) {
                self.prefetch_values(source, &next.in_batch, &mut prefetch);
                prefetch.push(next.in_part.of(part.norm_input));
                prefetch.push(next.in_part.of(part.unpooled));
            }
            prefetch.fetch_during(algorithm.work(conv));

            let norm_input = in_part.of_mut(part.norm_input);
            let Some(window) = shape.pool else {
                algorithm.forward_into(conv, &input, packed, Epilogue::default(), norm_input);
                moments.add_moments(norm_input);
                continue;
            };
            let pool = MaxPool { input: conv.output_dims(), window };
            let taps = in_part.of_mut(part.taps);
            if shape.pools_first {
                pool.select(&algorithm.forward(conv, &input, packed), None, norm_input, taps);
                moments.add_moments(norm_input);
            } else {
                let unpooled = in_part.of_mut(part.unpooled);
                algorithm.forward_into(conv, &input, packed, Epilogue::default(), unpooled);
                moments.add_moments(unpooled);
                // Gamma's sign tells which value will be the largest, which leaves only that one to normalise.
                pool.select(unpooled, Some(unit.parameters.gamma), norm_input, taps);
            }
        }
        moments
    }

    /// As [`Self::values`], but computed into `kept` unless that is empty.
    fn input_values<'b>(&'b self, source: Source, slab: &Slab, kept: &'b mut [f32]) -> Values<'b> {
        match self.look_up(source) {
            Err(record) if !kept.is_empty() => {
                self.compute_output(record, slab, kept);
                Values::Kept(kept)
            }
            _ => self.values(source, slab),
        }
    }

    /// An output that follows a residual is kept if it is small, or if computing it would go back through another.
    fn should_keep(&self, source: Source) -> bool {
        let Err(record) = self.look_up(source) else { return false };
        let Some(residual) = record.residual else { return false };
        let is_chained = self.look_up(residual).is_err_and(|earlier| earlier.residual.is_some());
        is_chained || record.norm_input.len() <= self.large_output
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Parameters;
    use crate::tests::{POINTWISE, conv_shape, plain_unit};

    /// Which outputs are kept in a chain of residual units, each with 32 floats of output. Nothing reads the last.
    fn kept_outputs(large_output: usize) -> Vec<bool> {
        let dims = [2, 4, 4, 1];
        let parameters = Parameters::<&[f32]> { kernel: &[1.0], gamma: &[1.0], beta: &[0.0] };
        let (mut tape, mut last) = Tape::new(&[0.5; 32], dims, large_output);
        for _ in 0..5 {
            last = tape.forward(plain_unit(conv_shape(dims, 1, POINTWISE), parameters), last, Some(last)).activation;
        }
        tape.records[..4].iter().map(|record| record.output.is_some()).collect()
    }

    #[test]
    fn only_every_other_large_output_is_kept() {
        assert_eq!(kept_outputs(32), [true; 4]);
        assert_eq!(kept_outputs(31), [false, true, false, true]);
    }
}
