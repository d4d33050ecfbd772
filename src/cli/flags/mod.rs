//! The flags, in groups. Each mode's struct of arguments is made of the groups that it takes.
//!
//! To add a flag, add a field to a group. Help, completions and `--config` follow from the types.

mod benchmark;
mod data;
mod device_name;
mod evaluation;
mod general;
mod hardware;
mod heading;
mod other_trainers;
mod output;
mod training;
pub mod values;

pub use benchmark::{BoundFlags, CaseFlags, HarnessFlags};
pub use data::{DataFlags, ModelFlags};
pub use evaluation::{BestMetricFlag, ClockFlag, EvalNameFlag, EvaluationFlags, GoalFlags, TrackerFlag, Watch};
pub use general::{ChildFlags, ConfigFlag, MODEL_DIR, ModelDirFlag, RunFlags, SourceFlags};
pub use hardware::{DeviceFlags, HardwareFlags, ReplicaFlags};
pub use other_trainers::{NetworkFlags, OtherTrainerFlags, PatternFlag, PreprocessingFlags};
pub use output::{Format, OutputFlags, QuantizationFlags, SubmissionFlags};
pub use training::{LengthFlags, SaveIntervalFlags, ScheduleFlags, TrainingFlags};
