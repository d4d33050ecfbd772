//! Directories that another trainer writes. `tests/outside` has those of the real frameworks.

use std::fs::File;
use std::time::{Duration, UNIX_EPOCH};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::support::*;
use crate::watching::WAYS;

/// It leaves nothing to be assumed.
pub const FOREIGN: &str = "evaluator --model_dir theirs --data_dir data --image_size 12 --device cpu --settle_secs 0.3 \
                           --network resnet --crop_pct 1 --interpolation bilinear --mean 0.5 --std 0.5";
/// It states neither the network nor the preprocessing.
pub const ASSUMING: &str =
    "evaluator --model_dir theirs --data_dir data --image_size 12 --device cpu --settle_secs 0.3";
pub const TABLE: &str = "theirs/results.tsv";
const LONG_AGO: u64 = 1_600_000_000;

/// The smallest ResNet that torchvision's names can describe, with each name passed through `rename`.
pub fn weights(rename: impl Fn(&str) -> Option<String>) -> Vec<u8> {
    let mut shapes = vec![("fc.weight".to_owned(), vec![3, 4]), ("fc.bias".to_owned(), vec![3])];
    for (prefix, number, kernel) in
        [("", 1, [4, 3, 7, 7]), ("layer1.0.", 1, [4, 4, 3, 3]), ("layer1.0.", 2, [4, 4, 3, 3])]
    {
        shapes.push((format!("{prefix}conv{number}.weight"), kernel.into()));
        shapes.extend(
            ["weight", "bias", "running_mean", "running_var"]
                .map(|part| (format!("{prefix}bn{number}.{part}"), vec![4])),
        );
    }
    let values: Vec<f32> = (0..588).map(|index| 0.01 + (index * 37 % 101) as f32 / 900.0).collect();
    let views = shapes.iter().filter_map(|(name, shape)| {
        let data = bytemuck::cast_slice(&values[..shape.iter().product()]);
        Some((rename(name)?, TensorView::new(Dtype::F32, shape.clone(), data).unwrap()))
    });
    safetensors::serialize(views, None).unwrap()
}

/// Weights that take every image for one class. Each `variant` has another loss.
pub fn always_answering(class: usize, variant: u64) -> Vec<u8> {
    let mut bias = [0.0f32; 3];
    bias[class] = 3.0 + (variant % 1000) as f32 / 20.0;
    let plain = plain();
    let mut tensors = SafeTensors::deserialize(&plain).unwrap().tensors();
    tensors.retain(|(name, _)| !name.starts_with("fc."));
    tensors.push(("fc.weight".into(), TensorView::new(Dtype::F32, vec![3, 4], &[0; 48]).unwrap()));
    tensors.push(("fc.bias".into(), TensorView::new(Dtype::F32, vec![3], bytemuck::cast_slice(&bias)).unwrap()));
    safetensors::serialize(tensors, None).unwrap()
}

pub fn plain() -> Vec<u8> {
    weights(|name| Some(name.to_owned()))
}

/// Writes a file in `theirs/` as if `seconds` into a run long ago.
pub fn write_at(scratch: &Scratch, name: &str, content: impl AsRef<[u8]>, seconds: u64) {
    scratch.write(&format!("theirs/{name}"), content);
    let file = File::open(scratch.path(&format!("theirs/{name}"))).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_secs(LONG_AGO + seconds)).unwrap();
}

pub fn old_run(names: [&str; 2]) -> Scratch {
    let scratch = Scratch::new();
    write_at(&scratch, "START", LONG_AGO.to_string(), 0);
    write_at(&scratch, names[0], plain(), 900);
    write_at(&scratch, names[1], plain(), 2700);
    scratch
}

const NUMBERED: [&str; 2] = ["model.ckpt-5.safetensors", "model.ckpt-20.safetensors"];

