//! Copies of the network that each take a part of every batch, and stay equal.
//!
//! Batch norm sees only its own replica's images, as under PyTorch's `DistributedDataParallel`. The running
//! statistics are averaged at every step.

use std::ops::Range;

use anyhow::Result;
use burn::tensor::Tensor;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::Plan;
use super::all_reduce::AllReduce;
use super::learner::{DeviceState, Learner, Lesson, Pass, State};
use super::ranks::Ranks;
use crate::compute::Compute;
use crate::config::{RunConfig, Share};
use crate::data::{Batch, Loader};
use crate::progress::EVERY_RANK;

pub struct Replicas {
    learners: Vec<Learner>,
    computes: Vec<Compute>,
    /// One for each, unless there is only one.
    pools: Vec<ThreadPool>,
    /// Each one's images within a batch.
    rows: Vec<Range<usize>>,
    ranks: Ranks,
    all_reduce: AllReduce,
    has_drifted: bool,
}

fn learners(state: State, computes: &[Compute]) -> Vec<Learner> {
    std::iter::repeat_n(state, computes.len()).zip(computes).map(|(state, on)| Learner::new(state, on)).collect()
}

/// Gives each learner its input, all at once.
fn side_by_side<I: Send, O: Send>(
    (learners, pools): (&mut [Learner], &[ThreadPool]),
    inputs: Vec<I>,
    work: impl Fn(&mut Learner, I) -> O + Sync,
) -> Vec<O> {
    let (tasks, work) = (learners.iter_mut().zip(inputs), &work);
    if pools.is_empty() {
        return tasks.map(|(learner, input)| work(learner, input)).collect();
    }
    std::thread::scope(|scope| {
        let start = |((learner, input), pool)| scope.spawn(move || ThreadPool::install(pool, || work(learner, input)));
        let threads: Vec<_> = tasks.zip(pools).map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

impl Replicas {
    pub fn new(state: State, plan: &Plan) -> Result<Self> {
        let (computes, ranks) = (plan.computes.clone(), plan.settings.ranks);
        let here = computes.len();
        // On a GPU each thread gets a stream of its own, with its own memory.
        let threads = if computes[0].is_cpu() { (rayon::current_num_threads() / here).max(1) } else { 1 };
        let pools = (0..here).filter(|_| here > 1).map(|_| ThreadPoolBuilder::new().num_threads(threads).build());
        let share = |index| Share { index: ranks.job.index * here + index, count: ranks.job.count * here };
        Ok(Self {
            learners: learners(state, &computes),
            pools: pools.collect::<Result<_, _>>()?,
            rows: (0..here).map(|index| share(index).of(plan.config.batch_size)).collect(),
            computes,
            ranks,
            all_reduce: AllReduce::default(),
            has_drifted: false,
        })
    }

    /// Whether the whole job has several.
    fn are_several(&self) -> bool {
        self.learners.len() > 1 || self.ranks.are_several()
    }

    pub fn state(&self) -> &DeviceState {
        &self.learners[0].state
    }

    /// The lessons of the steps after `steps_taken`.
    pub fn loader(&self, plan: &Plan, config: &RunConfig, steps_taken: u64) -> Result<Loader<Vec<Lesson>>> {
        let (computes, rows) = (self.computes.clone(), self.rows.clone());
        let (first, end) = (rows[0].start, rows[rows.len() - 1].end);
        let upload = move |mut batch: Batch, config: &RunConfig| {
            let mut parts: Vec<_> = rows[1..].iter().rev().map(|rows| batch.split_off(rows.start - first)).collect();
            parts.push(batch);
            parts
                .into_iter()
                .rev()
                .zip(&computes)
                .map(|(part, compute)| Lesson::upload(part, config, compute))
                .collect()
        };
        Loader::start(config.clone(), plan.images.clone(), plan.settings.cache_bytes, (steps_taken, first..end), upload)
    }

    /// Takes the step after `steps_taken`. Returns the batch's loss and accuracy, still on a device.
    pub fn step(&mut self, lessons: Vec<Lesson>, config: &RunConfig, steps_taken: u64) -> Result<Tensor<1>> {
        let mut passes =
            side_by_side((&mut self.learners, &self.pools), lessons, |learner, lesson| learner.pass(lesson, config));
        if self.are_several() {
            passes = self.combined(passes, config.batch_size)?;
        }
        let update = |learner: &mut Learner, Pass { gradients, figures }| {
            learner.update(gradients, config, steps_taken);
            figures
        };
        Ok(side_by_side((&mut self.learners, &self.pools), passes, update).swap_remove(0))
    }

    /// The whole batch's pass, for each replica.
    fn combined(&mut self, passes: Vec<Pass>, batch_size: usize) -> Result<Vec<Pass>> {
        let learns: Vec<bool> = passes[0].gradients.iter().map(Option::is_some).collect();
        let parts = passes.into_iter().zip(&mut self.learners).zip(&self.rows).map(|((pass, learner), rows)| {
            let weight = rows.len() as f32 / batch_size as f32;
            let statistics = learner.state.network.statistics.drain(..).map(|running| running * weight);
            [pass.figures].into_iter().chain(pass.gradients.into_iter().flatten()).chain(statistics).collect()
        });
        let sums = self.all_reduce.sum(parts.collect(), &self.computes, self.ranks)?;
        let passes = sums.into_iter().zip(&mut self.learners).map(|(sums, learner)| {
            let mut sums = sums.into_iter();
            let figures = sums.next().expect("the figures come first");
            let gradients = learns.iter().map(|&learns| learns.then(|| sums.next()).flatten()).collect();
            learner.state.network.statistics.extend(sums);
            Pass { gradients, figures }
        });
        Ok(passes.collect())
    }

    /// Puts right what unlike processors may have rounded differently.
    pub fn equalise(&mut self, is_last: bool) -> Result<()> {
        if !self.are_several() {
            return Ok(());
        }
        let checksums = self.learners.iter().map(|learner| learner.state.checksum()).collect::<Result<Vec<_>>>()?;
        if is_last {
            let shown: Vec<_> = checksums.iter().map(|checksum| format!("{checksum:016x}")).collect();
            log::info!(target: EVERY_RANK, "the checksum of each replica's last weights: {}", shown.join(", "));
        }
        let mut leaders = [checksums[0]];
        self.ranks.broadcast(&mut leaders);
        if let [true] = self.ranks.any([checksums.iter().any(|&checksum| checksum != leaders[0])]) {
            if !std::mem::replace(&mut self.has_drifted, true) {
                log::warn!(
                    "the replicas have drifted apart, so each checkpoint gives them all the first one's weights"
                );
            }
            let mut state = self.state().to_host()?;
            state.tensors_mut().for_each(|values| self.ranks.broadcast(values));
            for (learner, equal) in self.learners.iter_mut().zip(learners(state, &self.computes)) {
                learner.state = equal.state;
            }
        }
        Ok(())
    }

    pub fn release_memory(&self) {
        self.computes.iter().for_each(Compute::release_memory);
    }
}
