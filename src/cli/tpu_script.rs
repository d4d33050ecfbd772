//! `trainer` and `evaluator`, which take the command lines of tensorflow/tpu's `resnet_main.py` and
//! `resnet_benchmark.py`: `--mode`, Abseil's spellings, and every flag of theirs in every mode.
//!
//! Such a line is translated here into one of `dawnwatch`. A mistake is passed on, for that to refuse.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::Command;

use super::command_line::Input;
use super::config_file::{self, Entries};
use super::flags::values;
use super::given_flags::{GivenFlag, GivenFlags, Value, is_switch, may_repeat};
use super::status::Usage;
use super::{modes, terminal};

/// Each with its mode. They start `dawnwatch` with their own name as the first word.
const PROGRAMS: [(&str, &str); 2] = [("trainer", "train"), ("evaluator", "eval")];

/// The flags that concern only TPUs or TensorFlow.
const TPU_SWITCHES: &str =
    "use_tpu transpose_input skip_host_call use_cache use_async_checkpointing export_to_tpu enable_lars";
const TPU_VALUES: &str = "tpu tpu_name tpu_zone gcp_project master num_cores data_format num_parallel_calls \
                          steps_per_eval profile_every_n_steps export_dir poly_rate";
/// The flags that some of our modes have too.
const SHARED: &str = "data_dir data_dir_small model_dir image_size use_fast_lr train_steps train_batch_size \
                      eval_batch_size num_train_images num_eval_images num_label_classes eval_timeout precision \
                      base_learning_rate momentum weight_decay label_smoothing resnet_depth iterations_per_loop \
                      log_step_count_steps";

fn our_name(name: &str) -> &str {
    match name {
        "resnet_depth" => "model",
        "iterations_per_loop" => "save_checkpoints_steps",
        "log_step_count_steps" => "log_steps",
        same => same,
    }
}

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

fn is_for_tpus(name: &str) -> bool {
    is_among(TPU_SWITCHES, name) || is_among(TPU_VALUES, name)
}

/// Any other command line stays as it is. `--version` comes back as a [`clap::Error`].
pub fn translate(words: Vec<OsString>) -> Result<Input> {
    let program = PROGRAMS.into_iter().find(|(name, _)| words.first().is_some_and(|first| first == name));
    let Some((program, usual_mode)) = program else { return Ok(Input { words, config: None }) };
    terminal::set_log_name(program);

    let mut line = Line::read(words.into_iter().skip(1))?;
    let mode = line.take_mode(usual_mode)?;
    if line.has_word(["--version", "-V"]) {
        Command::new(program).version(env!("CARGO_PKG_VERSION")).try_get_matches_from([program, "--version"])?;
    }
    if line.has_word(["--help", "-h"]) {
        terminal::print(&format!(
            "`{program} --mode {0}` runs `dawnwatch {0}`, and takes the run's directory as --model_dir.\n\
             It also takes Abseil's spellings, and the flags of tensorflow/tpu's script, such as --resnet_depth and \
             --iterations_per_loop.\n\n",
            mode.get_name()
        ));
    }
    line.check(mode)?;
    line.drop_unused(mode);
    Ok(line.into_input(mode))
}

/// Flags have the script's names here.
#[derive(Default)]
struct Line {
    flags: GivenFlags,
    config: Entries,
    /// Paths, `--help` and mistakes.
    others: Vec<OsString>,
}

impl Line {
    fn read(words: impl Iterator<Item = OsString>) -> Result<Self> {
        let mut line = Self::default();
        let mut words = words.peekable();
        while let Some(word) = words.next() {
            let Some(flag) = read_flag(&word, &mut words)? else {
                line.others.push(word);
                continue;
            };
            if !modes::find_flag(&flag.name).is_some_and(|(_, ours)| may_repeat(ours)) {
                line.flags.remove(&flag.name);
            }
            line.flags.push(flag);
        }
        line.config = config_file::read(line.flags.text_of("config").map(Path::new)).map_err(Usage::from_error)?;
        Ok(line)
    }

    fn has_word(&self, spellings: [&str; 2]) -> bool {
        self.others.iter().any(|word| spellings.iter().any(|spelling| word == spelling))
    }

