//! Small random classifiers as ONNX files, made of the blocks and the spellings that real exporters write.

mod builder;
mod convolutions;
mod transformer;

use dawnwatch_formats::onnx::{Attribute, Axis, Graph, Model, ValueInfo};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use builder::{Builder, Value};

pub struct RandomModel {
    pub bytes: Vec<u8>,
    /// The input is `[images, 3, height, width]`.
    pub size: [usize; 2],
    /// Three images, channels last.
    pub pixels: Vec<f32>,
}

pub fn random_onnx(seed: u64) -> RandomModel {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let size @ [height, width] = [(); 2].map(|()| random.random_range(6..26));
    let axes = [Axis::named("batch"), Axis::with_extent(3), Axis::with_extent(height), Axis::with_extent(width)];
    let output = ValueInfo::floats("logits", vec![Axis::named("batch"), Axis::named("classes")]);
    let mut builder =
        Builder { graph: Graph::new("random", ValueInfo::floats("images", axes.into()), output), random, names: 0 };
    let mut value = builder.any_convolution(&Value { name: "images".into(), shape: vec![3, height, width] });
    for _ in 0..builder.between(1, 4) {
        value = builder.any_block(&value);
    }
    let features = if builder.chance() { builder.transformer(&value) } else { builder.pooled(&value) };
    let classes = builder.between(2, 11);
    let weights = builder.weights(&[classes, features.shape[0]], features.shape[0]);
    let inputs = vec![features.name, weights, builder.weights(&[classes], 4)];
    builder.graph.add_node("Gemm", inputs, vec![Attribute::int("transB", 1)], "logits".into());
    let pixels = builder.values(3 * height * width * 3, 1.0);
    RandomModel { bytes: Model::new(builder.graph, 8, 18).to_bytes(), size, pixels }
}
