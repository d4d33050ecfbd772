//! The options that trade something for time: recipes, precision, synthetic data, niceness.

use crate::support::*;

const FAST: &str = "trainer --data_dir data --recipe cifar10-fast --train_batch_size 8 --device cpu --threads 2 \
                    --phases 0:6,1:12 --train_epochs 3";

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(bytes)
}

#[test]
fn the_fast_recipe_learns_keeps_its_stem_and_resumes_exactly() {
    let scratch = Scratch::new();
    scratch
        .run(&format!("{FAST} --model_dir run --base_learning_rate 3 --mode train_and_eval"))
        .ends(0)
        .says("resnet9");
    assert!(scratch.score(18)["top1_correct"].as_u64() >= Some(18), "{}", scratch.text("run/results.tsv"));
    let [early, late] = [6, 18].map(|step| scratch.weights("run", step));
    assert!(early["conv1.weight"] == late["conv1.weight"] && early["conv2.weight"] != late["conv2.weight"]);

    scratch.remove(&checkpoint(18));
    scratch
        .run(&format!("{FAST} --model_dir run --optimizer sgd --base_learning_rate 3"))
        .ends(1)
        .says("--optimizer: was muon");
    scratch.run(&format!("{FAST} --model_dir run --base_learning_rate 3")).ends(0).says("resuming from step 12");
    assert!(scratch.weights("run", 18) == late);
}

#[test]
fn a_recipes_own_views_are_recorded_and_can_be_turned_off() {
    let scratch = Scratch::new();
    let train = format!("{FAST} --recipe cifar10-94 --model_dir run --base_learning_rate 3");
    scratch.run(&format!("{train} --mode train_and_eval")).ends(0).says("convnet8").says("--tta selective");
    assert!(scratch.score(18)["top1_correct"].as_u64() >= Some(18), "{}", scratch.text("run/results.tsv"));
    scratch.run(&format!("{EVALUATE} --tta none")).ends(1).says("--tta selective").says("--eval_name");
    scratch.run(&format!("{EVALUATE} --tta none --eval_name plain")).ends(0);
    let [own, plain] = [scratch.score(6), scratch.json("run/eval_plain/scores/6.json")];
    assert_eq!([&own["tta"], &plain["tta"]], ["selective", "none"]);
    assert_ne!(own["loss"], plain["loss"]);

    let last = scratch.weights("run", 18);
    assert!(floats(&last["bn2.weight"]).iter().all(|&gamma| gamma == 1.0));
    scratch.remove(&checkpoint(18));
    scratch.run(&train).ends(0).says("resuming from step 12");
    assert!(scratch.weights("run", 18) == last);
}

#[test]
fn a_run_file_without_an_optimiser_means_sgd() {
    let scratch = Scratch::trained();
    let mut run = scratch.json("run/run.json");
    run["config"].as_object_mut().unwrap().remove("optimizer").unwrap();
    scratch.write("run/run.json", run.to_string());
    scratch.run(&format!("{TRAIN} --train_epochs 4")).ends(0).says("resuming from step 18");
}

#[test]
fn flip_averaging_is_recorded_and_keeps_to_its_own_table() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    scratch.run(&format!("{EVALUATE} --tta flip")).ends(1).says("--tta flip").says("--eval_name");
    scratch.run(&format!("{EVALUATE} --tta FLIP --eval_name flip")).ends(0);
    let [plain, flipped] = [scratch.score(18), scratch.json("run/eval_flip/scores/18.json")];
    assert_eq!([&plain["tta"], &flipped["tta"]], ["none", "flip"]);
    assert_ne!(plain["loss"], flipped["loss"]);
}