    fn take_mode(&mut self, usual: &str) -> Result<&'static Command> {
        let of_file = self.config.extract_if(.., |(key, _)| key == "mode").last();
        let of_file = of_file.map(|(_, value)| value.as_str().unwrap_or_default().to_owned());
        let typed = self.flags.text_of("mode").map(|text| text.to_string_lossy().into_owned());
        self.flags.remove("mode");
        let name = typed.or(of_file).unwrap_or(usual.to_owned());
        // That takes a command, which would be read as the script's flags.
        let offered = || modes::all().filter(|mode| mode.get_name() != "run");
        offered().find(|mode| mode.get_name() == name.to_lowercase()).with_context(|| {
            let names: Vec<_> = offered().map(Command::get_name).collect();
            Usage(format!("--mode is one of {}", names.join(", ")))
        })
    }

    fn check(&self, mode: &Command) -> Result<()> {
        // After a flag that is not known, a word is more likely its value.
        let path = self.others.first().filter(|word| !word.as_encoded_bytes().starts_with(b"-"));
        ensure!(
            path.is_none() || mode.get_name() == "report",
            Usage("only --mode report takes paths; give the run's directory as --model_dir".into())
        );
        // To ignore it would be to train in another way than was asked for.
        let wants_lars = self.flags.iter().any(|flag| *flag == GivenFlag::switch("enable_lars", true));
        ensure!(
            !wants_lars || modes::flag_of(mode, "optimizer").is_none(),
            Usage("dawnwatch has no LARS; leave out --enable_lars".into())
        );
        Ok(())
    }

    /// Drops the script's flags that the mode has no use for, with one notice.
    fn drop_unused(&mut self, mode: &Command) {
        let is_meant_for_tpus = self.flags.iter().any(|flag| is_for_tpus(&flag.name))
            || self.config.iter().any(|(key, _)| is_for_tpus(key));
        let is_unused = |name: &str| match name {
            // Such a line says bfloat16 for the sake of its training. Scores stay comparable in fp32.
            "precision" if is_meant_for_tpus && mode.get_name() == "eval" => true,
            _ => is_for_tpus(name) || (is_among(SHARED, name) && modes::flag_of(mode, our_name(name)).is_none()),
        };
        let mut unused = self.flags.filtered(|flag| is_unused(&flag.name)).names();
        self.flags = self.flags.filtered(|flag| !is_unused(&flag.name));
        if is_meant_for_tpus {
            unused.extend(self.config.extract_if(.., |(key, _)| is_unused(key)).map(|(key, _)| format!("--{key}")));
            log::info!("ignoring flags that concern only TPUs, TensorFlow or another mode: {}", unused.join(", "));
        } else if !unused.is_empty() {
            log::warn!("this mode does not use {}", unused.join(", "));
        }
    }

    fn into_input(self, mode: &Command) -> Input {
        let mut config: Entries = self.config.into_iter().map(|(key, value)| (our_name(&key).into(), value)).collect();
        let mut words = vec![mode.get_name().into()];
        for GivenFlag { name, value } in self.flags.iter().cloned() {
            if value == Value::Switch(false) {
                // Only a file can turn one of dawnwatch's switches off.
                config.retain(|(key, _)| *key != name);
                config.push((name.clone(), false.into()));
            }
            words.extend(GivenFlag { name: our_name(&name).into(), value }.to_argument());
        }
        words.extend(self.others);
        Input { words, config: Some(config) }
    }
}

/// `None` if there is no such flag.
fn takes_a_value(name: &str) -> Option<bool> {
    if name == "mode" || is_for_tpus(name) {
        return Some(!is_among(TPU_SWITCHES, name));
    }
    modes::find_flag(our_name(name)).map(|(_, flag)| !is_switch(flag))
}

