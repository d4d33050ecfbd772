//! Copies of the network that each take a part of every batch, and stay equal.
//!
//! Batch norm sees only its own replica's images, as under PyTorch's `DistributedDataParallel`. The running
//! statistics are averaged at every step.

use std::iter::repeat_n;
use std::ops::Range;
use std::sync::mpsc::{Sender, channel};

use anyhow::Result;
use burn::tensor::Tensor;
use dawnwatch_core::config::{RunConfig, Share};
use dawnwatch_core::progress::EVERY_RANK;
use dawnwatch_core::units::Step;
use dawnwatch_data::{Batch, Loader, LoaderInput};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::all_reduce::{AllReduce, Labelled};
use super::plan::Plan;
use super::ranks::Ranks;
use super::replica::{DeviceBatch, Output, Replica};
use super::state::{DeviceState, TrainState};
use crate::compute::Compute;

/// The replicas of this process.
pub struct Replicas {
    replicas: Vec<Replica>,
    computes: Vec<Compute>,
    /// One for each replica, or none if there is only one.
    pools: Vec<ThreadPool>,
    /// Each replica's images within a batch.
    rows: Vec<Range<usize>>,
    ranks: Ranks,
    all_reduce: AllReduce,
    /// The thread that sums while the replicas compute. `None` if the whole job has one replica.
    summing_thread: Option<ThreadPool>,
    has_warned_of_drift: bool,
}

impl Replicas {
    pub fn new(state: TrainState, plan: &Plan) -> Result<Self> {
        let computes = plan.computes.clone();
        let ranks = plan.settings.ranks;
        let count = computes.len();
        let share = |index| Share { index: ranks.job.index * count + index, count: ranks.job.count * count };
        let states = repeat_n(state, count);
        let are_several = count > 1 || ranks.are_several();
        Ok(Self {
            replicas: states.zip(&computes).map(|(state, compute)| Replica::new(state, compute)).collect(),
            pools: thread_pools(&computes)?,
            rows: (0..count).map(|index| share(index).of(plan.config.batch_size)).collect(),
            computes,
            ranks,
            all_reduce: AllReduce::default(),
            summing_thread: are_several.then(|| ThreadPoolBuilder::new().num_threads(1).build()).transpose()?,
            has_warned_of_drift: false,
        })
    }

    pub fn state(&self) -> &DeviceState {
        &self.replicas[0].state
    }

    /// Gives each replica's part of the batch, for the steps after `steps_taken`.
    pub fn loader(&self, plan: &Plan, config: &RunConfig, steps_taken: Step) -> Result<Loader<Vec<DeviceBatch>>> {
        let computes = self.computes.clone();
        let rows = self.rows.clone();
        let own_rows = rows[0].start..rows[rows.len() - 1].end;
        let upload = move |batch: Batch, config: &RunConfig| {
            let mut uploaded = Vec::new();
            for (part, compute) in split_batch(batch, &rows).into_iter().zip(&computes) {
                uploaded.push(DeviceBatch::upload(part, config, compute));
            }
            uploaded
        };
        let input = LoaderInput {
            config: config.clone(),
            images: plan.images.clone(),
            small_copies: plan.small_copies.clone(),
            cache_bytes: plan.settings.cache_bytes,
            steps_taken,
            rows: own_rows,
        };
        Loader::start(input, upload)
    }

    /// Takes the step after `steps_taken`. Returns the batch's loss and accuracy, still on a device.
    pub fn step(&mut self, batches: Vec<DeviceBatch>, config: &RunConfig, steps_taken: Step) -> Result<Tensor<1>> {
        let Self { replicas, pools, computes, all_reduce, ranks, .. } = self;
        let outputs = match &self.summing_thread {
            None => in_parallel(replicas, pools, batches, |replica, batch| {
                let mut outputs = Vec::new();
                replica.forward_backward(batch, config, |output, tensor| outputs.push((output, tensor)));
                outputs
            }),
            Some(summing_thread) => {
                let (senders, receivers): (Vec<_>, Vec<_>) = batches.iter().map(|_| channel()).unzip();
                let mut sums = Ok(Vec::new());
                summing_thread.in_place_scope(|scope| {
                    scope.spawn(|_| sums = all_reduce.sum(receivers, computes, *ranks));
                    let inputs = batches.into_iter().zip(senders).collect();
                    in_parallel(replicas, pools, inputs, |replica, (batch, sender)| {
                        send_pass(replica, batch, config, sender)
                    });
                });
                sums?
            }
        };
        let update = |replica: &mut Replica, outputs| replica.update(outputs, config, steps_taken);
        Ok(in_parallel(replicas, pools, outputs, update).swap_remove(0))
    }

