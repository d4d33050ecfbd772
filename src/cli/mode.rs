//! The modes, and which flags each takes.

use clap::ValueEnum;

use super::benchmark::BenchmarkArgs;
use super::evaluate::EvalArgs;
use super::export::ExportArgs;
use super::flags::{CommandFlags, FlagSet};
use super::report::ReportArgs;
use super::train::{TrainAndEvalArgs, TrainArgs};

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

impl Mode {
    /// What its help lists. It warns of any other flag.
    pub fn flags(self) -> FlagSet {
        let shared = FlagSet::of::<CommandFlags>();
        match self {
            Self::Train => shared.and::<TrainArgs>(),
            Self::Eval => shared.and::<EvalArgs>(),
            Self::TrainAndEval => shared.and::<TrainAndEvalArgs>(),
            Self::Report => shared.and::<ReportArgs>(),
            Self::Export => shared.and::<ExportArgs>(),
            Self::Benchmark => shared.and::<BenchmarkArgs>(),
        }
    }

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn takes_model_dir(self) -> bool {
        !matches!(self, Self::Report | Self::Benchmark)
    }

    /// What its log lines begin with.
    pub fn log_name(self) -> &'static str {
        match self {
            Self::Train | Self::TrainAndEval => "trainer",
            Self::Eval | Self::Report | Self::Export => "evaluator",
            Self::Benchmark => "benchmark",
        }
    }
}