/// The flag that `word` begins, if any. Its value may be the next word.
fn read_flag(word: &OsStr, rest: &mut Peekable<impl Iterator<Item = OsString>>) -> Result<Option<GivenFlag>> {
    let body = word.to_str().and_then(|word| word.strip_prefix("--").or(word.strip_prefix('-')));
    let Some(body) = body else { return Ok(None) };
    let (name, attached) = body.split_once('=').map_or((body, None), |(name, text)| (name, Some(text)));
    let name = name.replace('-', "_");
    let negated = name.strip_prefix("no").map(|switch| switch.trim_start_matches('_'));
    if let Some(switch) = negated.filter(|switch| attached.is_none() && takes_a_value(switch) == Some(false)) {
        return Ok(Some(GivenFlag::switch(switch, false)));
    }
    let value = match (takes_a_value(&name), attached) {
        (None, _) => return Ok(None),
        (Some(true), Some(text)) => Value::Text(text.into()),
        (Some(true), None) => match rest.next_if(|next| !next.as_encoded_bytes().starts_with(b"--")) {
            Some(text) => Value::Text(text),
            None => bail!(Usage(format!("--{name} needs a value after it"))),
        },
        (Some(false), Some(text)) => match values::switch(text) {
            Some(is_on) => Value::Switch(is_on),
            None => bail!(Usage(format!("--{name} is true or false, not `{text}`"))),
        },
        (Some(false), None) => {
            let stated = rest.next_if(|next| next.eq_ignore_ascii_case("true") || next.eq_ignore_ascii_case("false"));
            Value::Switch(stated.is_none_or(|word| word.eq_ignore_ascii_case("true")))
        }
    };
    Ok(Some(GivenFlag { name, value }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::command_line::CommandLine;
    use crate::cli::modes::{Mode, TrainArgs};

    fn input(line: &str) -> Result<Input> {
        translate(line.split(' ').map(OsString::from).collect())
    }

    fn args(flags: &str) -> TrainArgs {
        let Mode::Train(args) = input(&format!("trainer {flags}")).and_then(CommandLine::parse).unwrap().mode else {
            panic!("{flags} is another mode's");
        };
        *args
    }

    #[test]
    fn every_spelling_gives_the_same_flag() {
        for line in ["--model_dir D", "--model-dir=D", "-model_dir D", "--model_dir E --model_dir=D"] {
            assert_eq!(args(line).model_dir.path(), Some(Path::new("D")), "{line}");
        }
        for (line, on) in [
            ("--use_fast_lr", true),
            ("--use_fast_lr=True", true),
            ("--use_fast_lr=false", false),
            ("--use_fast_lr false", false),
            ("--use_fast_lr --nouse_fast_lr", false),
            ("--no-use-fast-lr --use-fast-lr", true),
        ] {
            assert_eq!(args(line).run.schedule.use_fast_lr, on, "{line}");
        }
        assert!(args("--nesterov --nesterov=0").training.nonesterov);
        let saving = args("--save_checkpoints_steps 8 --iterations-per-loop 16").training.saving;
        assert_eq!(saving.save_checkpoints_steps, Some(16));
    }

    #[test]
    fn the_scripts_lines_become_ours() {
        let script = "--resnet_depth 50 --iterations_per_loop=9 --eval_batch_size 8 --precision=bfloat16";
        for (start, ours) in [
            ("trainer --tpu t", "train --model=50 --save_checkpoints_steps=9 --precision=bfloat16"),
            ("trainer --nouse_tpu --mode=eval", "eval --model=50 --eval_batch_size=8"),
            ("evaluator", "eval --model=50 --eval_batch_size=8 --precision=bfloat16"),
            ("evaluator run --mode report --enable_lars", "report run"),
        ] {
            assert_eq!(input(&format!("{start} {script}")).unwrap().words.join(OsStr::new(" ")), ours, "{start}");
        }
    }

    #[test]
    fn what_cannot_be_translated_is_refused() {
        for (line, cause) in [
            ("trainer --enable_lars", "no LARS"),
            ("trainer --mode completions", "one of eval, train"),
            ("trainer --use_tpu=maybe", "true or false"),
            ("evaluator run", "--model_dir"),
        ] {
            let error = input(line).err().unwrap();
            assert!(error.is::<Usage>() && error.to_string().contains(cause), "{line}: {error}");
        }
    }

    #[test]
    fn a_file_may_hold_the_scripts_flags_and_have_its_switches_turned_off() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "mode = 'train'\nuse_fast_lr = true\nlog_step_count_steps = 7\nnum_cores = 8").unwrap();
        let config = format!("--config {}", file.path().display());
        assert_eq!(input(&format!("evaluator {config}")).unwrap().words[0], "train");
        assert_eq!(args(&config).training.log_steps, 7);
        assert!(args(&config).run.schedule.use_fast_lr);
        assert!(!args(&format!("{config} --nouse_fast_lr")).run.schedule.use_fast_lr);
    }

    #[test]
    fn every_shared_flag_is_ours_and_no_other_is() {
        assert!(SHARED.split(' ').all(|name| modes::find_flag(our_name(name)).is_some()));
        assert!(TPU_SWITCHES.split(' ').chain(TPU_VALUES.split(' ')).all(|name| modes::find_flag(name).is_none()));
    }
}
