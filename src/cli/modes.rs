//! The subcommands, and the flags that each takes.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::LazyLock;

use clap::{Arg, ArgGroup, Args, Command, CommandFactory, Parser};
use clap_complete::Shell;
use dawnwatch_core::units::Step;

use super::flags::values::{MAX_STEPS, count};
use super::flags::{
    BestMetricFlag, CaseFlags, ChildFlags, ClockFlag, ConfigFlag, DataFlags, EvalNameFlag, EvaluationFlags, GoalFlags,
    HardwareFlags, HarnessFlags, ModelDirFlag, ModelFlags, NetworkFlags, OtherTrainerFlags, OutputFlags, PatternFlag,
    PreprocessingFlags, QuantizationFlags, RunFlags, SourceFlags, SubmissionFlags, TrackerFlag, TrainingFlags,
};

pub const PROGRAM: &str = "dawnwatch";
const EXAMPLES: &str = "Examples:
  dawnwatch run python train.py                 give each validation pass of a script its row
  dawnwatch eval runs/mine --data_dir photos    score another trainer's checkpoints as they appear
  dawnwatch train_and_eval                      a half-minute demo
  dawnwatch report runs/mine --target top1=94   say when the run reached 94%

`dawnwatch MODE -h` shows a mode's common flags, and --help shows them all.";

/// Time to accuracy: scores every checkpoint of an image classifier's training
#[derive(Parser)]
#[command(name = PROGRAM, bin_name = PROGRAM, no_binary_name = true, version, propagate_version = true)]
#[command(rename_all = "snake_case", args_override_self = true, disable_help_subcommand = true, max_term_width = 120)]
#[command(subcommand_value_name = "MODE", subcommand_help_heading = "Modes", after_help = EXAMPLES)]
pub enum Mode {
    /// Starts a PyTorch script, unedited, and gives each of its validation passes a row
    #[command(
        example = "--target top1=94 python train.py --lr 0.1",
        common_flags = "model_dir target stop_at_target best_metric average tracker"
    )]
    Run(Box<RunArgs>),
    /// Scores every checkpoint of a run, or of all the runs below a folder, until they end
    #[command(
        example = "runs/first",
        common_flags = "config checkpoint data_dir image_size output_dir once eval_timeout target average network device"
    )]
    Eval(Box<EvalArgs>),
    /// Trains an image classifier, or resumes it, and saves checkpoints for the evaluator
    #[command(
        example = "runs/first --data_dir photos --train_epochs 30",
        common_flags = "config data_dir dataset recipe model train_epochs train_batch_size init_checkpoint \
                        base_learning_rate device"
    )]
    Train(Box<TrainArgs>),
    /// Trains and scores side by side, as two processes, and prints the results
    #[command(
        example = "--dataset fashion-mnist --train_epochs 6",
        common_flags = "config data_dir dataset recipe model train_epochs train_batch_size target stop_at_target device"
    )]
    TrainAndEval(Box<TrainAndEvalArgs>),
    /// Says when runs reached their target and which did best, as text, a page or a workbook
    #[command(
        example = "runs/first runs/second --target top1=94",
        common_flags = "config eval_name clock target best_metric cost_per_hour format output"
    )]
    Report(Box<ReportArgs>),
    /// Finds wrong labels, and validation images that are among the training images
    #[command(
        example = "runs/first",
        common_flags = "config data_dir eval_name best_metric output_dir network device dtype"
    )]
    Audit(Box<AuditArgs>),
    /// Writes a checkpoint as a model for PyTorch, ONNX Runtime or LiteRT
    #[command(
        example = "runs/first --output model.onnx",
        common_flags = "checkpoint step average best_metric weights data_dir image_size format output quantize"
    )]
    Export(Box<ExportArgs>),
    /// Measures speed and accuracy against bounds or a baseline, and writes PerfZero's summaries
    #[command(
        example = "--benchmark_methods fashion_mnist_accuracy_cpu --output_dir benchmarks",
        common_flags = "list benchmark_methods root_data_dir trials baseline output_dir execution_mode min_top_1 \
                        data_dir use_synthetic_data device"
    )]
    Benchmark(Box<BenchmarkArgs>),
    /// Prints a script that completes modes and flags in a shell
    Completions { shell: Shell },
    /// Stores the snapshots and pickles that dawnwatch.Run sends
    #[command(hide = true)]
    Store,
}

