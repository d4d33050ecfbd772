//! Rewriting a graph into one that gives the same outputs sooner. Each pass is one module, and any may be left out.
//!
//! A pass that folds weights only adds constant nodes, which are computed when a checkpoint is bound.

mod activations;
mod affine;
mod attention;
mod depthwise;
mod epilogues;
mod gates;
mod heads;
mod layer_norm;
mod layout;
mod padding;
mod rewrite;
mod unused_rows;

use crate::graph::Graph;

pub struct Pass {
    pub name: &'static str,
    pub run: fn(&Graph) -> Graph,
}

/// The first two look for patterns as exporters write them. The later ones rely on the layouts being settled.
pub const ALL: [Pass; 11] = [
    Pass { name: "activations", run: activations::run },
    Pass { name: "attention", run: attention::run },
    Pass { name: "layout", run: layout::run },
    Pass { name: "heads", run: heads::run },
    Pass { name: "layer norm", run: layer_norm::run },
    Pass { name: "affine", run: affine::run },
    Pass { name: "padding", run: padding::run },
    Pass { name: "unused rows", run: unused_rows::run },
    Pass { name: "epilogues", run: epilogues::run },
    Pass { name: "gates", run: gates::run },
    Pass { name: "depthwise", run: depthwise::run },
];

pub fn optimize(graph: &Graph) -> Graph {
    ALL.iter().fold(graph.clone(), |graph, pass| (pass.run)(&graph))
}