#[test]
fn each_naming_gives_its_epochs_and_an_old_run_ends_the_command() {
    for (names, flags, epochs) in [
        (NUMBERED, "--steps_per_epoch 10", ["0.5", "2"]),
        (NUMBERED, "--num_train_images 85 --train_batch_size 8", ["0.5", "2"]),
        (
            ["checkpoint-500/model.safetensors", "checkpoint-1000/model.safetensors"],
            "--steps_per_epoch 500",
            ["1", "2"],
        ),
        (["epoch=3-step=1200.ckpt", "epoch=9-step=3000.ckpt"], "", ["4", "10"]),
        (["checkpoint-3.pth.tar", "checkpoint-10.pth.tar"], "", ["4", "11"]),
        (["e2/net", "e10/net"], r"--checkpoint_pattern 'e(?<epoch>\d+)/net'", ["2", "10"]),
        (["a/b/kd_temp_1", "a/b/kd_temp_2"], r"--checkpoint_pattern '.*/kd_temp_(?<epoch0>\d+)'", ["2", "3"]),
    ] {
        let scratch = old_run(names);
        write_at(&scratch, "last.ckpt", plain(), 2700);
        let log = scratch.run(&format!("{FOREIGN} {flags}")).ends(0).says("looks finished").log();
        assert_eq!(log.matches("passing over last.ckpt").count(), 1, "{log}");
        assert_eq!([scratch.column(TABLE, 0), scratch.column(TABLE, 1)], [epochs, ["0.250000", "0.750000"]]);
    }
}

