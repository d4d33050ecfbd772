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

#[cfg(all(feature = "wgpu", target_os = "linux"))]
#[test]
fn a_machine_without_a_driver_is_told_what_to_install() {
    let scratch = Scratch::new();
    let without =
        format!("env VK_DRIVER_FILES=/none VK_ICD_FILENAMES=/none __EGL_VENDOR_LIBRARY_FILENAMES=/none {TRAIN}");
    scratch.run(&format!("{without} --device wgpu")).ends(1).says("Vulkan driver");
    scratch.run(&format!("{without} --device auto")).ends(0).says("on the CPU");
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

    scratch.run(EVALUATE).ends(0);
    scratch.run(&format!("{EVALUATE} --device wgpu --eval_name gpu --latest_only")).ends(0).says("(wgpu)");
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
