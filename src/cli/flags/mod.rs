//! Every flag, in small groups. Each mode's struct of arguments is made of the groups that it takes.
//!
//! To add a flag, add a field to a group. Help, `--config` and the warning about unused flags follow from the types.

mod benchmark;
mod data;
mod device_name;
mod evaluation;
mod foreign;
mod general;
mod hardware;
mod output;
mod tpu_script;
mod training;
mod unlisted;
pub mod values;

use clap::{Arg, Args, Command};

pub use benchmark::{BoundFlags, CaseFlags, HarnessFlags, Top1BoundFlags};
pub use data::{ClassesFlag, DataFlags, ImageSizeFlag, LoadingFlags, SmallCopiesFlag};
pub use evaluation::{
    BestMetricFlag, ClockFlag, EvalCommandFlags, EvalNameFlag, EvaluationFlags, GoalFlags, OnceFlag, OutputDirFlag,
    ScoringFlags, Watch,
};
pub use foreign::{CheckpointFlag, ForeignRunFlags, NetworkFlags, PatternFlag, PreprocessingFlags, PythonFlag};
pub use general::{ChildFlags, CommandFlags, ModelDirFlag, ModelFlags, RunFlags, WeightsFlag};
pub use hardware::{DeviceFlags, DtypeFlag, HardwareFlags, ReplicaFlags, ThreadsFlag};
pub use output::{Format, OutputFlags, QuantizationFlags, ReportedRunFlags, StepFlag, SubmissionFlags};
pub use tpu_script::TpuScriptFlags;
pub use training::{JournalFlag, LengthFlags, SaveIntervalFlags, ScheduleFlags, TrainingFlags};
pub use unlisted::Unlisted;

const MAX_BATCH: usize = 1 << 20;
pub const MAX_STEPS: usize = 1 << 40;

/// The titles in the help. They decide nothing else.
pub mod heading {
    pub const BENCHMARKS: &str = "Benchmarks";
    pub const DATA: &str = "Data";
    pub const SCHEDULE: &str = "Schedule";
    pub const TRAINING: &str = "Training";
    pub const CHECKPOINTS: &str = "Checkpoints";
    pub const EVALUATION: &str = "Evaluation";
    pub const WATCHING: &str = "Watching";
    pub const GOAL: &str = "Target";
    pub const RUNS: &str = "Runs";
    pub const OUTPUT: &str = "Output";
    pub const EXPORT: &str = "Export";
    pub const SUBMISSION: &str = "With --format dawnbench";
    pub const OTHER_TRAINERS: &str = "Other trainers' checkpoints";
    pub const HARDWARE: &str = "Hardware";

    pub const IN_ORDER: [&str; 14] = [
        BENCHMARKS,
        DATA,
        SCHEDULE,
        TRAINING,
        CHECKPOINTS,
        EVALUATION,
        WATCHING,
        GOAL,
        RUNS,
        OUTPUT,
        EXPORT,
        SUBMISSION,
        OTHER_TRAINERS,
        HARDWARE,
    ];
}

/// The flags of a group or of a mode, read from its type.
pub struct FlagSet(Command);

impl FlagSet {
    pub fn of<T: Args>() -> Self {
        Self(T::augment_args(Command::new("")))
    }

    pub fn and<T: Args>(self) -> Self {
        Self(T::augment_args(self.0))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arg> {
        self.0.get_arguments()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.iter().any(|flag| flag.get_id() == name)
    }
}
