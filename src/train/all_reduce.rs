//! Summing tensors over the replicas of this process, and then over the ranks.

use std::ops::Range;

use anyhow::Result;
use burn::tensor::Tensor;

use super::ranks::Ranks;
use crate::compute::{Compute, add_on_the_host, copy_on_the_host, read_back};

/// 4 MB: large enough to hide a message's latency, and small enough to stay in cache.
const BUCKET_FLOATS: usize = 1 << 20;

/// Groups consecutive tensors into buckets of at least `floats` values. The last may be smaller.
fn buckets(lens: &[usize], floats: usize) -> Vec<Range<usize>> {
    let mut buckets = Vec::new();
    let mut first = 0;
    let mut filled = 0;
    for (index, len) in lens.iter().enumerate() {
        filled += len;
        if filled >= floats || index + 1 == lens.len() {
            buckets.push(first..index + 1);
            first = index + 1;
            filled = 0;
        }
    }
    buckets
}

/// Keeps its buffers from step to step: fresh memory costs more than the sums do.
#[derive(Default)]
pub struct AllReduce {
    /// The sum over this process's replicas.
    local: Vec<f32>,
    /// The sum over all ranks.
    global: Vec<f32>,
}

impl AllReduce {
    /// Takes each replica's tensors, and gives every replica the same sums on its own device.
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
            let lens = &lens[bucket];
            let mut bucket_parts = Vec::new();
            for part in &mut parts {
                bucket_parts.push(part.take(lens.len()).collect());
            }
            // The devices take turns at summing, which spreads the traffic.
            let summing_device = &computes[number % computes.len()];
            if summing_device.is_cpu() {
                let tensors = self.sum_on_host(bucket_parts, lens, ranks);
                for replica_sums in &mut sums {
                    replica_sums.extend(tensors.iter().cloned());
                }
            } else {
                let sum = self.sum_on_device(bucket_parts, summing_device, ranks)?;
                for (replica_sums, compute) in sums.iter_mut().zip(computes) {
                    replica_sums.extend(sum.clone().to_device(&compute.device).split_with_sizes(lens.to_vec(), 0));
                }
            }
        }
        Ok(sums)
    }

    fn sum_on_host(&mut self, parts: Vec<Vec<Tensor<1>>>, lens: &[usize], ranks: Ranks) -> Vec<Tensor<1>> {
        self.local.clear();
        self.local.resize(lens.iter().sum(), 0.0);
        for part in parts {
            let mut rest = &mut self.local[..];
            for (tensor, &len) in part.into_iter().zip(lens) {
                add_on_the_host(tensor, rest.split_off_mut(..len).expect("the lengths add up"));
            }
        }
        let mut rest = ranks.sum(&self.local, &mut self.global);
        let mut sums = Vec::new();
        for &len in lens {
            sums.push(copy_on_the_host(rest.split_off(..len).expect("the lengths add up")));
        }
        sums
    }

    /// Returns the bucket's sums as one tensor.
    fn sum_on_device(&mut self, parts: Vec<Vec<Tensor<1>>>, compute: &Compute, ranks: Ranks) -> Result<Tensor<1>> {
        let joined = parts.into_iter().map(|part| Tensor::cat(part, 0).to_device(&compute.device));
        let local = joined.reduce(|sum, next| sum + next).expect("there is a replica");
        if !ranks.are_several() {
            return Ok(local);
        }
        let local = read_back(local)?;
        let global = ranks.sum(&local, &mut self.global);
        Ok(compute.flat(global.to_vec()))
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
        let sum = AllReduce::default().sum_on_device(parts.into(), &cpu, Ranks::ALONE).unwrap();
        assert_eq!(read_back(sum).unwrap(), [11.0, 11.0, 33.0]);
    }

    #[test]
    fn every_replica_gets_every_sum() {
        let computes = vec![Compute::cpu(Kernels::Tuned); 3];
        let lens = [3, BUCKET_FLOATS, 1, 5];
        let part = |scale: f32| {
            (1u8..).zip(lens).map(|(number, len)| computes[0].flat(vec![scale * f32::from(number); len])).collect()
        };
        for sums in AllReduce::default().sum([1.0, 10.0, 100.0].map(part).into(), &computes, Ranks::ALONE).unwrap() {
            let expected = [111.0, 222.0, 333.0, 444.0].into_iter().zip(lens).map(|(sum, len)| vec![sum; len]);
            assert!(sums.into_iter().map(|sum| read_back(sum).unwrap()).eq(expected));
        }
    }
}
