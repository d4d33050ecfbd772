//! `--mode benchmark`.

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const BENCHMARK: &str = "trainer --mode benchmark --output_dir out";
/// [`TRAIN`]'s run.
const RUN: &str = "--data_dir data --train_batch_size 8 --phases 0:8,2:12 --lr_schedule 1:1 --device cpu --threads 2";
const CATALOGUE: &str = r#"
[benchmark.tiny]
variants = ["cpu", "2_gpu"]
data_folders = ["data"]
phases = "0:8"
batch_per_device = 8
train_steps = 4

[benchmark.broken]
like = "tiny"
variants = ["cpu"]
num_label_classes = 7

[benchmark.half]
like = "tiny"
variants = ["cpu"]
dtype = "fp16"
"#;

/// Oldest first.
fn summaries(scratch: &Scratch, output: &str) -> Vec<Value> {
    scratch.names(output, "-").iter().map(|id| scratch.json(&format!("{output}/{id}/perfzero_summary.json"))).collect()
}

fn named<'a>(summary: &'a Value, list: &str, name: &str) -> &'a Value {
    let found = summary["benchmark_result"][list].as_array().unwrap().iter().find(|item| item["name"] == name);
    found.unwrap_or_else(|| panic!("{name} is not in {summary:#}"))
}

fn metric(summary: &Value, name: &str) -> f64 {
    named(summary, "metrics", name)["value"].as_f64().unwrap()
}

#[test]
fn a_performance_summary_has_every_field_and_the_journals_times() {
    let scratch = Scratch::new();
    // Its length and its later phases are those of a whole run.
    scratch.write("mine.toml", "train_epochs = 90\nphases = '0:8,50:12'\nlog_steps = 100\ntrain_batch_size = 4");
    let mut process = scratch.run(&format!("{BENCHMARK} --config mine.toml --use_synthetic_data --device cpu"));
    assert!(process.ends(0).output().contains("mine_performance_synthetic  1"), "{}", process.output());
    let summary = &summaries(&scratch, "out")[0];
    for (section, fields) in [
        ("benchmark_result", "name wall_time succeeded trial_id extras metrics"),
        ("benchmark_info", "harness_name has_exception flags"),
        ("ml_framework_info", "name version"),
        ("system_info", "cpu_model physical_cpu_count logical_cpu_count cpu_socket_count hostname"),
        ("process_info", "max_rss max_vms max_cpu_percent"),
    ] {
        for field in fields.split(' ') {
            assert!(!summary[section][field].is_null(), "{section}.{field}");
        }
    }
    assert!(summary["setup_info"].is_object() && summary["execution_timestamp"].is_f64());
    assert!(summary["process_info"]["max_rss"].as_u64() > Some(1 << 20));
    let id = summary["execution_id"].as_str().unwrap();
    assert!(regex::Regex::new(r"^\d{4}(-\d\d){5}-\d{6}$").unwrap().is_match(id));
    assert!(scratch.text(&format!("out/{id}/perfzero.log")).contains("finished 110 steps"));
    assert_eq!(scratch.steps(&format!("out/{id}/model")), [0; 0]);

    let journal = scratch.text(&format!("out/{id}/model/train/journal.jsonl"));
    let times: Vec<f64> =
        journal.lines().filter_map(|line| line.parse::<Value>().unwrap()["train_seconds"].as_f64()).collect();
    assert_eq!(times.len(), 11);
    let expected = 4.0 * 10.0 * (12.0 - 2.0) / (times[10] - times[0]);
    assert!((metric(summary, "exp_per_second") / expected - 1.0).abs() < 0.1);
    assert!(metric(summary, "avg_exp_per_second") > 0.0 && metric(summary, "top_1_train_accuracy") > 0.5);
    assert!(
        (0.0..summary["benchmark_result"]["wall_time"].as_f64().unwrap()).contains(&metric(summary, "startup_time"))
    );
}

