//! `--config`: flags in a TOML file.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::ErrorKind;
use clap::{Arg, Command};
use dawnwatch_core::config::text;

use super::flags::values;
use super::given_flags::{GivenFlag, GivenFlags, is_switch, may_repeat};
use super::modes;

const MAX_BYTES: usize = 1 << 20;

/// A table's keys, spelt as flags are, and their values.
pub type Entries = Vec<(String, toml::Value)>;

/// Empty if there is no `--config`.
pub fn read(path: Option<&Path>) -> Result<Entries> {
    let Some(path) = path else { return Ok(Entries::new()) };
    let text = text::read(path).context("--config")?;
    Ok(entries(&parse_table(&text).with_context(|| format!("--config {}", path.display()))?))
}

pub fn entries(table: &toml::Table) -> Entries {
    let name = |key: &str| key.to_lowercase().trim_start_matches('-').replace('-', "_");
    table.iter().map(|(key, value)| (name(key), value.clone())).collect()
}

pub fn parse_table(text: &str) -> Result<toml::Table> {
    ensure!(text.len() <= MAX_BYTES, "it is larger than the limit of 1 MiB; check the path");
    // Text pasted from a web page has no-break spaces. Two spaces take as many bytes as one of those.
    let parsed = text.parse().or_else(|_| text.replace('\u{a0}', "  ").parse());
    parsed.map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!(
            "line {}: {}. Write TOML, with one `flag = value` a line, text in straight quotes, and # before a comment",
            before.matches('\n').count() + 1,
            error.message()
        )
    })
}

/// A key may be any mode's flag.
pub fn flags(entries: &Entries) -> Result<GivenFlags> {
    let mut flags = GivenFlags::default();
    for (key, value) in entries {
        ensure!(!value.is_table(), "it has the section [{key}]; remove that line, since all keys stand at the top");
        let (mode, flag) = modes::find_flag(key).ok_or_else(|| unknown_key(key))?;
        let name = flag.get_id().as_str();
        ensure!(name != "config", "one file cannot name another; remove `{key}`");
        ensure!(!flags.has(name), "it sets {name} twice");
        let values = match value {
            toml::Value::Array(values) if may_repeat(flag) => values.as_slice(),
            one => std::slice::from_ref(one),
        };
        for value in values {
            flags.push(checked_flag(mode, flag, value).with_context(|| format!("`{key}`"))?);
        }
    }
    Ok(flags)
}

fn unknown_key(key: &str) -> anyhow::Error {
    match modes::nearest_flag(modes::all(), key) {
        Some(name) => anyhow!("unknown key `{key}`; did you mean `{name}`?"),
        None => anyhow!("unknown key `{key}`; --help lists the keys, and CHANGELOG.md those that were renamed"),
    }
}

/// Lists are joined as the flags write them, with one separator for each depth: `[[0, 16], [2, 24]]` is `0:16,2:24`.
fn as_text(value: &toml::Value, separators: &[&str]) -> Result<String> {
    match (value, separators) {
        (toml::Value::String(text), _) => Ok(text.clone()),
        (toml::Value::Array(items), [separator, inner @ ..]) => {
            let items = items.iter().map(|item| as_text(item, inner)).collect::<Result<Vec<_>>>()?;
            Ok(items.join(separator))
        }
        (toml::Value::Array(_) | toml::Value::Table(_), _) => bail!("give a number, text, or a list of pairs"),
        (other, _) => Ok(other.to_string()),
    }
}

/// The flag is parsed alone, so that a bad value is blamed on the file.
fn checked_flag(mode: &Command, flag: &Arg, value: &toml::Value) -> Result<GivenFlag> {
    let (name, text) = (flag.get_id().as_str(), as_text(value, &[",", ":"])?);
    if is_switch(flag) {
        return Ok(GivenFlag::switch(name, values::switch(&text).context("give true or false")?));
    }
    let given = GivenFlag::text(name, text);
    if let Err(error) = mode.clone().no_binary_name(true).try_get_matches_from(given.to_argument())
        && error.kind() != ErrorKind::MissingRequiredArgument
    {
        let message = error.to_string();
        let first_paragraph = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        bail!("{}", first_paragraph.replace("\n ", ""));
    }
    Ok(given)
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const FILE: &str = "Train-Epochs = 1.5\nnesterov = false\nphases = [[0, 16], [1, 24]]\n";

    fn words(text: &str) -> Result<Vec<String>> {
        let arguments = flags(&entries(&parse_table(text)?))?.to_arguments();
        Ok(arguments.into_iter().filter_map(|argument| argument.into_string().ok()).collect())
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
            ("resnet_depth = 50", "CHANGELOG.md"),
            ("seed = 1\nmomentum = 0,9", "line 2"),
            ("momentum = 9", "below 1"),
            ("[train]\nseed = 1", "section [train]"),
            ("precision = 'fp16'\ndtype = 'fp16'", "twice"),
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