#[test]
fn mixed_precision_keeps_f32_weights_and_follows_f32() {
    let scratch = Scratch::new();
    scratch.write("tiny.safetensors", crate::other_trainers::plain());
    let train = format!("{TRAIN} --init_checkpoint tiny.safetensors --kernels stock --phases 0:12 --lr_schedule 10:0");
    let moved = |flags: &str, run: &str| {
        scratch.run(&format!("{train} --train_steps 6 --save_checkpoints_steps 3 --model_dir {run} {flags}")).ends(0);
        let [before, after] = [3, 6].map(|step| floats(&scratch.weights(run, step)["conv1.weight"]));
        after.iter().zip(before).map(|(after, before)| after - before).collect::<Vec<_>>()
    };
    let exact = moved("--precision float32", "fp32");
    for (flags, run) in [("--dtype fp16", "fp16"), ("--precision mixed_bfloat16", "bf16")] {
        let error: f32 = moved(flags, run).iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
        let share = (error / exact.iter().map(|value| value * value).sum::<f32>()).sqrt();
        assert!(share > 0.0 && share < 0.25, "{run}: {share}");
    }

    let evaluate = "evaluator --model_dir fp16 --device cpu --kernels stock";
    scratch.run(evaluate).ends(0);
    scratch.run(&format!("{evaluate} --dtype half")).ends(1).says("computed in fp16");
    scratch.run(&format!("{evaluate} --dtype half --eval_name half")).ends(0);
    let [full, half] =
        ["eval", "eval_half"].map(|name| scratch.json(&format!("fp16/{name}/scores/6.json"))["loss"].as_f64().unwrap());
    assert!(full != half && (full - half).abs() < 0.01, "{full} against {half}");
}

#[test]
fn a_type_that_the_device_lacks_is_named_and_changes_nothing() {
    let scratch = Scratch::new();
    scratch.run(&format!("env DAWNWATCH_SIMD=avx2 {TRAIN}")).ends(0);
    scratch
        .run(&format!("env DAWNWATCH_SIMD=avx2 {TRAIN} --model_dir other --precision bfloat16"))
        .ends(0)
        .says("--dtype bf16 is not supported on the CPU");
    assert!(scratch.weights("other", 18) == scratch.weights("run", 18));
    scratch.run(&format!("{TRAIN} --dtype int8")).ends(2).says("fp16");
}

#[test]
fn the_kernels_train_in_bf16_where_the_cpu_has_it() {
    let scratch = Scratch::trained();
    let train =
        format!("env DAWNWATCH_SIMD=emulated-bf16 {TRAIN} --model_dir mixed --dtype bf16 --mode train_and_eval");
    scratch.run(&train).ends(0).says(", in bf16");
    let mixed = scratch.weights("mixed", 18);
    assert!(mixed != scratch.weights("run", 18));
    assert_eq!(scratch.json("mixed/eval/scores/18.json")["dtype"], "fp32");
    scratch.remove("mixed/model.ckpt-18.safetensors");
    scratch.run(&train).ends(0).says("resuming from step 12");
    assert!(scratch.weights("mixed", 18) == mixed);
}

#[test]
fn synthetic_data_needs_no_files_and_has_the_recipes_shape() {
    let scratch = Scratch::new();
    let flags = "--use_synthetic_data --model_dir run --train_steps 2 --train_batch_size 4 --image_size 8 --device cpu";
    scratch
        .run(&format!("trainer --recipe cifar10-resnet56 --mode train_and_eval --data_dir none {flags}"))
        .ends(0)
        .says("is not read");
    assert_eq!(scratch.json("run/run.json")["config"]["steps_per_epoch"], 12_500);
    assert_eq!(scratch.score(2)["per_class"]["images"], serde_json::json!(vec![100; 10]));
}

#[cfg(target_os = "linux")]
#[test]
fn every_thread_of_the_evaluator_has_its_niceness() {
    let scratch = Scratch::trained();
    for name in ["run/DONE", "run/train/journal.jsonl", &checkpoint(18)] {
        scratch.remove(name);
    }
    let own = rustix::process::getpriority_process(None).unwrap();
    for (flags, expected) in [("", own.max(10)), ("--nice 19", 19)] {
        let mut evaluator = scratch.start(&format!("{EVALUATE} {flags}"));
        let threads =
            std::fs::read_dir(format!("/proc/{}/task", evaluator.says("Waiting for it to resume").id())).unwrap();
        let statistics: Vec<_> =
            threads.filter_map(|thread| std::fs::read_to_string(thread.unwrap().path().join("stat")).ok()).collect();
        assert!(statistics.len() > 1);
        for line in statistics {
            assert_eq!(line.rsplit(") ").next().unwrap().split(' ').nth(16), Some(&*expected.to_string()), "{line}");
        }
    }
}
