//! `--config`: flags in a TOML file.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::ErrorKind;
use clap::{Arg, Command};

use super::arguments::{Setting, Value, find, is_switch, repeats};
use super::values::switch;
use crate::config::text;

const MAX_BYTES: usize = 1 << 20;

pub fn read(path: &Path, command: &Command) -> Result<Vec<Setting>> {
    parse(&text::read(path).context("--config")?, command).with_context(|| format!("--config {}", path.display()))
}

fn parse(text: &str, command: &Command) -> Result<Vec<Setting>> {
    settings(&table(text)?, command)
}

pub fn table(text: &str) -> Result<toml::Table> {
    ensure!(text.len() <= MAX_BYTES, "it is larger than the limit of 1 MiB; check the path");
    // Text pasted from a web page has no-break spaces.
    text.parse().or_else(|_| text.replace('\u{a0}', "  ").parse()).map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!(
            "line {}: {}. Write TOML, with one `flag = value` a line, text in straight quotes, and # before a comment",
            before.matches('\n').count() + 1,
            error.message()
        )
    })
}

pub fn settings(table: &toml::Table, command: &Command) -> Result<Vec<Setting>> {
    let mut settings: Vec<Setting> = Vec::new();
    for (key, value) in table {
        ensure!(!value.is_table(), "it has the section [{key}]; remove that line, since all keys stand at the top");
        let flag = find(command, key.to_lowercase().trim_start_matches('-')).ok_or_else(|| unknown(key, command))?;
        ensure!(flag.get_id() != "config", "one file cannot name another; remove `{key}`");
        ensure!(
            settings.iter().all(|earlier| flag.get_id() != earlier.name.as_str()),
            "it sets {} twice",
            flag.get_id()
        );
        for value in value.as_array().filter(|_| repeats(flag)).map_or(std::slice::from_ref(value), |values| values) {
            settings.push(checked(flag, value, command).with_context(|| format!("`{key}`"))?);
        }
    }
    Ok(settings)
}

fn unknown(key: &str, command: &Command) -> anyhow::Error {
    let lower = key.to_lowercase();
    let closeness = |name: &str| strsim::jaro(&lower, name) + f64::from(lower.len() > 3 && name.contains(&lower));
    let names = command.get_arguments().filter(|flag| !flag.is_hide_set()).filter_map(Arg::get_long);
    match names.map(|name| (closeness(name), name)).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((0.7.., name)) => anyhow!("unknown key `{key}`; did you mean `{name}`?"),
        _ => anyhow!("unknown key `{key}`; the keys are the flags that --help lists"),
    }
}

/// Lists are joined as the flags write them: `[[0, 16], [2, 24]]` is `0:16,2:24`.
fn spelled(value: &toml::Value, separators: &[&str]) -> Result<String> {
    Ok(match (value, separators) {
        (toml::Value::String(text), _) => text.clone(),
        (toml::Value::Array(items), [separator, inner @ ..]) => {
            items.iter().map(|item| spelled(item, inner)).collect::<Result<Vec<_>>>()?.join(separator)
        }
        (toml::Value::Array(_) | toml::Value::Table(_), _) => bail!("give a number, text, or a list of pairs"),
        (other, _) => other.to_string(),
    })
}

/// Tried alone, so that a bad value is blamed on the file.
fn checked(flag: &Arg, value: &toml::Value, command: &Command) -> Result<Setting> {
    let text = spelled(value, &[",", ":"])?;
    let value = match is_switch(flag) {
        true => Value::Switch(switch(&text).context("give true or false")?),
        false => Value::Text(text.into()),
    };
    let setting = Setting { name: flag.get_id().to_string(), value };
    match command.clone().try_get_matches_from(setting.spelled(command)) {
        Err(error) if error.kind() != ErrorKind::MissingRequiredArgument => {
            let message = error.to_string();
            let cause = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            bail!("{}", cause.replace("\n ", ""))
        }
        _ => Ok(setting),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;
    use crate::cli::flags::Flags;

    const FILE: &str = "Train-Epochs = 1.5\nnesterov = false\nphases = [[0, 16], [1, 24]]\n";

    fn words(text: &str) -> Result<Vec<String>> {
        let command = Flags::command().no_binary_name(true);
        let settings = parse(text, &command)?;
        Ok(settings.iter().filter_map(|setting| setting.spelled(&command)?.into_string().ok()).collect())
    }

    #[test]
    fn keys_become_flags() {
        assert_eq!(words(FILE).unwrap(), ["--train_epochs=1.5", "--nonesterov", "--phases=0:16,1:24"]);
    }

    #[test]
    fn faults_are_named() {
        for (text, cause) in [
            ("epochs = 3", "did you mean `train_epochs`"),
            ("momentun = 0.9", "did you mean `momentum`"),
            ("seed = 1\nmomentum = 0,9", "line 2"),
            ("momentum = 9", "below 1"),
            ("[train]\nseed = 1", "section [train]"),
            ("batch_size = 8\ntrain_batch_size = 8", "twice"),
        ] {
            let message = format!("{:#}", words(text).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_damaged_file_is_refused_or_gives_flags(bytes in damaged(FILE.into())) {
            prop_assert!(words(&text::decode(&bytes)).unwrap_or_default().iter().all(|word| word.starts_with("--")));
        }
    }
}
