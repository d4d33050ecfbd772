//! `--device wgpu` and `--device cuda`.

use crate::support::*;

#[cfg(not(feature = "wgpu"))]
#[test]
fn a_build_without_the_feature_says_how_to_get_it() {
    Scratch::new().run(&format!("{TRAIN} --device wgpu")).ends(1).says("--features wgpu");
}

#[cfg(not(feature = "cuda"))]
#[test]
fn a_build_without_cuda_says_how_to_get_it() {
    Scratch::new().run(&format!("{TRAIN} --device cuda")).ends(1).says("--features cuda");
}

#[test]
fn an_evaluator_that_falls_behind_says_how_to_name_a_gpu() {
    use rustix::process::Signal;

    use crate::other_trainers::{FOREIGN, plain};

    for (device, is_said) in [("auto", true), ("cpu", false)] {
        let scratch = Scratch::new();
        scratch.write("theirs/epoch_1.pt", plain());
        let mut evaluator = scratch.start(&format!("{FOREIGN} --device {device} --train_epochs 4"));
        evaluator.says("on the CPU").says("waiting for the next checkpoint").signal(Signal::STOP);
        (2..=4).for_each(|epoch| scratch.write(&format!("theirs/epoch_{epoch}.pt"), plain()));
        evaluator.signal(Signal::CONT);
        assert_eq!(evaluator.ends(0).log().contains("Name a free one with --device"), is_said, "{}", evaluator.log());
    }
}

#[test]
fn a_gpus_number_is_checked() {
    let scratch = Scratch::new();
    for wrong in ["cpu:0", "cuda:one", "cuda:0,1"] {
        scratch.run(&format!("{TRAIN} --device {wrong}")).ends(2).says("as in cuda:1");
    }
    scratch.run(&format!("{TRAIN} --device wgpu:1 --num_gpus 2")).ends(2).says("names one GPU");
    scratch.run(&format!("{TRAIN} --device cuda:0 --num_gpus 0")).ends(2).says("both the CPU and a GPU");
}

#[cfg(all(feature = "wgpu", target_os = "linux"))]
#[test]
fn a_machine_without_a_driver_is_told_what_to_install() {
    let scratch = Scratch::new();
    let without =
        format!("env VK_DRIVER_FILES=/none VK_ICD_FILENAMES=/none __EGL_VENDOR_LIBRARY_FILENAMES=/none {TRAIN}");
    scratch.run(&format!("{without} --device wgpu")).ends(1).says("Vulkan driver");
    scratch.run(&format!("{without} --device auto")).ends(0).says("no GPU is used: ").says("on the CPU");
    scratch.run(&format!("{without} --device auto --num_gpus 1")).ends(1).says("Vulkan driver");
}

