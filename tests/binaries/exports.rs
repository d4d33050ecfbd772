//! `export/best`, `export/final` and `--mode export`. `tests/outside` runs them in the real runtimes.

use crate::support::*;

const EXPORT: &str = "evaluator --mode export";

fn loss(scratch: &Scratch, flags: &str) -> f64 {
    let output = scratch.run(&format!("evaluator --device cpu --checkpoint {flags}")).ends(0).output();
    output.split_whitespace().next_back().unwrap().parse().unwrap()
}

fn exported(scratch: &Scratch, kept: &str) -> u64 {
    scratch.json(&format!("run/export/{kept}/metrics.json"))["step"].as_u64().unwrap()
}

#[test]
fn the_best_follows_its_metric_and_survives_a_restart() {
    let scratch = Scratch::trained();
    scratch.run(&format!("{EVALUATE} --best_metric loss")).ends(0);
    let by_loss =
        [6, 12, 18].into_iter().min_by_key(|&step| (scratch.score(step)["loss"].as_f64().unwrap() * 1e6) as u64);
    assert_eq!((Some(exported(&scratch, "best")), exported(&scratch, "final")), (by_loss, 18));
    assert_eq!(
        scratch.names("run/export/best", ""),
        ["config.json", "metrics.json", "model.onnx", "model.safetensors"]
    );

    // With three classes every top-5 is perfect, so the first checkpoint stays the best.
    scratch.run(&format!("{EVALUATE} --best_metric top5")).ends(0);
    scratch.remove(&checkpoint(6));
    scratch.run(&format!("{TRAIN} --train_epochs 4")).ends(0);
    scratch.write("run/export/final/notes.txt", "mine");
    scratch.run(&format!("{EVALUATE} --best_metric top5")).ends(0).says("notes.txt");
    assert_eq!([exported(&scratch, "best"), exported(&scratch, "final")], [6, 24]);
    assert!(scratch.tensors("run/export/final/model.safetensors") == scratch.weights("run", 24));
    assert_eq!(scratch.text(&format!("run/export/{}/notes.txt", scratch.names("run/export", "kept")[0])), "mine");

    scratch.remove("run/export/best");
    scratch.run(&format!("{EVALUATE} --best_metric top5")).ends(0).says("of step 6, is gone");
    assert_eq!(exported(&scratch, "best"), 12);
}

#[test]
fn the_only_copy_of_the_best_is_exported_from_and_never_lost() {
    let scratch = Scratch::trained();
    let by_top5 = format!("{EVALUATE} --best_metric top5");
    let first = scratch.weights("run", 6);
    scratch.run(&by_top5).ends(0);
    scratch.remove(&checkpoint(6));
    scratch.remove("run/export/best/model.onnx");
    scratch.run(&by_top5).ends(0);
    scratch.run(&format!("{EXPORT} --model_dir run --best_metric top5 --output m.safetensors")).ends(0);
    assert!(scratch.tensors("m.safetensors") == first);

    let mut metrics = scratch.json("run/export/best/metrics.json");
    // With three classes no real top-5 is higher than another.
    metrics["metrics"]["top5"]["value"] = 101.into();
    scratch.write("run/export/best/metrics.json", metrics.to_string());
    scratch.remove("run/eval");
    scratch.run(&by_top5).ends(3).says("is all that is left of step 6");
    assert!(
        scratch.tensors(&format!("run/export/{}/model.safetensors", scratch.names("run/export", "kept")[0])) == first
    );
}

#[test]
fn a_new_run_in_the_directory_keeps_the_old_ones_exports() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    let last = scratch.weights("run", 18);
    for step in scratch.steps("run") {
        scratch.remove(&checkpoint(step));
    }
    scratch.run(&format!("{TRAIN} --mode train_and_eval --seed 1")).ends(0).says("is of an earlier run");
    assert!(
        scratch.tensors(&format!("run/export/{}/model.safetensors", scratch.names("run/export", "final.kept")[0]))
            == last
    );
}

#[test]
fn another_exporters_folder_is_left_alone() {
    let scratch = Scratch::trained();
    scratch.write("run/export/best/1538000000/saved_model.pb", "theirs");
    scratch.run(EVALUATE).ends(0).says("is not ours");
    assert_eq!(scratch.names("run/export/best", ""), ["1538000000"]);
    scratch.run(&format!("{EVALUATE} --eval_name none --skip_export")).ends(0);
    assert!(scratch.has("run/report_none.html") && !scratch.has("run/export_none"));
}