impl Mode {
    /// What its log lines begin with.
    pub fn log_name(&self) -> &'static str {
        match self {
            Self::Train(_) | Self::TrainAndEval(_) => "trainer",
            Self::Eval(_) | Self::Report(_) | Self::Audit(_) | Self::Export(_) => "evaluator",
            Self::Benchmark(_) => "benchmark",
            Self::Run(_) | Self::Store | Self::Completions { .. } => PROGRAM,
        }
    }

    pub fn child(&self) -> ChildFlags {
        match self {
            Self::Train(args) => args.child,
            Self::TrainAndEval(args) => args.train.child,
            Self::Eval(args) => args.child,
            Self::Export(args) => args.child,
            Self::Run(_)
            | Self::Store
            | Self::Report(_)
            | Self::Audit(_)
            | Self::Benchmark(_)
            | Self::Completions { .. } => ChildFlags::default(),
        }
    }
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct RunArgs {
    /// The run's directory [default: dawnwatch-runs/SCRIPT-N, or the one whose weights the script resumes from]
    #[arg(long, value_name = "DIR")]
    pub model_dir: Option<PathBuf>,
    #[command(flatten)]
    pub config: ConfigFlag,
    /// Also score the mean of the last three validated weights after each pass, into results_average.tsv
    #[arg(long)]
    pub average: bool,
    /// Write each image's top five classes to eval/predictions-N.tsv
    #[arg(long)]
    pub save_predictions: bool,
    /// A table of `image` and attribute columns, for metrics by group
    #[arg(long, value_name = "FILE")]
    pub slices: Option<PathBuf>,
    /// End the script before its next step once --target is reached
    #[arg(long, requires = "target")]
    pub stop_at_target: bool,
    /// End the script once its logits are not finite, its loss has exploded, or it is stuck on one class
    #[arg(long)]
    pub stop_dead_runs: bool,
    /// Anything that runs Python, such as python, torchrun or accelerate, with all its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub goal: GoalFlags,
    #[command(flatten)]
    pub tracker: TrackerFlag,
}

#[derive(Args)]
#[command(group = ArgGroup::new("building").args(["network", "engine"]).multiple(true).conflicts_with("eval_command"))]
pub struct EvalArgs {
    #[command(flatten)]
    pub source: SourceFlags,
    /// More runs, or folders with runs below them, to score as one sweep
    #[arg(value_name = "MORE")]
    pub more: Vec<PathBuf>,
    #[command(flatten)]
    pub config: ConfigFlag,
    #[command(flatten)]
    pub evaluation: EvaluationFlags,
    #[command(flatten)]
    pub other_trainer: OtherTrainerFlags,
    #[command(flatten)]
    pub preprocessing: PreprocessingFlags,
    #[command(flatten)]
    pub network: NetworkFlags,
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    pub child: ChildFlags,
}

#[derive(Args)]
pub struct TrainArgs {
    #[command(flatten)]
    pub model_dir: ModelDirFlag,
    #[command(flatten)]
    pub config: ConfigFlag,
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    pub training: TrainingFlags,
    #[command(flatten)]
    pub child: ChildFlags,
}