#[test]
fn an_epochs_length_is_asked_for_unless_the_trainer_recorded_it() {
    let scratch = old_run(["checkpoint-5/model.safetensors", "checkpoint-20/model.safetensors"]);
    scratch.run(FOREIGN).ends(1).says("--steps_per_epoch");
    assert!(!scratch.has(TABLE));
    scratch.write("theirs/checkpoint-5/trainer_state.json", r#"{"epoch": 0.25, "best_metric": NaN}"#);
    scratch.write("theirs/checkpoint-20/trainer_state.json", r#"{"epoch": 1.0}"#);
    scratch.run(FOREIGN).ends(0);
    assert_eq!(scratch.column(TABLE, 0), ["0.25", "1"]);
}

#[test]
fn a_plain_copy_gets_no_hours_and_keeps_those_on_record() {
    let scratch = old_run(NUMBERED);
    let evaluate = format!("{FOREIGN} --steps_per_epoch 10 --once");
    scratch.run("cp -r theirs unscored").ends(0);
    scratch.run(&format!("{evaluate} --model_dir unscored")).ends(0).says("hours are left empty");
    assert_eq!(scratch.column("unscored/results.tsv", 1), ["", ""]);
    scratch.remove("unscored/START");
    scratch.run(&format!("touch unscored/{} unscored/{}", NUMBERED[0], NUMBERED[1])).ends(0);
    scratch.run(&format!("{evaluate} --model_dir unscored")).ends(0).says("hours are left empty");
    scratch.run(&evaluate).ends(0);
    scratch.run("cp -r theirs scored").ends(0);
    scratch.run(&format!("{evaluate} --model_dir scored")).ends(0);
    assert_eq!(scratch.text("scored/results.tsv"), scratch.text(TABLE));
}

#[test]
fn without_start_the_origin_is_stated_and_stays() {
    let scratch = old_run(NUMBERED);
    let evaluate = format!("{FOREIGN} --steps_per_epoch 10");
    scratch.remove("theirs/START");
    scratch.run(&evaluate).ends(0).says("hours are measured from 2020-09-13 12:41:40 UTC");
    scratch.remove(&format!("theirs/{}", NUMBERED[0]));
    write_at(&scratch, "model.ckpt-30.safetensors", plain(), 4500);
    scratch.run(&evaluate).ends(0);
    assert_eq!(scratch.column(TABLE, 1), ["0.000000", "0.500000", "1.000000"]);
    scratch.run(&format!("{evaluate} --eval_name told --start_time 2020-09-13T12:26:40Z")).ends(0);
    assert_eq!(scratch.column("theirs/results_told.tsv", 1), ["0.750000", "1.250000"]);
}

#[test]
fn a_live_run_is_followed_to_the_last_step_that_the_flags_imply() {
    for way in WAYS {
        let scratch = Scratch::new();
        scratch.write("theirs/run.json", r#"{"lr": 0.1}"#);
        let stated = format!("--network resnet {PREPROCESSING}");
        let flags = "--steps_per_epoch 10 --train_epochs 2 --phases 0:8,1:12 --settle_secs 10000";
        let mut evaluator =
            scratch.start(&format!("evaluator --model_dir theirs --data_dir data --device cpu {stated} {flags} {way}"));
        evaluator.says("no checkpoints");
        scratch.write("theirs/model.ckpt-10.pt", &plain()[..2000]);
        evaluator.says("not whole yet");
        scratch.write("theirs/model.ckpt-10.pt", plain());
        scratch.write("theirs/model.ckpt-20.pt", plain());
        evaluator.ends(0);
        let size = |step| scratch.json(&format!("theirs/eval/scores/{step}.json"))["image_size"].as_u64();
        assert_eq!([10, 20].map(size), [Some(8), Some(12)]);
    }
}

#[test]
fn old_files_that_are_still_arriving_do_not_look_finished() {
    let scratch = old_run(NUMBERED);
    scratch.rename("theirs", "archive");
    let mut evaluator = scratch.start(&format!("{FOREIGN} --steps_per_epoch 10"));
    evaluator.says("does not exist");
    scratch.rename("archive", "theirs");
    evaluator.says("waiting for the next checkpoint");
}

#[test]
fn a_second_run_in_the_directory_is_neither_ended_nor_joined_by_the_first() {
    let scratch = old_run(NUMBERED);
    let evaluate = format!("{FOREIGN} --steps_per_epoch 10 --train_epochs 2");
    write_at(&scratch, "DONE", "", 2700);
    scratch.run(&evaluate).ends(0);
    scratch.run(&format!("{TRAIN} --model_dir theirs")).ends(1).says("no run.json");
    scratch.write("theirs/START", UNIX_EPOCH.elapsed().unwrap().as_secs_f64().to_string());
    scratch.write(&format!("theirs/{}", NUMBERED[0]), plain());
    scratch.run(&format!("{evaluate} --eval_timeout 0.2")).ends(4).says("left from an earlier run");
    assert_eq!(scratch.column(TABLE, 0), ["0.5"]);
}

#[test]
fn checkpoints_from_within_one_epoch_need_its_length() {
    old_run(["epoch=0-step=50.ckpt", "epoch=0-step=100.ckpt"]).run(FOREIGN).ends(1).says("--steps_per_epoch");
}

#[test]
fn a_wrong_tensor_is_named_and_stops_only_a_run_that_has_no_score() {
    let renamed = |from: &'static str, to: Option<&'static str>| {
        weights(move |name| if name == from { to.map(String::from) } else { Some(name.into()) })
    };
    let swapped = weights(|name| {
        Some(
            match name {
                "bn1.bias" => "fc.weight",
                "fc.weight" => "bn1.bias",
                _ => name,
            }
            .to_owned(),
        )
    });
    for (file, words) in [
        (renamed("layer1.0.bn2.bias", None), "layer1.0.bn2.bias is missing"),
        (renamed("layer1.0.conv1.weight", None), "layer1.0.conv1.weight is missing"),
        (renamed("bn1.bias", Some("se.fc1.bias")), "se.fc1.bias is not part of a ResNet"),
        (swapped, "bn1.bias has shape [3, 4] where the network needs [4]"),
    ] {
        let scratch = old_run(NUMBERED);
        write_at(&scratch, NUMBERED[1], &file, 2700);
        scratch.run(&format!("{FOREIGN} --steps_per_epoch 10")).ends(3).says(words);
        assert_eq!(scratch.column(TABLE, 0), ["0.5"]);
        write_at(&scratch, NUMBERED[0], &file, 900);
        scratch.run(&format!("{ASSUMING} --steps_per_epoch 10 --eval_name first")).ends(1).says(words);
    }
}

#[test]
fn one_file_is_scored_with_the_preprocessing_beside_it() {
    let scratch = Scratch::new();
    scratch.write("net/model.safetensors", weights(|name| Some(format!("_orig_mod.module.{name}"))));
    let run =
        |flags: &str| scratch.run(&format!("evaluator --checkpoint net --data_dir data --network resnet {flags}"));
    let score = |flags: &str| run(flags).ends(0).output();
    // An unconfirmed score is not printed, but has predictions.
    let assuming = |flags: &str| {
        assert_eq!(run(&format!("--image_size 10 --save_predictions {flags}")).ends(3).output(), "");
        scratch.text("predictions.tsv")
    };
    let told =
        score("--image_size 10 --crop_pct 0.9 --interpolation bicubic --mean 0.5 --std 0.1,0.2,0.3 --save_predictions");
    assert!(told.starts_with("image_size\timages\ttop1Accuracy\ttop5Accuracy\tloss\n10\t21\t"), "{told}");
    let told_predictions = scratch.text("predictions.tsv");
    let usual = assuming("");
    assert_ne!(usual, told_predictions);
    let config = r#"{"pretrained_cfg": {"input_size": [3, 10, 10], "crop_pct": 0.9, "interpolation": "bicubic",
        "mean": [0.5, 0.5, 0.5], "std": [0.1, 0.2, 0.3]}}"#;
    scratch.write("net/config.json", format!("\u{feff}{config}\r\n"));
    assert_eq!([score(""), assuming("--ignore_saved_preprocessing")], [told, usual]);
    assert_eq!(scratch.names("net", ""), ["config.json", "model.safetensors"]);

    scratch.remove("data/train");
    scratch.remove("data/val/ant");
    scratch.run("evaluator --checkpoint net --data_dir data").ends(1).says("it has 3 classes").says("--classes");
    scratch.write("net/config.json", r#"{"id2label": {"0": "cat", "1": "wasp"}}"#);
    scratch.run("evaluator --checkpoint net --data_dir data").ends(1).says("bee is not among the classes");
    scratch.write("net/config.json", r#"{"id2label": {"0": "cat", "1": "ant", "2": "bee"}}"#);
    score(&format!("--save_predictions --image_size 8 {PREPROCESSING}"));
    assert!(scratch.text("predictions.tsv").contains("\nbee/16.png\t2\t"));
}

#[test]
fn one_of_our_own_is_scored_as_its_run_scores_it() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    scratch.write("apart.safetensors", scratch.bytes(&checkpoint(12)));
    for flags in [checkpoint(12), "apart.safetensors --data_dir data".into()] {
        let output = scratch.run(&format!("evaluator --device cpu --checkpoint {flags}")).ends(0).output();
        assert!(output.ends_with(&format!("\t{:.4}\n", scratch.score(12)["loss"].as_f64().unwrap())), "{output}");
    }
}

#[test]
fn fine_tuning_keeps_the_body_and_replaces_a_last_layer_that_does_not_fit() {
    let scratch = Scratch::new();
    scratch.write("net.safetensors", plain());
    let file = plain();
    let train = format!("{TRAIN} --init_checkpoint net.safetensors --train_batch_size 4 --phases 0:12");
    let theirs = |name: &str| SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap().data().to_vec();
    // The warm-up's first rate is zero.
    scratch.run(&format!("{train} --train_steps 1")).ends(0).says("with its last layer");
    assert!(["fc.weight", "conv1.weight"].iter().all(|&name| scratch.weights("run", 1)[name] == theirs(name)));
    scratch.run(&format!("{train} --mode train_and_eval")).ends(0).says("resuming from step 1 ");
    scratch
        .run(&format!("{TRAIN} --train_batch_size 4 --phases 0:12"))
        .ends(1)
        .says("--init_checkpoint: was raw weights");

    scratch.remove("data/train/cat");
    scratch.remove("data/val/cat");
    scratch.run(&format!("{train} --train_steps 1 --model_dir two")).ends(0).says("a new last layer");
    let ours = scratch.weights("two", 1);
    assert_eq!((ours["fc.bias"].len(), &ours["layer1.0.conv2.weight"]), (2 * 4, &theirs("layer1.0.conv2.weight")));
}

#[test]
fn a_fine_tuning_that_began_with_plain_sgd_keeps_it() {
    let scratch = Scratch::new();
    scratch.write("net.safetensors", plain());
    let train =
        "trainer --data_dir data --init_checkpoint net.safetensors --train_batch_size 8 --phases 0:12 --device cpu";
    for (run, flags, expected) in [("new", "", "relative_sgd"), ("old", "--optimizer sgd", "sgd")] {
        scratch.run(&format!("{train} --model_dir {run} --train_steps 1 {flags}")).ends(0);
        scratch.run(&format!("{train} --model_dir {run} --train_steps 2")).ends(0).says("resuming from step 1 ");
        assert_eq!(scratch.json(&format!("{run}/run.json"))["config"]["optimizer"], expected);
    }
}
