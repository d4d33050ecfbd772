//! The kernels against naive loops, over awkward shapes and several thread counts.
//!
//! `.ci/memcheck` runs these under Valgrind. So every input is an allocation of exactly its size,
//! and a shape is large along only one axis at a time.

mod bad_arguments;
mod bf16;
mod conv;
mod gemm;
mod inference;
mod norm;
mod pool;
mod reference;
mod sgd;
mod tape;

use std::sync::LazyLock;

use proptest::prelude::*;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{ConvShape, GlobalPool, Nonlinearity, Parameters, Precision, Unit, UnitShape, Window};

pub const POINTWISE: Window = Window { size: 1, stride: 1, padding: [(0, 0); 2] };
/// The window that Winograd's algorithm applies to.
const THREE_BY_THREE: Window = Window { size: 3, stride: 1, padding: [(1, 1); 2] };
/// Up to more threads than a small layer has blocks of pixels.
const THREAD_COUNTS: [usize; 4] = [1, 2, 3, 16];

pub fn conv_shape(input: [usize; 4], outputs: usize, window: Window) -> ConvShape {
    let [batch, height, width, inputs] = input;
    ConvShape { batch, height, width, inputs, outputs, groups: 1, window }
}

/// With a ReLU, and no pool.
pub fn plain_unit(conv: ConvShape, parameters: Parameters<&[f32]>) -> Unit<'_> {
    let shape = UnitShape { conv, epsilon: 1e-5, nonlinearity: Nonlinearity::Relu, pool: None, pools_first: false };
    Unit { shape, parameters, learns: true, precision: Precision::F32 }
}

fn any_nonlinearity() -> impl Strategy<Value = Nonlinearity> {
    proptest::sample::select(&[Nonlinearity::Identity, Nonlinearity::Relu, Nonlinearity::Gelu])
}

fn any_threads() -> impl Strategy<Value = usize> {
    proptest::sample::select(&THREAD_COUNTS)
}

/// The pools are kept between cases, so that kernels meet memory that others have used.
fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    static POOLS: LazyLock<[ThreadPool; 4]> =
        LazyLock::new(|| THREAD_COUNTS.map(|count| ThreadPoolBuilder::new().num_threads(count).build().unwrap()));
    POOLS.iter().find(|pool| pool.current_num_threads() == threads).unwrap().install(work)
}

fn any_summary() -> impl Strategy<Value = GlobalPool> {
    prop_oneof![Just(GlobalPool::Average), Just(GlobalPool::Max)]
}

/// It fits a map of three pixels a side, and never covers only padding.
fn any_pool() -> impl Strategy<Value = Window> {
    let padding = proptest::array::uniform2((0..2usize, 0..2usize));
    let general = (2..4usize, 1..4usize, padding).prop_map(|(size, stride, padding)| Window { size, stride, padding });
    prop_oneof![general, Just(Window { size: 2, stride: 2, padding: [(0, 0); 2] })]
}

struct Random(Pcg64Mcg);

impl Random {
    fn new(seed: u64) -> Self {
        Self(Pcg64Mcg::seed_from_u64(seed))
    }

    fn values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.0.random_range(-1.0..1.0)).collect()
    }

    /// Few different values, so that many are equal.
    fn coarse_values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| f32::from(self.0.random_range(-4..4i8))).collect()
    }
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| f64::from(value)).collect()
}

#[track_caller]
fn assert_close(what: &str, actual: &[f32], expected: &[f64]) {
    assert_eq!(actual.len(), expected.len(), "length of {what}");
    let scale = expected.iter().fold(1.0f64, |most, value| most.max(value.abs()));
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let error = (f64::from(actual) - expected).abs();
        assert!(error <= 1e-4 * scale, "{what} at {index}: {actual} against {expected}, scale {scale}");
    }
}
