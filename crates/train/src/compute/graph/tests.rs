//! Random graphs on our kernels and on Burn, with and without the passes, against `rten` on the same file.

use std::sync::Arc;

use dawnwatch_core::config::{Kernels, LUMA};
use dawnwatch_formats::onnx::{ExternalFiles, Model};
use dawnwatch_graph::onnx::{ImageInput, import};
use dawnwatch_graph::{Network, Plan, Precision, passes};
use dawnwatch_models::device::LoadedNetwork;
use dawnwatch_testing::{RandomModel, assert_near, random_onnx, seeded};
use proptest::prelude::*;

use super::BurnNetwork;
use crate::compute::Compute;

fn by_rten(model: &RandomModel) -> Vec<f32> {
    let [height, width] = model.size;
    let images = model.pixels.chunks(3 * height * width);
    let planes = images.flat_map(|image| (0..3).flat_map(|channel| image[channel..].iter().step_by(3)));
    let input = rten::Value::from_shape([3, 3, height, width], planes.copied().collect::<Vec<f32>>()).unwrap();
    let output = rten::Model::load(model.bytes.clone()).unwrap().run_one(input.into(), None).unwrap();
    output.into_shape_vec::<f32, 2>().unwrap().1
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn three_engines_agree_with_and_without_the_passes(seed: u64) {
        let random = random_onnx(seed);
        let expected = by_rten(&random);
        let model = Model::read(random.bytes).unwrap();
        let imported = import(&model, &ExternalFiles::new(), &ImageInput::of(&model).unwrap(), [random.size[0], random.size[1], 3], LUMA).unwrap();
        for graph in [passes::optimize(&imported.graph), imported.graph] {
            let plan = Arc::new(Plan::new(graph, 8).unwrap());
            let ours = Network::new(plan.clone(), imported.weights.clone(), Precision::F32);
            assert_near("our kernels", &ours.run(&random.pixels), &expected, 1e-4);
            let burn = BurnNetwork::new(plan, imported.weights.clone(), &Compute::cpu(Kernels::Stock));
            assert_near("Burn", &burn.run(random.pixels.clone()).unwrap(), &expected, 1e-4);
        }
    }
}
