//! Which flags each mode takes, its help, and `RUST_LOG`.

use std::collections::BTreeSet;

use crate::support::*;

const MODES: [&str; 7] = ["train", "eval", "train_and_eval", "report", "audit", "export", "benchmark"];

const NOT_IN_REPORT: &str = "train eval train_and_eval audit export benchmark";
const WITH_A_RUN: &str = "train eval train_and_eval benchmark";
const WITH_A_TRAINER: &str = "train train_and_eval benchmark";
const WITH_AN_EVALUATOR: &str = "eval train_and_eval";

/// The released flags, after the modes that use them. Those in a row can be given together.
const RELEASED: &[(&str, &str)] = &[
    ("run train eval train_and_eval report audit export", "model_dir=run"),
    ("train eval train_and_eval export benchmark", "weights=ema classes=missing.txt image_size=8"),
    (NOT_IN_REPORT, "data_dir=data threads=1"),
    (NOT_IN_REPORT, "dataset=cifar10 dataset_mirror=mirror"),
    (WITH_A_RUN, "data_dir_small=data num_label_classes=3 cache_mb=1"),
    ("train eval train_and_eval audit benchmark", "device=cpu num_gpus=0 kernels=stock dtype=half"),
    (WITH_A_RUN, "recipe=small model=resnet20 phases=0:8 train_epochs=1 train_steps=2 train_batch_size=4"),
    (WITH_A_RUN, "use_fast_lr=true num_train_images=9"),
    (WITH_A_TRAINER, "init_checkpoint=a base_learning_rate=1 lr_schedule=cosine optimizer=muon momentum=0.5"),
    (WITH_A_TRAINER, "nesterov=false weight_decay=0 label_smoothing=0 batch_norm_decay=0.5 augmentation=shift_flip"),
    (WITH_A_RUN, "val_split=10%"),
    (WITH_A_TRAINER, "seed=1 use_synthetic_data=true log_steps=1 save_checkpoints_steps=1"),
    (WITH_A_TRAINER, "save_checkpoints_secs=1 keep_checkpoint_max=1 prune_unscored=true"),
    (WITH_A_TRAINER, "cpu_replicas=1 distribution_strategy=off"),
    (
        "run eval train_and_eval",
        "save_predictions=true slices=a.csv stop_at_target=false stop_dead_runs=true tracker=mlflow",
    ),
    (WITH_AN_EVALUATOR, "phase_boundary=next eval_steps=1 rescore=true"),
    (WITH_AN_EVALUATOR, "eval_command=true eval_command_timeout=1 once=true shared=true claim_secs=1 eval_timeout=1"),
    (WITH_AN_EVALUATOR, "watch=poll poll_interval=1 settle_secs=1 latest_only=true throttle_secs=1 start_delay_secs=1"),
    ("eval train_and_eval benchmark", "skip_export=true tta=flip nice=19 eval_batch_size=1 skip_bad_images=true"),
    ("eval train_and_eval report", "clock=train"),
    ("run eval train_and_eval report", "target=top1=94 cost_per_hour=1"),
    ("eval train_and_eval report audit export", "eval_name=second"),
    ("run eval train_and_eval report audit export", "best_metric=top5"),
    ("run eval train_and_eval export", "average=true"),
    ("eval train_and_eval audit export benchmark", "output_dir=out"),
    ("eval audit export", "checkpoint_pattern=(?<step>[0-9]+)"),
    ("eval", "steps_per_epoch=1 start_time=0"),
    ("eval export benchmark", "checkpoint=a interpolation=tf_bicubic crop_pct=1 mean=0.5 std=0.5"),
    ("eval export benchmark", "ignore_saved_preprocessing=true"),
    ("report", "num_eval_images=1 task=cifar10 author=a author_email=a hardware=a model_name=a framework=a code_url=a"),
    ("report export", "format=text output=a"),
    ("export", "step=1"),
    ("export benchmark", "quantize=int8 calibration_images=1"),
    ("benchmark", "list=false catalogue=a.toml root_data_dir=a execution_mode=accuracy benchmark_name=a"),
    ("eval audit export benchmark", "python=a"),
    ("eval audit export", "network=timm:a engine=pytorch"),
    ("benchmark", "benchmark_methods=nothing skip_eval=true min_top_1=0 max_top_1=1 min_top_5=0 trials=1"),
    ("benchmark", "baseline=a max_regression=1%"),
];

const OF_THE_TPU_SCRIPT: &str = "use_tpu=false transpose_input=true skip_host_call=true use_cache=true \
    use_async_checkpointing=true tpu=a tpu_name=a tpu_zone=a gcp_project=a master=a num_cores=8 data_format=a \
    num_parallel_calls=1 steps_per_eval=1 profile_every_n_steps=1 export_dir=a";

