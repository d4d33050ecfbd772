//! Recognises GELU, SiLU, hard-swish and their like from their pieces.
//!
//! Exporters spell each in several ways. So no spelling is matched: any chain that is a function of one tensor alone
//! is tried on a range of numbers, and compared with the known functions.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use dawnwatch_kernels::inference::{Function, map};

use super::rewrite::rewrite;
use crate::graph::{Graph, Id, Node, Op};

/// Files round their constants, such as the root of two, to about seven digits.
const TOLERANCE: f32 = 2e-6;
/// No known function has more pieces.
const MAX_PIECES: usize = 12;
/// Nor are its pieces further apart.
const REMEMBERED_NODES: usize = 256;

const KNOWN: [Function; 9] = [
    Function::Relu,
    Function::Clamp { low: 0.0, high: 6.0 },
    Function::Swish { slope: 1.0 },
    // CLIP's "quick GELU".
    Function::Swish { slope: 1.702 },
    Function::HardSwish,
    Function::HardSigmoid { slope: 1.0 / 6.0, offset: 0.5 },
    Function::Gelu,
    Function::TanhGelu,
    Function::Sigmoid,
];

/// Close together where the functions bend. Then far out and near zero, where a clamp or a threshold would show.
static SAMPLES: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let near = (-64..=64).map(|step| step as f32 * 0.13);
    near.chain((-40..36).flat_map(|power| [1.0, -1.0].map(|sign| sign * 2f32.powi(power)))).collect()
});

/// The tolerance shrinks toward zero, since an epsilon that keeps a divisor from being 0 must not be lost.
fn are_close(values: &[f32], expected: &[f32]) -> bool {
    let is_close = |((value, expected), x): ((&f32, &f32), &f32)| {
        (value - expected).abs() <= TOLERANCE * expected.abs().max(x.abs().min(1.0))
    };
    values.iter().zip(expected).zip(&*SAMPLES).all(is_close)
}

/// A node's values where the result of `source` is [`SAMPLES`].
#[derive(Clone)]
struct Curve {
    source: Id,
    values: Vec<f32>,
    pieces: usize,
}

pub fn run(graph: &Graph) -> Graph {
    let known = KNOWN.map(|function| (function, map(function, &SAMPLES)));
    // For each node, its curve over each earlier node that it is a function of.
    let mut curves = BTreeMap::<Id, Vec<Curve>>::new();
    rewrite(graph, |new, node| {
        let found = curves_of(&new.graph, node, &curves);
        let recognise = |curve: &Curve| {
            let (function, _) = known.iter().find(|(_, expected)| are_close(&curve.values, expected))?;
            Some((curve.source, *function))
        };
        let id = match found.iter().filter_map(recognise).min_by_key(|(source, _)| *source) {
            Some((source, function)) => new.graph.add(Op::Map(function), &[source]),
            None => new.graph.add(node.op.clone(), &node.inputs),
        };
        curves.insert(id, found);
        if curves.len() > REMEMBERED_NODES {
            curves.pop_first();
        }
        Some(id)
    })
}

fn curves_of(graph: &Graph, node: &Node, curves: &BTreeMap<Id, Vec<Curve>>) -> Vec<Curve> {
    let all_of = |input: Id| {
        let itself = Curve { source: input, values: SAMPLES.clone(), pieces: 0 };
        let earlier = curves.get(&input).into_iter().flatten().filter(|curve| curve.pieces < MAX_PIECES);
        earlier.cloned().chain([itself])
    };
    match (&node.op, &node.inputs[..]) {
        (&Op::Map(function), &[input]) => all_of(input)
            .map(|curve| Curve { values: map(function, &curve.values).to_vec(), pieces: curve.pieces + 1, ..curve })
            .collect(),
        (&Op::Combine { arithmetic, .. }, &[left, right]) => {
            let over = |input: Id, source: Id| match graph.scalar(input) {
                Some(number) => Some(Curve { source, values: vec![number; SAMPLES.len()], pieces: 0 }),
                None => all_of(input).find(|curve| curve.source == source && graph[input].len == node.len),
            };
            // A repeated operand would pair each value with others than itself.
            let varying = if graph.scalar(left).is_some() { right } else { left };
            let combined = |Curve { source, .. }| {
                let [left, right] = [over(left, source)?, over(right, source)?];
                let values = left.values.iter().zip(&right.values).map(|(&left, &right)| arithmetic.of(left, right));
                Some(Curve { source, values: values.collect(), pieces: left.pieces.max(right.pieces) + 1 })
            };
            all_of(varying).filter_map(combined).collect()
        }
        _ => Vec::new(),
    }
}