#[test]
fn accuracy_is_a_normal_runs_and_a_missed_bound_is_status_5() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    let top1 = scratch.score(18)["top1_correct"].as_f64().unwrap() / 21.0;
    let accuracy = format!("{BENCHMARK} {RUN} --train_epochs 3 --execution_mode accuracy");
    scratch.run(&format!("{accuracy} --min_top_1 {top1} --max_top_1 {top1}")).ends(0);
    scratch.run(&format!("{accuracy} --max_top_1 1%")).ends(5).says("is above 0.01");
    let [passed, missed] = &summaries(&scratch, "out")[..] else { panic!() };
    assert_eq!(named(passed, "metrics", "accuracy_top_1")["min_value"], top1);
    assert_eq!([metric(passed, "accuracy_top_1"), metric(missed, "accuracy_top_1")], [top1; 2]);
    assert_eq!([&passed["benchmark_result"]["succeeded"], &missed["benchmark_result"]["succeeded"]], [true, false]);
    let first =
        (1..=3).find(|epoch| scratch.score(6 * epoch)["top1_correct"].as_f64().unwrap() / 21.0 >= top1).unwrap();
    assert_eq!(metric(passed, "epochs_to_accuracy"), first as f64);
    assert!(metric(passed, "time_to_accuracy") > 0.0);

    let inference = "--execution_mode inference --checkpoint run/model.ckpt-18.safetensors --device cpu";
    scratch
        .run(&format!("env BENCHMARK_OUTPUT_DIR=timed {BENCHMARK} {inference}"))
        .ends(0)
        .says("--output_dir is unused");
    let timed = &summaries(&scratch, "timed")[0];
    assert_eq!(metric(timed, "accuracy_top_1"), top1);
    let [mean, p50, p99] = ["mean", "p50", "p99"].map(|kind| metric(timed, &format!("latency_{kind}_ms")));
    assert!(0.0 < p50 && p50 <= p99 && mean <= p99);
}

#[test]
fn an_interrupted_accuracy_benchmark_resumes_and_a_finished_one_starts_afresh() {
    let scratch = Scratch::new();
    let accuracy = format!("{BENCHMARK} {RUN} --train_epochs 30 --save_checkpoints_steps 60 --execution_mode accuracy");
    let mut first = scratch.start(&format!("{accuracy} --trials 2"));
    wait_until("the second trial has saved", || {
        first.log().split("trial 2 of 2").nth(1).is_some_and(|log| log.contains("saved model"))
    });
    first.signal(Signal::INT);
    first.ends(130).says("stopped after saving");
    let mut second = scratch.run(&format!("{accuracy} --trials 2"));
    assert_eq!(
        second.ends(0).says("trial 1, was finished").says("resuming from step").output().matches("passed").count(),
        2
    );
    scratch.run(&format!("{accuracy} --seed 1")).ends(0).says("starting a run");
    assert_eq!(scratch.names("out/.unfinished", ""), [""; 0]);
    let [_, resumed, straight] = &summaries(&scratch, "out")[..] else { panic!() };
    assert_eq!(named(resumed, "extras", "resumed")["value"], "true");
    let weights =
        |summary: &Value| scratch.weights(&format!("out/{}/model", summary["execution_id"].as_str().unwrap()), 180);
    assert!(weights(resumed) == weights(straight));
}

#[test]
fn a_crash_and_a_skip_are_reported_and_the_rest_go_on() {
    let scratch = Scratch::new();
    scratch.write("mine.toml", CATALOGUE);
    let mine = format!("{BENCHMARK} --catalogue mine.toml --root_data_dir . --benchmark_methods");
    let methods =
        "broken_cpu --benchmark_methods imagenet_resnet50_real_cpu,half_cpu --benchmark_methods filter:^tiny_c";
    let table = scratch.run(&format!("{mine} {methods} --trials 2")).ends(1).output();
    let expected = [
        "crashed: --num_label_classes is 7",
        "crashed",
        "skipped: . has no folder imagenet/",
        "skipped: --dtype fp16",
        "passed",
        "passed",
    ];
    assert!(
        table.lines().count() == 7 && table.lines().skip(1).zip(expected).all(|(row, words)| row.contains(words)),
        "{table}"
    );
    let all = summaries(&scratch, "out");
    assert_eq!(
        (all[0]["benchmark_result"]["wall_time"].as_f64(), &all[0]["benchmark_info"]["has_exception"]),
        (Some(-1.0), &true.into())
    );
    assert_eq!(
        (&all[5]["benchmark_result"]["trial_id"], &named(&all[5], "extras", "seed")["value"]),
        (&2.into(), &"1".into())
    );
    // Nothing of the benchmarks before it.
    assert!(all[5]["benchmark_info"]["flags"].get("dtype").is_none());
    scratch.run(&format!("{mine} half_cpu,tiny_cpu")).ends(0);
    scratch.run(&format!("{mine} tiny_cpu --device wgpu")).ends(1).says("other hardware than its own");
    // A mirror without the files is a fault, not a lack.
    let mirror = format!(
        "--benchmark_methods fashion_mnist_accuracy_cpu --dataset fashion-mnist --dataset_mirror {}",
        serve(Vec::new())
    );
    scratch.run(&format!("{BENCHMARK} {mirror}")).ends(1).says("crashed: cannot download");
    if !cfg!(any(feature = "wgpu", feature = "cuda")) {
        assert!(
            scratch
                .run(&format!("{mine} tiny_2_gpu"))
                .ends(1)
                .says("no benchmark could run")
                .output()
                .contains("--features wgpu")
        );
    }
}