fn uses(modes: &str, mode: &str) -> bool {
    modes.split(' ').any(|user| user == mode)
}

fn pairs(row: &str) -> impl Iterator<Item = (&str, &str)> {
    row.split(' ').map(|flag| flag.split_once('=').unwrap())
}

fn names(row: &str) -> Vec<String> {
    pairs(row).map(|(name, _)| format!("--{name}")).collect()
}

fn as_flags(row: &str) -> String {
    pairs(row).map(|(name, value)| format!("'--{name}={value}' ")).collect()
}

fn as_toml(row: &str) -> String {
    pairs(row).map(|(name, value)| format!("{name} = '{value}'\n")).collect()
}

/// The log of a command that accepts its flags, and then fails before it does any work.
fn log_of_accepted(scratch: &Scratch, mode: &str, flags: &str) -> String {
    let obstacle = match mode {
        "benchmark" => "--root_data_dir nowhere",
        "report" | "audit" | "export" => "",
        _ => "--classes missing.txt",
    };
    let log = scratch.run(&format!("trainer --mode {mode} {obstacle} {flags}")).log();
    // Clap's refusals have no name before them.
    assert!(log.contains(": error: ") && !log.contains("--config"), "{mode} {flags}: {log}");
    log
}

/// The flags that a help text has a line for.
fn listed(help: &str) -> BTreeSet<String> {
    let line = regex::Regex::new(r"(?m)^ {6}(--\w+)").unwrap();
    line.captures_iter(help).map(|found| found[1].to_owned()).collect()
}

#[test]
fn each_mode_takes_its_own_flags_and_says_whose_the_others_are() {
    let scratch = Scratch::new();
    for mode in MODES {
        for (modes, row) in RELEASED {
            if uses(modes, mode) {
                let log = log_of_accepted(&scratch, mode, &as_flags(row));
                assert!(!log.contains("does not use"), "{mode} {row}: {log}");
                continue;
            }
            for name in names(row).iter().filter(|name| mode != "benchmark" || !name.ends_with("target")) {
                let log = scratch.run(&format!("dawnwatch {mode} {name}")).ends(2).log();
                let tip = format!("{mode} does not use {name}; leave it out. It is for ");
                let owners = log.lines().find_map(|line| line.split_once(&tip)).unwrap_or_else(|| panic!("{log}")).1;
                assert_eq!(BTreeSet::from_iter(owners.split(", ")), modes.split(' ').collect(), "{name}");
            }
        }
    }
    scratch.run("trainer --author me").ends(2).says("It is for report");
}

#[test]
fn a_config_file_may_hold_any_modes_flags_without_a_warning() {
    let scratch = Scratch::new();
    for (_, row) in RELEASED {
        scratch.write("shared.toml", as_toml(row));
        for mode in MODES {
            let log = log_of_accepted(&scratch, mode, "--config shared.toml");
            assert!(!log.contains("does not use"), "{mode} {row}: {log}");
        }
    }
}

#[test]
fn the_tpu_scripts_flags_are_noted_in_every_mode() {
    let scratch = Scratch::new();
    scratch.write("tpu.toml", as_toml(OF_THE_TPU_SCRIPT));
    for mode in MODES {
        for flags in [&as_flags(OF_THE_TPU_SCRIPT), "--config tpu.toml"] {
            let log = log_of_accepted(&scratch, mode, flags);
            let note = log.lines().find(|line| line.contains("ignoring flags that concern only TPUs")).unwrap();
            assert!(names(OF_THE_TPU_SCRIPT).iter().all(|name| note.contains(name)), "{note}");
        }
    }
}

#[test]
fn a_mode_warns_of_the_tpu_scripts_flags_that_are_for_another() {
    let flags = "-resnet_depth 50 --train-batch-size=8 --iterations_per_loop 1 --log_step_count_steps 1 \
                 --precision=bfloat16 --nouse_fast_lr --num_eval_images 5";
    Scratch::new().run(&format!("evaluator --mode report {flags}")).says(
        "does not use --resnet_depth, --train_batch_size, --iterations_per_loop, --log_step_count_steps, --precision, \
         --use_fast_lr\n",
    );
}

#[test]
fn a_config_file_is_checked_even_in_another_modes_flags() {
    let scratch = Scratch::empty();
    for (line, words) in [("momentum = 2", "below 1"), ("tta = 'mirror'", "[possible values: none, flip, selective]")] {
        scratch.write("shared.toml", line);
        for mode in MODES {
            scratch.run(&format!("dawnwatch {mode} --config shared.toml")).ends(2).says("shared.toml").says(words);
        }
    }
}

