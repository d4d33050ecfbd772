//! What a trainer writes, and when it refuses to go on.

use crate::support::*;

#[test]
fn a_run_leaves_start_checkpoints_and_done() {
    let scratch = Scratch::new();
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let before = now();
    let mut trainer = scratch.run(&format!("{TRAIN} --phases 0:8,1.5:12 --save_checkpoints_steps 7"));
    assert_eq!(trainer.ends(0).says("the recipe is small").output(), "");
    assert!((before..now()).contains(&scratch.text("run/START").trim().parse().unwrap()));
    assert_eq!((scratch.steps("run"), scratch.text("run/DONE")), (vec![7, 9, 14, 18], "18\n".into()));
    assert_eq!(scratch.names("run/train", "optimizer"), ["optimizer-14.safetensors", "optimizer-18.safetensors"]);
    assert_eq!(scratch.json("run/run.json")["classes"], serde_json::json!(["ant", "bee", "cat"]));
}

#[test]
fn saving_by_seconds_changes_no_weight() {
    let scratch = Scratch::trained();
    scratch.run(&format!("{TRAIN} --model_dir timed --save_checkpoints_secs 0.000001")).ends(0);
    assert_eq!(scratch.steps("timed"), Vec::from_iter(1..=18));
    assert!(scratch.weights("timed", 18) == scratch.weights("run", 18));
}

#[test]
fn a_diverging_run_stops_with_advice_and_saves_nothing_of_it() {
    let scratch = Scratch::new();
    let flags = "--base_learning_rate 1e9 --lr_schedule 1e9:0 --save_checkpoints_steps 1";
    scratch.run(&format!("{TRAIN} {flags}")).ends(1).says("not finite").says("--base_learning_rate");
    assert!(!scratch.has("run/DONE") && scratch.steps("run").len() < 18);
    for step in scratch.steps("run") {
        let kernel: Vec<f32> = bytemuck::pod_collect_to_vec(&scratch.weights("run", step)["conv1.weight"]);
        assert!(kernel.iter().all(|weight| weight.is_finite()));
    }
}

#[test]
fn a_second_trainer_is_told_who_holds_the_directory_until_that_one_dies() {
    let scratch = Scratch::new();
    let mut first = scratch.start(&format!("{TRAIN} {ENDLESS}"));
    first.says("training at");
    scratch.run(TRAIN).ends(1).says(&format!("another trainer (process {}", first.id()));
    drop(first);
    scratch.run(TRAIN).ends(0);
}

#[test]
fn a_full_disk_is_named_and_harms_nothing() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    let table = scratch.text("run/results.tsv");
    let last = scratch.bytes(&checkpoint(18));
    let longer = format!("{TRAIN} --train_epochs 4");
    scratch.run(&format!("sh -c 'ulimit -f 100; exec {longer}'")).ends(1).says("The disk is full");
    assert!(scratch.steps("run") == [6, 12, 18] && scratch.bytes(&checkpoint(18)) == last);
    assert!(scratch.names("run/train", ".tmp").is_empty());

    scratch.run(&longer).ends(0);
    // The log goes through a pipe, which the limit does not touch.
    scratch.run(&format!("sh -c '(ulimit -f 0; exec {EVALUATE}) 2>&1 | cat >&2'")).says("The disk is full");
    assert_eq!(scratch.text("run/results.tsv"), table);
    scratch.run(EVALUATE).ends(0);
    assert_eq!(scratch.epochs(), ["1", "2", "3", "4"]);
}

#[test]
fn flags_override_the_file_and_the_file_the_recipe() {
    let scratch = Scratch::new();
    scratch.write(
        "run.toml",
        "\u{feff}# mine\r\nMomentum = 0.5\r\n\r\nseed = 3\r\ntrain_steps = 2\r\nmodel = \"ResNet32\"\r\n",
    );
    scratch.run(&format!("{TRAIN} --config run.toml --seed 4")).ends(0);
    let config = &scratch.json("run/run.json")["config"];
    let found = ["momentum", "seed", "total_steps", "model", "batch_norm_decay"].map(|key| config[key].to_string());
    assert_eq!(found, ["0.5", "4", "18", "\"resnet32\"", "0.9"]);
}

#[test]
fn a_default_batch_shrinks_to_the_data() {
    let scratch = Scratch::new();
    scratch.run("trainer --data_dir data --train_epochs 1 --device cpu").ends(0).says("the batch is reduced");
    let run = format!("runs/{}/run.json", scratch.names("runs", "small-")[0]);
    assert_eq!(scratch.json(&run)["config"]["batch_size"], 16);
}

#[test]
fn stock_kernels_train_and_score_like_the_tuned_ones() {
    let scratch = Scratch::new();
    let losses = ["tuned", "stock"].map(|kernels| {
        let flags = format!("--model_dir {kernels} --kernels {kernels} --phases 0:12 --train_steps 3");
        scratch.run(&format!("{TRAIN} --mode train_and_eval {flags}")).ends(0);
        scratch.json(&format!("{kernels}/eval/scores/3.json"))["loss"].as_f64().unwrap()
    });
    assert!((losses[0] - losses[1]).abs() < 1e-4, "{losses:?}");
}