    /// Gives every replica the first one's state if they differ, as they can when processors round differently.
    pub fn synchronise(&mut self, config: &RunConfig, step: Step) -> Result<()> {
        if self.summing_thread.is_none() {
            return Ok(());
        }
        let checksums = self.replicas.iter().map(|replica| replica.state.checksum()).collect::<Result<Vec<_>>>()?;
        if step == config.total_steps {
            let shown: Vec<_> = checksums.iter().map(|checksum| format!("{checksum:016x}")).collect();
            log::info!(target: EVERY_RANK, "the checksum of each replica's last weights: {}", shown.join(", "));
        }
        let mut leader_checksum = [checksums[0]];
        self.ranks.broadcast(&mut leader_checksum);
        let differs_here = checksums.iter().any(|&checksum| checksum != leader_checksum[0]);
        let [differs_anywhere] = self.ranks.any([differs_here]);
        if !differs_anywhere {
            return Ok(());
        }
        if !self.has_warned_of_drift {
            self.has_warned_of_drift = true;
            log::warn!("the replicas have drifted apart, so each checkpoint gives them all the first one's weights");
        }
        let mut state = self.state().to_host()?;
        state.broadcast(self.ranks);
        let states = repeat_n(state, self.computes.len());
        for ((replica, compute), state) in self.replicas.iter_mut().zip(&self.computes).zip(states) {
            replica.state = DeviceState::upload(state, compute);
        }
        Ok(())
    }

    pub fn release_memory(&self) {
        for compute in &self.computes {
            compute.release_memory();
        }
    }
}

fn send_pass(replica: &mut Replica, batch: DeviceBatch, config: &RunConfig, sender: Sender<Labelled<Output>>) {
    replica.forward_backward(batch, config, |output, tensor| {
        // Sending fails only after the summing has, which reports its own error.
        let _unheard = sender.send((output, tensor));
    });
}

/// Runs `work` on every replica at once, each with its own input.
fn in_parallel<I: Send, O: Send>(
    replicas: &mut [Replica],
    pools: &[ThreadPool],
    inputs: Vec<I>,
    work: impl Fn(&mut Replica, I) -> O + Sync,
) -> Vec<O> {
    let work = &work;
    let tasks = replicas.iter_mut().zip(inputs);
    let mut outputs = Vec::new();
    if pools.is_empty() {
        for (replica, input) in tasks {
            outputs.push(work(replica, input));
        }
        return outputs;
    }
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for ((replica, input), pool) in tasks.zip(pools) {
            threads.push(scope.spawn(move || pool.install(|| work(replica, input))));
        }
        for thread in threads {
            outputs.push(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
    });
    outputs
}

fn thread_pools(computes: &[Compute]) -> Result<Vec<ThreadPool>> {
    if computes.len() == 1 {
        return Ok(Vec::new());
    }
    // On a GPU each thread gets a stream of its own, with its own memory.
    let threads = if computes[0].is_cpu() { (rayon::current_num_threads() / computes.len()).max(1) } else { 1 };
    computes.iter().map(|_| Ok(ThreadPoolBuilder::new().num_threads(threads).build()?)).collect()
}

/// Cuts this process's images into one part for each of `rows`.
fn split_batch(mut batch: Batch, rows: &[Range<usize>]) -> Vec<Batch> {
    let mut parts = Vec::new();
    // From the end, so that each image is copied at most once.
    for range in rows[1..].iter().rev() {
        parts.push(batch.split_off(range.start - rows[0].start));
    }
    parts.push(batch);
    parts.reverse();
    parts
}