#[derive(Args)]
pub struct TrainAndEvalArgs {
    #[command(flatten)]
    pub train: TrainArgs,
    #[command(flatten)]
    pub evaluation: EvaluationFlags,
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct ReportArgs {
    /// Model directories, finished or not, folders with runs below them, and DAWNBench-style results files
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// The same as a PATH
    #[arg(long, value_name = "DIR")]
    pub model_dir: Option<PathBuf>,
    /// The validation images behind a results file, which give it intervals
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_STEPS))]
    pub num_eval_images: Option<usize>,
    #[command(flatten)]
    pub config: ConfigFlag,
    #[command(flatten)]
    pub eval_name: EvalNameFlag,
    #[command(flatten)]
    pub clock: ClockFlag,
    #[command(flatten)]
    pub goal: GoalFlags,
    #[command(flatten)]
    pub output: OutputFlags,
    #[command(flatten)]
    pub submission: SubmissionFlags,
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct AuditArgs {
    #[command(flatten)]
    pub model_dir: ModelDirFlag,
    /// Where the run's scores are, if not in its directory. The audit is written there too
    #[arg(long, value_name = "DIR")]
    pub output_dir: Option<PathBuf>,
    #[command(flatten)]
    pub config: ConfigFlag,
    #[command(flatten)]
    pub eval_name: EvalNameFlag,
    #[command(flatten)]
    pub best: BestMetricFlag,
    #[command(flatten)]
    pub data: DataFlags,
    #[command(flatten)]
    pub pattern: PatternFlag,
    #[command(flatten)]
    pub network: NetworkFlags,
    #[command(flatten)]
    pub hardware: HardwareFlags,
    /// CPU threads [default: every core]
    #[arg(long, value_name = "N", value_parser = count(1..=1024))]
    pub threads: Option<usize>,
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct ExportArgs {
    #[command(flatten)]
    pub source: SourceFlags,
    /// More runs, or folders with runs below them, for --average
    #[arg(value_name = "MORE", requires = "average")]
    pub more: Vec<PathBuf>,
    /// Export a soup: the mean of those runs' best checkpoints that improve it. The runs must share their start
    #[arg(long, conflicts_with_all = ["checkpoint", "step"])]
    pub average: bool,
    /// Which checkpoint of the model directory [default: the best if there are scores, else the last]
    #[arg(long, value_name = "N", conflicts_with = "checkpoint")]
    pub step: Option<Step>,
    #[command(flatten)]
    pub config: ConfigFlag,
    #[command(flatten)]
    pub output: OutputFlags,
    /// The folder to write to, if there is no --output
    #[arg(long, value_name = "DIR")]
    pub output_dir: Option<PathBuf>,
    #[command(flatten)]
    pub quantization: QuantizationFlags,
    #[command(flatten)]
    pub eval_name: EvalNameFlag,
    #[command(flatten)]
    pub best: BestMetricFlag,
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub preprocessing: PreprocessingFlags,
    #[command(flatten)]
    pub pattern: PatternFlag,
    #[command(flatten)]
    pub network: NetworkFlags,
    #[command(flatten)]
    pub child: ChildFlags,
}

#[derive(Args)]
pub struct BenchmarkArgs {
    #[command(flatten)]
    pub config: ConfigFlag,
    #[command(flatten)]
    pub harness: HarnessFlags,
    #[command(flatten)]
    pub case: CaseFlags,
}

/// What a mode's `#[command(...)]` can say, besides clap's own settings.
trait ModeHelp {
    fn example(self, arguments: &str) -> Self;
    /// Keeps `-h` to these flags.
    fn common_flags(self, names: &str) -> Self;
}

impl ModeHelp for Command {
    fn example(self, arguments: &str) -> Self {
        let example = format!("Example:\n  {PROGRAM} {} {arguments}", self.get_name());
        self.after_help(format!("{example}\n\nThese are the common flags. --help lists all of this mode's flags."))
            .after_long_help(example)
    }

    fn common_flags(self, names: &str) -> Self {
        self.mut_args(|flag| {
            let is_common = flag.is_positional() || names.split(' ').any(|name| flag.get_id() == name);
            flag.hide_short_help(!is_common)
        })
    }
}

static COMMAND: LazyLock<Command> = LazyLock::new(Mode::command);

pub fn command() -> Command {
    COMMAND.clone()
}

/// The subcommands that take flags.
pub fn all() -> impl Iterator<Item = &'static Command> {
    COMMAND.get_subcommands().filter(|mode| flag_of(mode, "config").is_some())
}

pub fn named(name: &str) -> Option<&'static Command> {
    all().find(|mode| mode.get_name() == name)
}

/// The mode's flag that has this name or alias.
pub fn flag_of<'a>(mode: &'a Command, name: &str) -> Option<&'a Arg> {
    mode.get_arguments().find(|flag| flag.get_long_and_visible_aliases().is_some_and(|names| names.contains(&name)))
}

/// The flag of these modes that an unknown name is a part of, or nearly spells.
pub fn nearest_flag<'a>(modes: impl IntoIterator<Item = &'a Command>, unknown: &str) -> Option<&'a str> {
    const MIN_SIMILARITY: f64 = 0.9;
    let similarity = |name: &str| strsim::jaro(unknown, name) + f64::from(unknown.len() > 4 && name.contains(unknown));
    let shown = modes.into_iter().flat_map(Command::get_arguments).filter(|flag| !flag.is_hide_set());
    let close = shown.filter_map(Arg::get_long).filter(|name| similarity(name) >= MIN_SIMILARITY);
    close.max_by(|a, b| similarity(a).total_cmp(&similarity(b)))
}

/// The first mode that has this flag, and the flag. A name takes the same values in every mode.
pub fn find_flag(name: &str) -> Option<(&'static Command, &'static Arg)> {
    all().find_map(|mode| Some((mode, flag_of(mode, name)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        command().debug_assert();
    }

    #[test]
    fn no_mode_holds_a_flag_twice() {
        for mode in all() {
            for flag in mode.get_arguments() {
                let count = mode.get_arguments().filter(|other| other.get_id() == flag.get_id()).count();
                assert_eq!(count, 1, "{} in {}", flag.get_id(), mode.get_name());
            }
        }
    }

    #[test]
    fn a_name_takes_the_same_values_in_every_mode() {
        let kind = |flag: &Arg| format!("{:?} {:?}", flag.get_action(), flag.get_value_parser());
        for flag in all().flat_map(Command::get_arguments).filter(|flag| !flag.is_positional()) {
            let first = find_flag(flag.get_id().as_str()).map(|(_, first)| kind(first));
            assert_eq!(first, Some(kind(flag)), "{}", flag.get_id());
        }
    }
}