#[test]
fn flags_that_do_not_go_together_are_refused() {
    let scratch = Scratch::empty();
    for mode in NOT_IN_REPORT.split(' ') {
        scratch.run(&format!("dawnwatch {mode} --data_dir data --dataset cifar10")).ends(2).says("cannot be used with");
    }
    scratch.run("dawnwatch benchmark --max_regression 1%").ends(2).says("--baseline");
    scratch.run("dawnwatch eval run --device cpu --num_gpus 1").ends(2).says("both the CPU and a GPU");
}

#[test]
fn a_file_gives_what_a_flag_requires_and_yields_to_the_folder_that_is_typed() {
    let scratch = Scratch::trained();
    scratch.write("shared.toml", "model_dir = 'elsewhere'\ntarget = 'top1=1'\ndevice = 'cpu'\nmomentum = 0.5");
    scratch.run("dawnwatch eval run --config shared.toml --stop_at_target --once").ends(0);
    assert_eq!(scratch.epochs(), ["1", "2", "3"]);
}

#[test]
fn the_trainers_evaluator_repeats_no_warning() {
    let log = Scratch::new().run(&format!("{TRAIN} --mode train_and_eval --num_eval_images 1")).ends(0).log();
    assert_eq!(log.matches("does not use").count(), 1, "{log}");
}

#[test]
fn long_help_lists_all_of_a_modes_flags_and_short_help_about_a_dozen() {
    let scratch = Scratch::new();
    for mode in MODES {
        let rows = RELEASED.iter().filter(|(modes, _)| uses(modes, mode));
        let mut expected: BTreeSet<_> = rows.flat_map(|(_, row)| names(row)).collect();
        expected.insert("--config".into());
        let long = scratch.run(&format!("trainer --mode {mode} --help")).ends(0).output();
        assert_eq!(listed(&long), expected, "{mode}");

        let short = scratch.run(&format!("evaluator -h --mode {mode}")).ends(0).output();
        assert!((8..=12).contains(&listed(&short).len()) && listed(&short).is_subset(&expected), "{short}");
        assert!(short.contains("--help lists all") && short.contains("Example:"), "{short}");
    }
}

#[test]
fn rust_log_chooses_the_lines_but_cannot_hide_an_error() {
    let scratch = Scratch::new();
    // It gives a warning, a note on the demo, and an error.
    let command = "trainer --eval_batch_size 1 --init_checkpoint nowhere";
    for (setting, expected) in [
        ("-u RUST_LOG", [true, true, true]),
        ("RUST_LOG=", [true, true, true]),
        ("RUST_LOG=warn", [true, false, true]),
        ("RUST_LOG=warn,dawnwatch::cli::settings=info", [true, true, true]),
        ("RUST_LOG=off", [false, false, true]),
    ] {
        let log = scratch.run(&format!("env {setting} {command}")).ends(1).log();
        let shown = ["trainer: warning: this mode", "trainer: there is no --data_dir", "trainer: error: "];
        assert_eq!(shown.map(|words| log.contains(words)), expected, "{setting}: {log}");
    }
    scratch.run(&format!("env RUST_LOG=dawnwatch=loud {command}")).says("ignoring RUST_LOG").says("the demo");
}

#[test]
fn libraries_log_only_when_rust_log_asks() {
    let scratch = Scratch::new();
    let command = format!("trainer --dataset cifar10 --dataset_mirror {}", serve(Vec::new()));
    assert!(!scratch.run(&format!("env -u RUST_LOG {command}")).ends(1).log().contains("[ureq"));
    scratch.run(&format!("env RUST_LOG=ureq=debug {command}")).ends(1).says("trainer: [ureq").says("] debug: ");
}

#[test]
fn the_trainers_evaluator_and_the_harness_work_under_any_rust_log() {
    for level in ["off", "trace"] {
        let scratch = Scratch::new();
        let mut both = scratch.run(&format!("env RUST_LOG={level} {TRAIN} --mode train_and_eval"));
        assert_eq!(both.ends(0).output(), scratch.text("run/results.tsv"));
        assert_eq!(scratch.epochs(), ["1", "2", "3"]);
        assert_eq!(both.log().is_empty(), level == "off");

        let benchmark = format!(
            "env RUST_LOG={level} trainer --mode benchmark --output_dir out --data_dir data --phases 0:8 \
             --train_batch_size 8 --train_steps 4 --device cpu"
        );
        assert!(scratch.run(&benchmark).ends(0).output().contains("passed"));
        let table = scratch.run(&format!("{benchmark} --num_label_classes 7")).ends(1).output();
        assert!(table.contains("has 3 classes"), "{table}");
    }
}