#[test]
fn a_regression_against_the_baseline_is_status_5() {
    let scratch = Scratch::new();
    scratch.write("mine.toml", CATALOGUE);
    let tiny = format!("{BENCHMARK} --catalogue mine.toml --root_data_dir . --benchmark_methods tiny_cpu");
    scratch.run(&tiny).ends(0);
    for (speed, status) in [(1e-3, 0), (1e9, 5)] {
        let mut summary = summaries(&scratch, "out").remove(0);
        summary["benchmark_result"]["metrics"] = serde_json::json!([{"name": "exp_per_second", "value": speed}]);
        scratch.write("old/1/perfzero_summary.json", summary.to_string());
        summary["benchmark_info"]["flags"]["threads"] = "1".into();
        summary["benchmark_result"]["metrics"][0]["value"] = (1.0 / speed).into();
        for unlike in ["2", "3"] {
            scratch.write(&format!("old/{unlike}/perfzero_summary.json"), summary.to_string());
        }
        let table = scratch.run(&format!("{tiny} --baseline old --max_regression 5%")).ends(status).output();
        assert_eq!(table.contains("regressed: exp_per_second -100.0%"), status == 5, "{table}");
        assert_eq!(summaries(&scratch, "out").pop().unwrap()["benchmark_result"]["succeeded"], status == 0);
    }
    scratch.run(&format!("{tiny} --baseline old --dtype fp16")).ends(1).says("several sets of flags");
    assert!(
        scratch
            .run(&format!("{tiny} --baseline old/1 --dtype fp16"))
            .ends(5)
            .says("differs in --dtype")
            .output()
            .contains("now cannot")
    );
    scratch.run(&format!("{tiny} --baseline data")).ends(1).says("no perfzero_summary.json");
}

#[test]
fn without_litert_nothing_is_trained() {
    let scratch = Scratch::new();
    let tflite = format!("{BENCHMARK} {RUN} --execution_mode tflite_accuracy --python false");
    assert!(!scratch.run(&tflite).ends(1).says("pip install ai-edge-litert").log().contains("starting a run"));
}

#[test]
fn the_list_has_each_workload_on_each_kind_of_hardware() {
    let list = Scratch::new().run("trainer --mode benchmark --list").ends(0).output();
    let row =
        |name: &str| list.lines().find(|row| row.split(' ').next() == Some(name)).unwrap_or_else(|| panic!("{name}"));
    for variant in ["cpu", "cpu_stock", "1_gpu", "1_gpu_fp16", "2_gpu", "2_gpu_bf16"] {
        assert!(row(&format!("cifar10_resnet56_accuracy_{variant}")).contains("--max_top_1=0.938 --min_top_1=0.929"));
        assert!(row(&format!("imagenet_resnet50_fast_accuracy_{variant}")).contains("--min_top_5=0.93"));
    }
    assert!(row("cifar10_resnet56_synthetic_2_gpu").contains("--train_batch_size=256 --train_steps=110"));
    assert!(row("cifar10_resnet56_accuracy_2_gpu").contains("--train_batch_size=128"));
}

#[test]
fn bad_usage_is_refused_before_anything_runs() {
    let scratch = Scratch::new();
    scratch.write("typo.toml", "[benchmark.a]\nmomentun = 0.9");
    scratch.write("unchecked.toml", "[benchmark.a]\nmin_top_1 = 0.9");
    for (flags, cause) in [
        ("--list --catalogue unchecked.toml", "nothing would check its bounds"),
        ("--benchmark_methods fashion_mnist_acuracy_cpu", "did you mean `fashion_mnist_accuracy_cpu`"),
        ("--benchmark_methods filter:(", "not a regular expression"),
        ("--benchmark_methods filter:zzz", "no benchmark matches"),
        ("--list --catalogue typo.toml", "did you mean `momentum`"),
        ("--execution_mode accuracy --target top1=99", "give --min_top_1"),
        ("--min_top_1 92.9", "92.9%"),
        ("--min_top_1 0.9", "--execution_mode accuracy"),
        ("--execution_mode accuracy --min_top_1 0.9 --max_top_1 0.8", "is above"),
        ("--execution_mode accuracy --skip_eval", "--skip_eval"),
        ("--train_steps 10 --log_steps 10", "twice --log_steps"),
    ] {
        scratch.run(&format!("{BENCHMARK} {flags}")).ends(2).says(cause);
    }
    assert!(!scratch.has("out"));
}
