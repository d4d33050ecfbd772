//! Running frozen layers once. Where a checkpoint's first layers are an earlier one's, bit for bit, their output is kept.
//!
//! An output is found by the very pixels that gave it, so it holds for any images, preprocessing and views.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use dawnwatch_data::{Budget, Shelf, Shelves};
use dawnwatch_graph::{Cut, Network, Plan};
use dawnwatch_storage::locked;
use xxhash_rust::xxh3::xxh3_128;

use crate::kept::Kept;

/// For all the runs together. The rest goes to disk.
const MEMORY_BYTES: usize = 128 << 20;
/// As a share of a pass. Less is not worth the space.
const LEAST_SAVING: f64 = 0.2;
/// What a later cut must save beyond one that is kept already, since it takes a whole pass to get there.
const LEAST_GAIN: f64 = 0.05;
/// The checkpoints that a new one is compared with. Means of checkpoints come between a run's own.
const COMPARED: usize = 4;

/// The first layers of a network, and what they have given.
pub struct Beginning {
    plan: Arc<Plan>,
    cut: Cut,
    /// Of the steps before the cut.
    digests: Vec<u128>,
    /// By the hash of a batch's pixels.
    in_memory: Mutex<HashMap<u128, Arc<[f32]>>>,
    budget: Budget,
    on_disk: Option<Shelf>,
}

impl Beginning {
    /// What `network.run` gives, for one that begins so.
    pub fn run(&self, network: &Network, pixels: &[f32]) -> Vec<f32> {
        let key = xxh3_128(bytemuck::cast_slice(pixels));
        let in_memory = locked(&self.in_memory).get(&key).cloned();
        if let Some(kept) = in_memory {
            return network.run_from(&self.cut, &kept);
        }
        if let Some(bytes) = self.on_disk.as_ref().and_then(|shelf| shelf.get(key)) {
            return network.run_from(&self.cut, &bytemuck::pod_collect_to_vec(&bytes));
        }
        let output = network.run_to(&self.cut, pixels);
        if self.budget.take(size_of_val(&output[..])) {
            let twin = locked(&self.in_memory).insert(key, output[..].into());
            self.budget.give_back(twin.map_or(0, |twin| size_of_val(&*twin)));
        } else if let Some(shelf) = &self.on_disk {
            shelf.put(key, bytemuck::cast_slice(&output));
        }
        network.run_from(&self.cut, &output)
    }

    fn is_of(&self, checkpoint: &Seen) -> bool {
        Arc::ptr_eq(&self.plan, &checkpoint.plan) && checkpoint.digests.starts_with(&self.digests)
    }
}

impl Drop for Beginning {
    fn drop(&mut self) {
        self.budget.give_back(locked(&self.in_memory).values().map(|output| size_of_val(&**output)).sum());
        self.on_disk.iter().for_each(Shelf::remove);
    }
}

#[derive(Clone)]
struct Seen {
    plan: Arc<Plan>,
    digests: Vec<u128>,
}

impl Seen {
    /// `None` if it is another network, or the same checkpoint again, which shows nothing.
    fn steps_in_common(&self, other: &Self) -> Option<usize> {
        let first_change = self.digests.iter().zip(&other.digests).position(|(a, b)| a != b);
        first_change.filter(|_| Arc::ptr_eq(&self.plan, &other.plan))
    }
}

/// What the runs of a sweep have in common.
#[derive(Clone)]
pub struct Beginnings {
    kept: Kept<Beginning>,
    latest: Arc<Mutex<Option<Seen>>>,
    budget: Budget,
    pub(super) shelves: Option<Shelves>,
}

impl Default for Beginnings {
    fn default() -> Self {
        Self::new(None)
    }
}

impl Beginnings {
    pub fn new(shelves: Option<Shelves>) -> Self {
        Self { kept: Kept::default(), latest: Arc::default(), budget: Budget::new(MEMORY_BYTES), shelves }
    }

