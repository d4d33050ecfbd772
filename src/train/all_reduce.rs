//! Summing tensors over the replicas of this process, and then over the ranks.

use std::ops::Range;

use anyhow::Result;
use burn::tensor::Tensor;

use super::ranks::Ranks;
use crate::compute::{Compute, read_back};

/// 16 MB: large enough to hide a message's latency, and small enough for several to be under way.
const BUCKET_FLOATS: usize = 4 << 20;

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

/// Takes each replica's tensors, and returns each the same sums on its own device.
pub fn all_reduce(parts: Vec<Vec<Tensor<1>>>, computes: &[Compute], ranks: Ranks) -> Result<Vec<Vec<Tensor<1>>>> {
    let lens: Vec<usize> = parts[0].iter().map(|tensor| tensor.dims()[0]).collect();
    let buckets = buckets(&lens, BUCKET_FLOATS);
    let mut parts: Vec<_> = parts.into_iter().map(Vec::into_iter).collect();
    // The devices take turns at summing, which spreads the traffic.
    let home = |bucket: usize| &computes[bucket % computes.len()];
    let mut sum_here = |bucket: usize| {
        let packed = parts.iter_mut().map(|part| Tensor::cat(part.take(buckets[bucket].len()).collect(), 0));
        let arrived = packed.map(|packed| packed.to_device(&home(bucket).device));
        arrived.reduce(|sum, next| sum + next).expect("there is a replica")
    };
    let sums: Vec<_> = if ranks.are_several() {
        let floats: Vec<usize> = buckets.iter().map(|bucket| lens[bucket.clone()].iter().sum()).collect();
        let sums = ranks.sum(&floats, |bucket| read_back(sum_here(bucket)))?;
        sums.into_iter().enumerate().map(|(bucket, values)| home(bucket).flat(values)).collect()
    } else {
        (0..buckets.len()).map(sum_here).collect()
    };
    let unpacked = |compute: &Compute| {
        let copies = sums.iter().map(|sum| sum.clone().to_device(&compute.device));
        copies.zip(&buckets).flat_map(|(sum, bucket)| sum.split_with_sizes(lens[bucket.clone()].to_vec(), 0)).collect()
    };
    Ok(computes.iter().map(unpacked).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::Kernels;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn buckets_hold_each_tensor_once_and_are_full(lens in prop::collection::vec(1..50usize, 1..30)) {
            let found = buckets(&lens, 60);
            prop_assert!(found.iter().cloned().flatten().eq(0..lens.len()));
            prop_assert!(found.iter().rev().skip(1).all(|run| (60..110).contains(&lens[run.clone()].iter().sum::<usize>())));
        }
    }

    #[test]
    fn every_replica_gets_every_sum() {
        let (computes, lens) = (vec![Compute::cpu(Kernels::Tuned); 3], [3, BUCKET_FLOATS, 1, 5]);
        let part = |scale: f32| {
            (1u8..).zip(lens).map(|(number, len)| computes[0].flat(vec![scale * f32::from(number); len])).collect()
        };
        for sums in all_reduce([1.0, 10.0, 100.0].map(part).into(), &computes, Ranks::ALONE).unwrap() {
            let expected = [111.0, 222.0, 333.0, 444.0].into_iter().zip(lens).map(|(sum, len)| vec![sum; len]);
            assert!(sums.into_iter().map(|sum| read_back(sum).unwrap()).eq(expected));
        }
    }
}
