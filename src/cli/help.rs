//! Each mode's `-h` and `--help`.

use std::ffi::OsString;

use clap::Command;

use super::{Mode, Program, parser};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Length {
    /// The flags that most people need.
    Short,
    Full,
}

impl Length {
    pub fn asked_by(words: &[OsString]) -> Self {
        let has = |wanted: &str| words.iter().any(|word| word == wanted);
        if has("-h") && !has("--help") { Self::Short } else { Self::Full }
    }
}

struct ModeHelp {
    about: &'static str,
    example: &'static str,
    /// What `-h` shows.
    main_flags: &'static [&'static str],
}

impl ModeHelp {
    fn of(mode: Mode) -> Self {
        match mode {
            Mode::Train => TRAIN,
            Mode::Eval => EVAL,
            Mode::TrainAndEval => TRAIN_AND_EVAL,
            Mode::Report => REPORT,
            Mode::Export => EXPORT,
            Mode::Benchmark => BENCHMARK,
        }
    }
}

const TRAIN: ModeHelp = ModeHelp {
    about: "Trains an image classifier, or resumes it, and saves checkpoints for the evaluator.",
    example: "trainer --data_dir photos --model_dir runs/first --train_epochs 30",
    main_flags: &[
        "mode",
        "model_dir",
        "config",
        "data_dir",
        "dataset",
        "recipe",
        "model",
        "train_epochs",
        "train_batch_size",
        "init_checkpoint",
        "base_learning_rate",
        "device",
    ],
};

const EVAL: ModeHelp = ModeHelp {
    about: "Scores every checkpoint in a model directory, oldest first, until the run ends.",
    example: "evaluator --model_dir runs/first",
    main_flags: &[
        "mode",
        "model_dir",
        "config",
        "data_dir",
        "image_size",
        "output_dir",
        "once",
        "eval_timeout",
        "target",
        "checkpoint",
        "network",
        "device",
    ],
};

const TRAIN_AND_EVAL: ModeHelp = ModeHelp {
    about: "Trains and scores side by side, as two processes, and prints the results.",
    example: "trainer --mode train_and_eval --dataset fashion-mnist --train_epochs 6",
    main_flags: &[
        "mode",
        "model_dir",
        "config",
        "data_dir",
        "dataset",
        "recipe",
        "model",
        "train_epochs",
        "train_batch_size",
        "target",
        "stop_at_target",
        "device",
    ],
};

const REPORT: ModeHelp = ModeHelp {
    about: "Says when runs reached their target and which did best, as text, a page or a workbook.",
    example: "evaluator --mode report runs/first runs/second --target top1=94",
    main_flags: &["mode", "paths", "eval_name", "clock", "target", "best_metric", "cost_per_hour", "format", "output"],
};

const EXPORT: ModeHelp = ModeHelp {
    about: "Writes a checkpoint as a model for PyTorch, ONNX Runtime or LiteRT.",
    example: "evaluator --mode export --model_dir runs/first --output model.onnx",
    main_flags: &[
        "mode",
        "model_dir",
        "weights",
        "data_dir",
        "image_size",
        "best_metric",
        "format",
        "output",
        "step",
        "quantize",
        "checkpoint",
    ],
};

const BENCHMARK: ModeHelp = ModeHelp {
    about: "Measures speed and accuracy against bounds or a baseline, and writes PerfZero's summaries.",
    example: "trainer --mode benchmark --benchmark_methods fashion_mnist_accuracy_cpu --output_dir benchmarks",
    main_flags: &[
        "mode",
        "list",
        "benchmark_methods",
        "root_data_dir",
        "trials",
        "baseline",
        "execution_mode",
        "min_top_1",
        "data_dir",
        "use_synthetic_data",
        "output_dir",
        "device",
    ],
};

pub fn about(mode: Mode) -> &'static str {
    ModeHelp::of(mode).about
}

/// The usage line and the example.
fn usage(program: Program, mode: Mode) -> [String; 2] {
    let example = ModeHelp::of(mode).example;
    let (name, mode_name) = (program.name(), mode.name());
    if program != Program::Dawnwatch {
        let paths = if mode == Mode::Report { "--mode report PATH... " } else { "" };
        return [format!("{name} {paths}[FLAGS]"), example.to_owned()];
    }
    let paths = match mode {
        Mode::Report => "PATH... ",
        Mode::Benchmark => "",
        _ => "[MODEL_DIR] ",
    };
    let flags = example.split_once(' ').map_or("", |(_, flags)| flags).replace(&format!("--mode {mode_name} "), "");
    [format!("{name} {mode_name} {paths}[FLAGS]"), format!("{name} {mode_name} {flags}")]
}

/// A parser of every flag, whose help shows only this mode's.
pub fn parser_with_help(program: Program, mode: Mode, length: Length) -> Command {
    let help = ModeHelp::of(mode);
    let flags = mode.flags();
    let is_shown = |name: &str| match length {
        _ if name == "mode" => program != Program::Dawnwatch,
        Length::Short => help.main_flags.contains(&name),
        Length::Full => flags.contains(name),
    };
    let [usage, example] = usage(program, mode);
    let mut ending = format!("Example:\n  {example}");
    if length == Length::Short {
        ending += "\n\nThese are the flags that most people need. --help lists all of this mode's flags.";
    }
    parser::command()
        .name(program.name())
        .about(help.about)
        .override_usage(usage)
        .after_help(ending)
        .mut_args(|flag| if is_shown(flag.get_id().as_str()) { flag } else { flag.hide(true) })
}