/// The weights in `run/` and in `cpu/`.
#[cfg(feature = "wgpu")]
fn assert_close(scratch: &Scratch, step: u64) {
    let floats = |bytes: &Vec<u8>| bytemuck::pod_collect_to_vec::<u8, f32>(bytes);
    for ((name, mixed), plain) in scratch.weights("run", step).iter().zip(scratch.weights("cpu", step).values()) {
        let worst = floats(mixed).iter().zip(floats(plain)).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
        assert!(worst < Some(1e-4), "{name}: {worst:?}");
    }
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a GPU, or Mesa's Vulkan drivers"]
fn checkpoints_move_between_devices_and_give_the_same_numbers() {
    let scratch = Scratch::new();
    // Each distinct layer costs a software driver many seconds of compiling and tuning.
    scratch.write("tiny.safetensors", crate::other_trainers::plain());
    let flags = "--phases 0:12 --lr_schedule 10:0 --train_batch_size 4 --save_checkpoints_steps 1";
    let train = format!("{TRAIN} --init_checkpoint tiny.safetensors {flags}");
    scratch.run(&format!("{train} --train_steps 3 --model_dir cpu")).ends(0);
    for (steps, device) in [(1, "cpu"), (2, "wgpu"), (3, "cpu")] {
        scratch.run(&format!("{train} --train_steps {steps} --device {device}")).ends(0);
    }
    assert_close(&scratch, 3);
    scratch.run(&format!("{train} --device wgpu --num_gpus 64")).ends(1).says("this machine has");
    scratch.run(&format!("{EVALUATE} --device wgpu:63")).ends(1).says("numbered from 0");

    scratch.run(EVALUATE).ends(0);
    scratch.run(&format!("{EVALUATE} --device wgpu:0 --eval_name gpu --latest_only")).ends(0).says("(wgpu)");
    let [cpu, gpu] = [scratch.score(3), scratch.json("run/eval_gpu/scores/3.json")];
    assert!((cpu["loss"].as_f64().unwrap() - gpu["loss"].as_f64().unwrap()).abs() < 1e-4);
    assert_eq!(cpu["per_class"], gpu["per_class"]);
    assert!(!scratch.names("cache/gpu", ".db").is_empty(), "the tuning results should be kept");
}

#[cfg(all(feature = "wgpu", feature = "mpi"))]
#[test]
#[ignore = "needs Open MPI, and a GPU or Mesa's Vulkan drivers"]
fn ranks_on_a_gpu_take_the_step_of_cpu_replicas() {
    let scratch = Scratch::new();
    scratch.write("tiny.safetensors", crate::other_trainers::plain());
    let train = format!("{TRAIN} --init_checkpoint tiny.safetensors --phases 0:12 --lr_schedule 10:0 --train_steps 1");
    scratch.run(&format!("{train} --cpu_replicas 2 --model_dir cpu")).ends(0);
    scratch.run(&format!("{MPIRUN} -n 2 {train} --device wgpu")).ends(0).says("(wgpu)");
    assert_close(&scratch, 1);
}

/// A classifier of 32-pixel images that needs a tensor of 9 MiB for each.
#[cfg(feature = "wgpu")]
fn hungry_classifier() -> Vec<u8> {
    use dawnwatch_formats::onnx::{Axis, Graph, Model, ValueInfo};

    let axes = vec![Axis::named("batch"), Axis::with_extent(3), Axis::with_extent(32), Axis::with_extent(32)];
    let mut graph = Graph::new("test", ValueInfo::floats("x", axes), ValueInfo::floats("y", Vec::new()));
    let shape = graph.add_integers("shape".into(), &[-1, 3072, 1]);
    let column = graph.add_node("Reshape", vec!["x".into(), shape], Vec::new(), "column".into());
    let factors: Vec<f32> = (0..768).map(|index| (index as f32).cos()).collect();
    let row = graph.add_constant("row".into(), &[768], &factors);
    let table = graph.add_node("Mul", vec![column, row], Vec::new(), "table".into());
    let shape = graph.add_integers("flat_shape".into(), &[-1, 3072 * 768]);
    let flat = graph.add_node("Reshape", vec![table, shape], Vec::new(), "flat".into());
    let chosen = graph.add_integers("chosen".into(), &[5, 1_000_000, 2_000_000]);
    let axis = vec![dawnwatch_formats::onnx::Attribute::int("axis", 1)];
    graph.add_node("Gather", vec![flat, chosen], axis, "y".into());
    Model::new(graph, 8, 18).to_bytes()
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs Mesa's software Vulkan driver, whose buffers end at 128 MiB, and no GPU"]
fn a_batch_that_does_not_fit_is_halved() {
    let scratch = Scratch::new();
    scratch.write("run/epoch_1.onnx", hungry_classifier());
    let score = format!("evaluator --model_dir run --data_dir data --once --settle_secs 0 {PREPROCESSING}");
    scratch.run(&format!("{score} --device cpu")).ends(0);
    scratch.run(&format!("{score} --device wgpu --eval_name gpu")).ends(0).says("goes on in batches of 11");
    let [cpu, gpu] = ["eval", "eval_gpu"].map(|folder| scratch.json(&format!("run/{folder}/scores/1.json")));
    assert!((cpu["loss"].as_f64().unwrap() - gpu["loss"].as_f64().unwrap()).abs() < 1e-5);
    assert_eq!(cpu["per_class"], gpu["per_class"]);
}
