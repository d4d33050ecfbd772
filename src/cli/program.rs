//! The three front doors to the modes: `trainer`, `evaluator`, and `dawnwatch` with the mode as its first word.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::builder::Resettable;
use clap::{Arg, ArgMatches, Command, ValueEnum, ValueHint, value_parser};
use clap_complete::Shell;

use super::argv::Argv;
use super::given_flags::GivenFlag;
use super::status::Usage;
use super::{Mode, help, terminal};

const COMPLETIONS: &str = "completions";
const EXAMPLES: &str = "Examples:
  dawnwatch eval runs/mine --data_dir photos    score another trainer's checkpoints as they appear
  dawnwatch train_and_eval                      a half-minute demo
  dawnwatch report runs/mine --target top1=94   say when the run reached 94%

`dawnwatch MODE -h` shows a mode's common flags, and --help shows them all.";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Trainer,
    Evaluator,
    Dawnwatch,
}

pub enum Invocation {
    Mode(Program, Mode, Argv),
    /// It has been answered already.
    Done,
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::Trainer => "trainer",
            Self::Evaluator => "evaluator",
            Self::Dawnwatch => "dawnwatch",
        }
    }

    /// Help comes back as a [`clap::Error`].
    pub fn read(self, words: Vec<OsString>) -> Result<Invocation> {
        let default_mode = match self {
            Self::Trainer => Mode::Train,
            Self::Evaluator => Mode::Eval,
            Self::Dawnwatch => return read_mode_first(words),
        };
        let words = Argv::read(words.into_iter())?;
        Ok(Invocation::Mode(self, words.mode().unwrap_or(default_mode), words))
    }
}

fn read_mode_first(words: Vec<OsString>) -> Result<Invocation> {
    let first = words.first().and_then(|word| word.to_str()).unwrap_or_default();
    // The wheel has only this program, and its other two commands start it so.
    if let Some(program) = [Program::Trainer, Program::Evaluator].into_iter().find(|program| program.name() == first) {
        return program.read(words[1..].to_vec());
    }
    if let Ok(mode) = Mode::from_str(first, true) {
        let mut argv = Argv::read(words.into_iter().skip(1))?;
        if argv.typed.text_of("mode").is_some() && argv.mode() != Some(mode) {
            bail!(Usage(format!("the mode is {} already; leave out --mode", mode.name())));
        }
        take_folder(mode, &mut argv)?;
        return Ok(Invocation::Mode(Program::Dawnwatch, mode, argv));
    }
    // A command that starts itself again gives the mode as a flag.
    if first.starts_with('-') {
        let argv = Argv::read(words.iter().cloned())?;
        if let Some(mode) = argv.mode() {
            return Ok(Invocation::Mode(Program::Dawnwatch, mode, argv));
        }
    }
    print_completions(&outline().no_binary_name(true).try_get_matches_from(words)?)?;
    Ok(Invocation::Done)
}

/// In `dawnwatch eval runs/mine`, the path is `--model_dir`.
fn take_folder(mode: Mode, argv: &mut Argv) -> Result<()> {
    let is_path = |word: &OsString| !word.as_encoded_bytes().starts_with(b"-");
    // After a flag that is not known, the word is more likely its value.
    if !mode.takes_model_dir() || !argv.others.first().is_some_and(is_path) {
        return Ok(());
    }
    let folder = argv.others.remove(0);
    if argv.typed.text_of("model_dir").is_some() || argv.others.first().is_some_and(is_path) {
        bail!(Usage(format!("{} takes one model directory; give the images with --data_dir", mode.name())));
    }
    dawnwatch_storage::bucket::check_address(folder.as_ref()).map_err(|error| Usage(error.to_string()))?;
    argv.typed.push(GivenFlag::text("model_dir", folder));
    Ok(())
}

/// Every mode with its own flags, for the first help and for completions. The modes' parser is in `parser.rs`.
fn outline() -> Command {
    let of_mode = |mode: &Mode| {
        let flags = mode.flags();
        let shown = flags.iter().filter(|flag| !flag.is_hide_set() && flag.get_id() != "mode");
        // A rule may name a flag of another mode.
        let bare = shown.map(|flag| {
            let bare =
                Arg::new(flag.get_id()).action(flag.get_action().clone()).value_parser(flag.get_value_parser().clone());
            bare.long(
                flag.get_long().map(String::from).map_or(Resettable::Reset, |long| Resettable::Value(long.into())),
            )
            .help(flag.get_help().cloned().unwrap_or_default())
        });
        let folder = mode.takes_model_dir().then(|| Arg::new("MODEL_DIR").value_hint(ValueHint::DirPath));
        Command::new(mode.name()).about(help::about(*mode)).args(bare).args(folder)
    };
    let shell = Arg::new("SHELL").required(true).value_parser(value_parser!(Shell));
    Command::new(Program::Dawnwatch.name())
        .version(env!("CARGO_PKG_VERSION"))
        .about("Time to accuracy: scores every checkpoint of an image classifier's training")
        .subcommands(Mode::value_variants().iter().map(of_mode))
        .subcommand(
            Command::new(COMPLETIONS).about("Prints a script that completes modes and flags in a shell.").arg(shell),
        )
        .subcommand_value_name("MODE")
        .subcommand_help_heading("Modes")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .disable_help_subcommand(true)
        .max_term_width(120)
        .after_help(EXAMPLES)
}

fn print_completions(matches: &ArgMatches) -> Result<()> {
    let Some(&shell) = matches.subcommand_matches(COMPLETIONS).and_then(|matches| matches.get_one::<Shell>("SHELL"))
    else {
        bail!(Usage("the mode must be the first word".into()));
    };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut outline(), Program::Dawnwatch.name(), &mut script);
    terminal::print(&String::from_utf8_lossy(&script));
    Ok(())
}