#[test]
fn every_export_scores_as_its_checkpoint_wherever_it_lies() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    let expected = loss(&scratch, &checkpoint(18));
    for path in ["run/export/final", "run/export/final/model.onnx"] {
        assert!((loss(&scratch, path) - expected).abs() < 2e-4, "{path}");
    }
    for (flags, output, tolerance) in [
        ("", "alone.safetensors", 0.0),
        ("", "alone.onnx", 2e-4),
        ("", "alone.tflite", 2e-4),
        ("--format onnx", "folder", 2e-4),
        ("--quantize int8", "small", 0.05 * expected.max(1.0)),
    ] {
        scratch.run(&format!("{EXPORT} --model_dir run --step 18 {flags} --output {output}")).ends(0);
        let found = loss(&scratch, &format!("{output} --data_dir data"));
        assert!((found - expected).abs() <= tolerance, "{output}: {found} against {expected}");
    }
    assert!(scratch.bytes("small/model.tflite").len() * 3 < scratch.bytes("alone.tflite").len());
    assert_eq!(scratch.json("folder/config.json")["classes"], serde_json::json!(["ant", "bee", "cat"]));
}

#[test]
fn a_named_evaluations_export_replaces_no_others() {
    let scratch = Scratch::trained();
    for name in ["", "--eval_name other"] {
        scratch.run(&format!("{EVALUATE} --skip_export {name}")).ends(0);
        scratch.run(&format!("{EXPORT} --model_dir run --step 18 {name}")).ends(0);
    }
    assert!(
        scratch.has("run/export/step-18/model.safetensors")
            && scratch.has("run/export_other/step-18/model.safetensors")
    );
}

#[test]
fn another_trainers_checkpoint_is_exported_with_its_preprocessing() {
    let scratch = Scratch::new();
    scratch.write("theirs.safetensors", crate::other_trainers::plain());
    let source = "theirs.safetensors --image_size 12 --crop_pct 0.8 --interpolation bicubic --mean 0.5 --std 0.1";
    let expected = loss(&scratch, &format!("{source} --network resnet --data_dir data"));
    for format in ["safetensors", "onnx", "tflite"] {
        scratch.run(&format!("{EXPORT} --checkpoint {source} --format {format}")).ends(0);
        assert!(
            (loss(&scratch, &format!("export/model.{format} --data_dir data")) - expected).abs() < 2e-4,
            "{format}"
        );
    }
}

#[test]
fn bad_requests_are_named() {
    let scratch = Scratch::trained();
    scratch.write("taken/config.json", "{}");
    scratch.run(&format!("{EXPORT} --model_dir run --output m.tflite")).ends(0).says("the last");
    scratch.run(&format!("{EXPORT} --model_dir run --format onnx --output mixed")).ends(0);
    scratch.write("theirs/model.safetensors", "their weights");
    for (flags, status, words) in [
        ("", 2, "--model_dir or --checkpoint"),
        ("--model_dir data", 1, "has no run"),
        ("--model_dir run --step 7", 1, "--step 7"),
        ("--model_dir run --format html", 2, "dawnwatch report"),
        ("--model_dir run --format onnx --quantize int8", 2, "tflite"),
        ("--model_dir run --format onnx --output m.tflite", 2, "extension"),
        ("--model_dir run --output taken", 1, "not ours"),
        ("--model_dir run --output theirs", 1, "model.safetensors that is not ours"),
        ("--model_dir run --output model.PTH", 2, "cannot be a .PTH file"),
        ("--model_dir run --output run/model.ckpt-18.safetensors", 1, "the checkpoint itself"),
        ("--model_dir run --step 6 --output mixed", 1, "model.onnx of another model"),
        ("--checkpoint m.tflite", 1, "an export already"),
    ] {
        scratch.run(&format!("{EXPORT} {flags}")).ends(status).says(words);
    }
    scratch.run("evaluator --checkpoint m.tflite --data_dir data --image_size 8").ends(1).says("fixed at 12");
    scratch.write("cut.tflite", &scratch.bytes("m.tflite")[..5000]);
    scratch.run("evaluator --checkpoint cut.tflite --data_dir data").ends(1).says("cut short");
}
