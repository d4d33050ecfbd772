//! The modes, and which flags each takes.

use clap::{Arg, ValueEnum};

use super::flags::{
    BENCHMARK, CHECKPOINTS, EVALUATION, EXPORT, GOAL, OTHER_TRAINERS, OUTPUT, REPORT, SUBMISSION, TPU_SCRIPT, TRAINING,
    WATCHING,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Mode {
    Train,
    Eval,
    #[value(alias = "train-and-eval")]
    TrainAndEval,
    Report,
    Export,
    Benchmark,
}

/// What reports, exports and benchmarks take from the other modes' groups.
const ALSO_IN_REPORT: [&str; 5] = ["mode", "model_dir", "config", "eval_name", "clock"];
const ALSO_IN_EXPORT: [&str; 19] = [
    "mode",
    "model_dir",
    "config",
    "weights",
    "checkpoint",
    "eval_name",
    "best_metric",
    "output_dir",
    "data_dir",
    "dataset",
    "dataset_mirror",
    "classes",
    "image_size",
    "interpolation",
    "crop_pct",
    "mean",
    "std",
    "ignore_saved_preprocessing",
    "threads",
];

const ALSO_IN_BENCHMARK: [&str; 14] = [
    "output_dir",
    "checkpoint",
    "quantize",
    "calibration_images",
    "tta",
    "nice",
    "eval_batch_size",
    "skip_bad_images",
    "skip_export",
    "interpolation",
    "crop_pct",
    "mean",
    "std",
    "ignore_saved_preprocessing",
];

impl Mode {
    pub fn uses(self, flag: &Arg) -> bool {
        let (name, heading) = (flag.get_id().as_str(), flag.get_help_heading());
        match (self, heading) {
            (Self::Report, _) => {
                matches!(heading, Some(GOAL | REPORT | OUTPUT | SUBMISSION)) || ALSO_IN_REPORT.contains(&name)
            }
            (Self::Export, _) => matches!(heading, Some(OUTPUT | EXPORT)) || ALSO_IN_EXPORT.contains(&name),
            (Self::Benchmark, Some(EVALUATION | WATCHING | GOAL | OTHER_TRAINERS | EXPORT)) => {
                ALSO_IN_BENCHMARK.contains(&name)
            }
            (Self::Benchmark, None) => name != "model_dir",
            (_, Some(BENCHMARK)) => self == Self::Benchmark,
            (_, Some(TRAINING | CHECKPOINTS)) => self != Self::Eval,
            (_, Some(EVALUATION | WATCHING | GOAL)) => self != Self::Train,
            (_, Some(OTHER_TRAINERS)) => self == Self::Eval,
            (_, Some(TPU_SCRIPT | REPORT | OUTPUT | EXPORT | SUBMISSION)) => false,
            _ => true,
        }
    }

    /// What its log lines begin with.
    pub fn speaker(self) -> &'static str {
        match self {
            Self::Train | Self::TrainAndEval => "trainer",
            Self::Eval | Self::Report | Self::Export => "evaluator",
            Self::Benchmark => "benchmark",
        }
    }

    pub fn about(self) -> &'static str {
        match self {
            Self::Train => "Trains an image classifier, or resumes it, and saves checkpoints for the evaluator.",
            Self::Eval => "Scores every checkpoint in a model directory, oldest first, until the run ends.",
            Self::TrainAndEval => "Trains and scores side by side, as two processes, and prints the results.",
            Self::Report => "Says when runs reached their target and which did best, as text, a page or a workbook.",
            Self::Export => "Writes a checkpoint as a model for PyTorch, ONNX Runtime or LiteRT.",
            Self::Benchmark => {
                "Measures speed and accuracy against bounds or a baseline, and writes PerfZero's summaries."
            }
        }
    }

    pub fn example(self) -> &'static str {
        match self {
            Self::Train => "trainer --data_dir photos --model_dir runs/first --train_epochs 30",
            Self::Eval => "evaluator --model_dir runs/first",
            Self::TrainAndEval => "trainer --mode train_and_eval --dataset fashion-mnist --train_epochs 6",
            Self::Report => "evaluator --mode report runs/first runs/second --target top1=94",
            Self::Export => "evaluator --mode export --model_dir runs/first --output model.onnx",
            Self::Benchmark => {
                "trainer --mode benchmark --benchmark_methods fashion_mnist_accuracy_cpu --output_dir benchmarks"
            }
        }
    }
}
