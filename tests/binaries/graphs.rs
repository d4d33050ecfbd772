//! ONNX files through the inference graph: planning, precision, and files that are damaged or absurd.

use dawnwatch_formats::onnx::{Axis, Graph, Model, ValueInfo};

use crate::support::*;

const SCORE: &str = "evaluator --model_dir run --data_dir data --device cpu --once --settle_secs 0";
const EMULATING: &str = "env DAWNWATCH_SIMD=emulated-bf16";

/// A linear classifier of 8-pixel images, after `operator` with this list of whole numbers. `seed` gives its weights.
fn classifier(seed: usize, operator: &str, integers: &[i64]) -> Vec<u8> {
    let axes = vec![Axis::named("batch"), Axis::with_extent(3), Axis::with_extent(8), Axis::with_extent(8)];
    let mut graph = Graph::new("test", ValueInfo::floats("x", axes), ValueInfo::floats("y", Vec::new()));
    let integers = graph.add_integers("integers".into(), integers);
    let rows = graph.add_node(operator, vec!["x".into(), integers], Vec::new(), "rows".into());
    let values: Vec<f32> = (0..3 * 192).map(|at| ((at * seed) as f32).sin() / 10.0).collect();
    let weights = graph.add_constant("weights".into(), &[192, 3], &values);
    graph.add_node("MatMul", vec![rows, weights], Vec::new(), "y".into());
    Model::new(graph, 8, 18).to_bytes()
}

fn loss(scratch: &Scratch, folder: &str, step: u64) -> f64 {
    scratch.json(&format!("run/{folder}/scores/{step}.json"))["loss"].as_f64().unwrap()
}

#[test]
fn a_run_is_planned_once_and_each_checkpoint_has_its_own_weights() {
    let scratch = Scratch::new();
    for (step, seed) in [(1, 1), (2, 2), (3, 1)] {
        scratch.write(&format!("run/epoch_{step}.onnx"), classifier(seed, "Reshape", &[-1, 192]));
    }
    let log = scratch.run(&format!("env RUST_LOG=dawnwatch=debug {SCORE} {PREPROCESSING}")).ends(0).log();
    assert_eq!(log.matches("planned the network").count(), 1, "{log}");
    let losses = [1, 2, 3].map(|step| loss(&scratch, "eval", step));
    assert!(losses[0] == losses[2] && losses[0] != losses[1], "{losses:?}");

    scratch.run(&format!("{SCORE} {PREPROCESSING} --kernels stock --eval_name burn")).ends(0);
    assert_eq!(scratch.json("run/eval_burn/scores/2.json")["engine"], "burn");
    assert!((loss(&scratch, "eval_burn", 2) - losses[1]).abs() < 1e-5);
}

#[test]
fn bf16_is_recorded_and_is_not_mixed_with_rows_in_fp32() {
    let scratch = Scratch::trained();
    scratch.rename(&checkpoint(18), "last");
    scratch.run(&format!("{EVALUATE} --once")).wait();
    scratch.rename("last", &checkpoint(18));
    let in_bf16 = format!("{EMULATING} {EVALUATE} --dtype bf16");
    scratch.run(&in_bf16).ends(1).says("computed in bf16").says("--rescore");
    scratch.run(EVALUATE).ends(0);
    assert_eq!(scratch.score(18)["dtype"], "fp32");

    scratch.run(&format!("{in_bf16} --eval_name half")).ends(0).says("in bf16");
    let score = scratch.json("run/eval_half/scores/18.json");
    assert!(score["dtype"] == "bf16" && score["conditions"]["method"]["scored_by"]["dtype"] == "bf16");
    let [full, half] = ["eval", "eval_half"].map(|folder| loss(&scratch, folder, 18));
    assert!(full != half && (full - half).abs() < 0.05, "{full} against {half}");
    scratch.run(&format!("{EVALUATE} --eval_name half")).ends(1).says("computed in bf16");
    scratch
        .run(&format!("env DAWNWATCH_SIMD=avx2 {EVALUATE} --dtype bf16 --eval_name old"))
        .ends(0)
        .says("AVX512-BF16");
}

#[test]
fn an_onnx_run_goes_on_in_bf16_after_a_restart() {
    let scratch = Scratch::new();
    for step in [1, 2] {
        scratch.write(&format!("run/epoch_{step}.onnx"), classifier(step, "Reshape", &[-1, 192]));
        scratch.run(&format!("{EMULATING} {SCORE} {PREPROCESSING} --dtype bf16")).ends(0);
        assert_eq!(scratch.json(&format!("run/eval/scores/{step}.json"))["dtype"], "bf16");
    }
    scratch.run(&format!("{SCORE} {PREPROCESSING}")).ends(1).says("computed in bf16");
}

#[test]
fn a_damaged_or_absurd_file_is_named_with_its_cause() {
    let scratch = Scratch::new();
    let good = classifier(1, "Reshape", &[-1, 192]);
    let mut short_tensor = Model::read(good.clone()).unwrap();
    short_tensor.graph.initializers[1].shape = vec![1 << 40, 3];
    let mut circular = Model::read(good.clone()).unwrap();
    circular.graph.nodes[0].inputs[0] = "y".into();
    for (bytes, cause) in [
        (good[..good.len() / 2].to_vec(), "cut short"),
        (short_tensor.to_bytes(), "the tensor `weights` does not fit its data"),
        (classifier(1, "Expand", &[1 << 40, 1, 1, 1]), "over the limit of 4 GiB"),
        (classifier(1, "Reshape", &[-1, 191]), "cannot have the shape [-1, 191]"),
        (classifier(1, "Invented", &[1]), "the operator Invented"),
        (circular.to_bytes(), "the value `y`, which nothing gives"),
    ] {
        scratch.write("bad.onnx", bytes);
        scratch
            .run("evaluator --checkpoint bad.onnx --data_dir data --device cpu")
            .ends(1)
            .says("bad.onnx")
            .says(cause);
    }
}
