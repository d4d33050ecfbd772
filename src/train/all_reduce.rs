//! Summing tensors over the replicas of this process, and then over the ranks.

use std::ops::Range;

use anyhow::Result;
use burn::tensor::Tensor;

use super::ranks::Ranks;
use crate::compute::{Compute, add_on_the_host, copy_on_the_host, read_back};

/// 4 MB: large enough to hide a message's latency, and small enough to stay in cache.
const BUCKET_FLOATS: usize = 1 << 20;

/// Runs of tensors that travel together.
fn buckets(lens: &[usize], floats: usize) -> Vec<Range<usize>> {
    let (mut buckets, mut first, mut filled) = (Vec::new(), 0, 0);
    for (index, len) in lens.iter().enumerate() {
        filled += len;
        if filled >= floats || index + 1 == lens.len() {
            buckets.push(first..index + 1);
            (first, filled) = (index + 1, 0);
        }
    }
    buckets
}

/// Keeps its buffers from step to step: fresh memory costs more than the sums do.
#[derive(Default)]
pub struct AllReduce {
    own: Vec<f32>,
    total: Vec<f32>,
}

impl AllReduce {
    /// Takes each replica's tensors, and returns each the same sums on its own device.
    pub fn sum(
        &mut self,
        parts: Vec<Vec<Tensor<1>>>,
        computes: &[Compute],
        ranks: Ranks,
    ) -> Result<Vec<Vec<Tensor<1>>>> {
        let lens: Vec<usize> = parts[0].iter().map(|tensor| tensor.dims()[0]).collect();
        let mut parts: Vec<_> = parts.into_iter().map(Vec::into_iter).collect();
        let mut sums = vec![Vec::new(); computes.len()];
        for (number, bucket) in buckets(&lens, BUCKET_FLOATS).into_iter().enumerate() {
            let (lens, home) = (&lens[bucket], &computes[number % computes.len()]);
            let parts = parts.iter_mut().map(|part| part.take(lens.len()).collect());
            if home.is_cpu() {
                let tensors = self.on_the_host(parts, lens, ranks);
                sums.iter_mut().for_each(|sums| sums.extend(tensors.iter().cloned()));
            } else {
                // The devices take turns at summing, which spreads the traffic.
                let sum = self.on_a_device(parts, home, ranks)?;
                for (sums, compute) in sums.iter_mut().zip(computes) {
                    sums.extend(sum.clone().to_device(&compute.device).split_with_sizes(lens.to_vec(), 0));
                }
            }
        }
        Ok(sums)
    }

    fn on_the_host(
        &mut self,
        parts: impl Iterator<Item = Vec<Tensor<1>>>,
        lens: &[usize],
        ranks: Ranks,
    ) -> Vec<Tensor<1>> {
        self.own.clear();
        self.own.resize(lens.iter().sum(), 0.0);
        for part in parts {
            let mut rest = &mut self.own[..];
            for (tensor, &len) in part.into_iter().zip(lens) {
                add_on_the_host(tensor, rest.split_off_mut(..len).expect("the lengths add up"));
            }
        }
        let mut rest = ranks.sum(&self.own, &mut self.total);
        lens.iter().map(|&len| copy_on_the_host(rest.split_off(..len).expect("the lengths add up"))).collect()
    }

    fn on_a_device(
        &mut self,
        parts: impl Iterator<Item = Vec<Tensor<1>>>,
        home: &Compute,
        ranks: Ranks,
    ) -> Result<Tensor<1>> {
        let arrived = parts.map(|part| Tensor::cat(part, 0).to_device(&home.device));
        let sum = arrived.reduce(|sum, next| sum + next).expect("there is a replica");
        Ok(if ranks.are_several() { home.flat(ranks.sum(&read_back(sum)?, &mut self.total).to_vec()) } else { sum })
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::seeded;
    use proptest::prelude::*;

    use super::*;
    use crate::config::Kernels;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn buckets_hold_each_tensor_once_and_are_full(lens in prop::collection::vec(1..50usize, 1..30)) {
            let found = buckets(&lens, 60);
            prop_assert!(found.iter().cloned().flatten().eq(0..lens.len()));
            prop_assert!(found.iter().rev().skip(1).all(|run| (60..110).contains(&lens[run.clone()].iter().sum::<usize>())));
        }
    }

    /// What GPUs do, on the one device that every machine has.
    #[test]
    fn a_device_sums_a_bucket_end_to_end() {
        let cpu = Compute::cpu(Kernels::Stock);
        let parts = [1.0, 10.0].map(|scale| vec![cpu.flat(vec![scale; 2]), cpu.flat(vec![3.0 * scale])]);
        let sum = AllReduce::default().on_a_device(parts.into_iter(), &cpu, Ranks::ALONE).unwrap();
        assert_eq!(read_back(sum).unwrap(), [11.0, 11.0, 33.0]);
    }

    #[test]
    fn every_replica_gets_every_sum() {
        let (computes, lens) = (vec![Compute::cpu(Kernels::Tuned); 3], [3, BUCKET_FLOATS, 1, 5]);
        let part = |scale: f32| {
            (1u8..).zip(lens).map(|(number, len)| computes[0].flat(vec![scale * f32::from(number); len])).collect()
        };
        for sums in AllReduce::default().sum([1.0, 10.0, 100.0].map(part).into(), &computes, Ranks::ALONE).unwrap() {
            let expected = [111.0, 222.0, 333.0, 444.0].into_iter().zip(lens).map(|(sum, len)| vec![sum; len]);
            assert!(sums.into_iter().map(|sum| read_back(sum).unwrap()).eq(expected));
        }
    }
}
