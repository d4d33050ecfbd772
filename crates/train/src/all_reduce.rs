//! Summing tensors over the replicas of this process, and then over the ranks.

use std::sync::mpsc::Receiver;

use anyhow::{Result, ensure};
use burn::tensor::Tensor;

use super::ranks::Ranks;
use crate::compute::{Compute, add_on_the_host, copy_on_the_host, read_back};

/// 4 MB: large enough to hide a message's latency, and small enough to stay in cache.
const BUCKET_FLOATS: usize = 1 << 20;

pub type Labelled<L> = (L, Tensor<1>);

/// Waits for a replica's next tensors, until they have at least `floats` values or there are no more.
fn next_bucket<L>(part: &Receiver<Labelled<L>>, floats: usize) -> (Vec<L>, Vec<Tensor<1>>) {
    let mut labels = Vec::new();
    let mut tensors = Vec::new();
    let mut filled = 0;
    while filled < floats
        && let Ok((label, tensor)) = part.recv()
    {
        filled += tensor.dims()[0];
        labels.push(label);
        tensors.push(tensor);
    }
    (labels, tensors)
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
    /// Sums each bucket of tensors as soon as every replica has sent it, until they hang up. All send the same labels in
    /// the same order. Gives every replica the same sums on its own device.
    pub fn sum<L: Copy + PartialEq>(
        &mut self,
        parts: Vec<Receiver<Labelled<L>>>,
        computes: &[Compute],
        ranks: Ranks,
    ) -> Result<Vec<Vec<Labelled<L>>>> {
        let mut sums = vec![Vec::new(); computes.len()];
        // The devices take turns at summing, which spreads the traffic.
        for summing_device in computes.iter().cycle() {
            let (all_labels, bucket_parts): (Vec<_>, Vec<_>) =
                parts.iter().map(|part| next_bucket(part, BUCKET_FLOATS)).unzip();
            let labels = &all_labels[0];
            ensure!(all_labels.iter().all(|others| others == labels), "a replica stopped in the middle of a step");
            if labels.is_empty() {
                break;
            }
            let lens: Vec<usize> = bucket_parts[0].iter().map(|tensor| tensor.dims()[0]).collect();
            if summing_device.is_cpu() {
                let tensors = self.sum_on_host(bucket_parts, &lens, ranks);
                for replica_sums in &mut sums {
                    replica_sums.extend(labels.iter().copied().zip(tensors.iter().cloned()));
                }
            } else {
                let sum = self.sum_on_device(bucket_parts, summing_device, ranks)?;
                for (replica_sums, compute) in sums.iter_mut().zip(computes) {
                    let tensors = sum.clone().to_device(&compute.device).split_with_sizes(lens.clone(), 0);
                    replica_sums.extend(labels.iter().copied().zip(tensors));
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
    use std::sync::mpsc::channel;

    use dawnwatch_core::config::Kernels;

    use super::*;

    #[test]
    fn a_full_bucket_does_not_wait_for_the_rest_of_the_pass() {
        let cpu = Compute::cpu(Kernels::Tuned);
        let (sender, receiver) = channel();
        for len in [20, 39, 1, 70, 5] {
            sender.send((len, cpu.flat(vec![0.0; len]))).unwrap();
        }
        assert_eq!(next_bucket(&receiver, 60).0, [20, 39, 1]);
        assert_eq!(next_bucket(&receiver, 60).0, [70]);
        drop(sender);
        assert_eq!(next_bucket(&receiver, 60).0, [5]);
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
            let (sender, receiver) = channel();
            for (number, len) in (1u8..).zip(lens) {
                sender.send((number, computes[0].flat(vec![scale * f32::from(number); len]))).unwrap();
            }
            receiver
        };
        for sums in AllReduce::default().sum([1.0, 10.0, 100.0].map(part).into(), &computes, Ranks::ALONE).unwrap() {
            let expected = (1u8..).zip(lens).map(|(number, len)| (number, vec![111.0 * f32::from(number); len]));
            assert!(sums.into_iter().map(|(number, sum)| (number, read_back(sum).unwrap())).eq(expected));
        }
    }
}