    fn add(&self, checkpoint: &Seen, cut: Cut) -> Arc<Beginning> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        // Nobody else can tell which plan it is of.
        let name = format!(
            "{} {} {:?}",
            std::process::id(),
            MADE.fetch_add(1, Ordering::Relaxed),
            std::time::SystemTime::now()
        );
        self.kept.add(Beginning {
            plan: checkpoint.plan.clone(),
            digests: checkpoint.digests[..cut.steps].to_vec(),
            cut,
            in_memory: Mutex::default(),
            budget: self.budget.clone(),
            on_disk: self.shelves.as_ref().map(|shelves| shelves.shelf(&name)),
        })
    }
}

/// Learns from one run's checkpoints which of its layers are frozen.
pub struct FrozenLayers {
    pub(super) shared: Beginnings,
    recent: VecDeque<Seen>,
    current: Option<Arc<Beginning>>,
    /// The steps that the log last called frozen.
    announced: usize,
}

impl FrozenLayers {
    pub fn new(shared: &Beginnings) -> Self {
        Self { shared: shared.clone(), recent: VecDeque::new(), current: None, announced: 0 }
    }

    /// What is worth keeping of the next checkpoint's pass, or is kept already.
    pub fn beginning_of(&mut self, plan: &Arc<Plan>, network: &Network) -> Option<Arc<Beginning>> {
        let checkpoint = Seen { plan: plan.clone(), digests: network.digests() };
        let of_any_run = locked(&self.shared.latest).replace(checkpoint.clone());
        let own = self.recent.iter().filter_map(|earlier| checkpoint.steps_in_common(earlier)).max();
        let in_common = own.or_else(|| checkpoint.steps_in_common(&of_any_run?));
        let proven = in_common.and_then(|steps| plan.best_cut(steps)).filter(|cut| cut.saving >= LEAST_SAVING);
        // A first checkpoint cannot show what is frozen, but the head's input costs next to nothing.
        let guess = || own.is_none().then(|| plan.cut_before_head()).flatten().filter(|cut| cut.saving >= LEAST_SAVING);
        let least_saving = proven.as_ref().map_or(0.0, |cut| cut.saving - LEAST_GAIN);
        let is_proven = proven.is_some();

        let kept = self.shared.kept.find(|known| known.is_of(&checkpoint) && known.cut.saving >= least_saving);
        if kept.is_none() {
            // Its space may be needed for the next.
            self.current = None;
            self.shared.kept.release_last();
        }
        self.current = kept.or_else(|| Some(self.shared.add(&checkpoint, proven.or_else(guess)?)));
        self.recent.push_front(checkpoint);
        self.recent.truncate(COMPARED);

        let beginning = self.current.clone()?;
        beginning.on_disk.iter().for_each(Shelf::mark_as_used);
        let Cut { steps, saving, .. } = beginning.cut;
        if is_proven && std::mem::replace(&mut self.announced, steps) != steps {
            log::info!(
                "the first layers are frozen, so their output is kept, which saves {:.0}% of the work",
                (100.0 * saving).floor()
            );
        }
        Some(beginning)
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_graph::{Convolution, Graph, Op, Pooling, Precision, Sliding, Weight, Weights};

    use super::*;

    const SIDE: usize = 6;
    const WIDTH: usize = 96;
    const BODY: usize = 4;
    const PADDED: Sliding = Sliding { size: [3; 2], padding: [(1, 1); 2], ..Sliding::POINT };

    /// Four convolutions, a pool and a head.
    fn plan() -> Arc<Plan> {
        let mut graph = Graph::new(SIDE * SIDE * WIDTH);
        let layer = |graph: &mut Graph, input, index, side, window| {
            let conv = Convolution { pixels: [side; 2], inputs: WIDTH, outputs: WIDTH, groups: 1, window };
            let weights = graph.add(Op::Weight { index, len: conv.depth() * WIDTH }, &[]);
            let bias = graph.filled(0.1, WIDTH);
            graph.add(Op::layer(conv), &[input, weights, bias])
        };
        let maps = (0..BODY).fold(Graph::INPUT, |maps, index| layer(&mut graph, maps, index, SIDE, PADDED));
        let pool = Op::Pool {
            pooling: Pooling::Max,
            image: [SIDE, SIDE, WIDTH],
            window: Sliding { size: [SIDE; 2], ..Sliding::POINT },
        };
        let pooled = graph.add(pool, &[maps]);
        graph.output = layer(&mut graph, pooled, BODY, 1, Sliding::POINT);
        Arc::new(Plan::new(graph, 8).unwrap())
    }

    fn waves(len: usize, seed: usize) -> Vec<f32> {
        (0..len).map(|at| ((at * at % 1009 + 31 * seed) as f32).sin() / 20.0).collect()
    }

    /// Scores a checkpoint whose layers have these seeds. Returns the steps that were not computed.
    fn skipped(frozen: &mut FrozenLayers, plan: &Arc<Plan>, seeds: [usize; BODY + 1]) -> usize {
        let tensor = |(index, seed)| -> Arc<dyn Weight> {
            Arc::new(waves(WIDTH * WIDTH * if index < BODY { 9 } else { 1 }, seed))
        };
        let weights: Weights = seeds.into_iter().enumerate().map(tensor).collect();
        let (network, pixels) =
            (Network::new(plan.clone(), weights, Precision::F32), waves(3 * SIDE * SIDE * WIDTH, 0));
        let Some(beginning) = frozen.beginning_of(plan, &network) else { return 0 };
        let key = xxh3_128(bytemuck::cast_slice(&pixels));
        let was_kept = locked(&beginning.in_memory).contains_key(&key)
            || beginning.on_disk.as_ref().is_some_and(|shelf| shelf.get(key).is_some());
        assert_eq!(beginning.run(&network, &pixels), network.run(&pixels));
        if was_kept { beginning.cut.steps } else { 0 }
    }

    fn skipped_in_run(shared: &Beginnings, plan: &Arc<Plan>, checkpoints: &[[usize; BODY + 1]]) -> Vec<usize> {
        let mut frozen = FrozenLayers::new(shared);
        checkpoints.iter().map(|&seeds| skipped(&mut frozen, plan, seeds)).collect()
    }

    #[test]
    fn a_run_that_thaws_by_stages_starts_where_its_changes_do() {
        let head = [[0, 0, 0, 0, 1], [0, 0, 0, 0, 2], [0, 0, 0, 0, 2]];
        let last_layer = [[0, 0, 0, 3, 3], [0, 0, 0, 4, 4], [0, 0, 0, 4, 4]];
        let (shared, checkpoints) = (Beginnings::default(), [&head[..], &last_layer, &[[5; 5], [6; 5]]].concat());
        assert_eq!(skipped_in_run(&shared, &plan(), &checkpoints), [0, 5, 5, 0, 3, 3, 0, 0]);
        assert!(shared.budget.take(MEMORY_BYTES), "something is still kept");
    }

    #[test]
    fn the_runs_of_a_sweep_share_a_beginning_only_with_the_same_plan() {
        let (shared, plan) = (Beginnings::default(), plan());
        let run = |plan, seed| skipped_in_run(&shared, plan, &[[0, 0, 0, seed, seed], [0, 0, 0, seed + 1, seed + 1]]);
        assert_eq!([run(&plan, 10), run(&plan, 20), run(&self::plan(), 30)], [[0, 0], [3, 3], [0, 0]]);
    }

    #[test]
    fn what_memory_cannot_hold_is_on_disk_until_the_end() {
        let folder = tempfile::tempdir().unwrap();
        let files = || std::fs::read_dir(folder.path()).unwrap().count();
        let checkpoints = [[0, 0, 0, 0, 1], [0, 0, 0, 0, 2]];
        let with_disk = |bytes| Beginnings {
            budget: Budget::new(0),
            ..Beginnings::new(Some(Shelves::at(folder.path().into(), bytes)))
        };
        assert_eq!(skipped_in_run(&with_disk(0), &plan(), &checkpoints), [0, 0]);
        let (shared, before) = (with_disk(1 << 20), files());
        assert_eq!(skipped_in_run(&shared, &plan(), &checkpoints), [0, 5]);
        assert_eq!(files(), before + 1);
        drop(shared);
        assert_eq!(files(), before);
    }
}
