//! The settings on a command line, in the forms of argparse, click, Hydra and `env`.

use std::path::Path;

use super::kinds;
use super::record::Hyperparameters;

/// Larger files are data, which is told apart by its path.
const MAX_HASHED_BYTES: u64 = 1 << 20;

fn option_name(word: &str) -> Option<&str> {
    word.strip_prefix("--").or(word.strip_prefix('-')).filter(|_| word.parse::<f64>().is_err())
}

fn assignment(word: &str) -> Option<(&str, &str)> {
    let (key, value) = word.trim_start_matches(['-', '+', '~']).split_once('=')?;
    (!key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))).then_some((key, value))
}

fn is_script(word: &str) -> bool {
    [".py", ".sh", ".ipynb"].iter().any(|end| word.ends_with(end))
}

fn small_file(path: &str) -> Option<Vec<u8>> {
    let is_small = std::fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() <= MAX_HASHED_BYTES);
    is_small.then(|| std::fs::read(path).ok()).flatten()
}

/// Each option with its values. Other words come as `arg1` and so on, or as `script`.
fn settings(words: &[String]) -> Vec<(String, Vec<&str>)> {
    let mut found: Vec<(String, Vec<&str>)> = Vec::new();
    let (mut takes_values, mut others) = (false, 0);
    for word in words.iter().skip(1).filter(|word| *word != "--") {
        let has_script = found.iter().any(|(key, _)| key == "script");
        let open = found.last_mut().filter(|_| takes_values && (has_script || !is_script(word)));
        // A secret may look like anything.
        let open = open.filter(|(key, values)| {
            let is_secrets_value = values.is_empty() && !word.starts_with("--") && kinds::is_secret(key, word);
            is_secrets_value || (option_name(word).is_none() && assignment(word).is_none())
        });
        if let Some((_, values)) = open {
            values.push(word);
            continue;
        }
        takes_values = assignment(word).is_none() && option_name(word).is_some();
        found.push(match (assignment(word), option_name(word)) {
            (Some((key, value)), _) => (key.replace('-', "_"), vec![value]),
            (None, Some(name)) => (name.replace('-', "_"), Vec::new()),
            (None, None) if !has_script && is_script(word) => ("script".to_owned(), vec![word]),
            (None, None) => {
                others += 1;
                (format!("arg{others}"), vec![word])
            }
        });
    }
    found
}

/// yacs takes `--opts KEY VALUE KEY VALUE`.
fn in_pairs((key, values): (String, Vec<&str>)) -> Vec<(String, Vec<&str>)> {
    let has_pairs = ["opts", "options", "set"].contains(&&*key) && !values.is_empty() && values.len().is_multiple_of(2);
    if has_pairs {
        values.chunks(2).map(|pair| (pair[0].to_owned(), vec![pair[1]])).collect()
    } else {
        vec![(key, values)]
    }
}

impl Hyperparameters {
    /// A script or a file of settings counts by its content, since it may be edited between two runs.
    pub fn of_command(words: &[String]) -> Self {
        let mut all = Self::default();
        all.hide("script", b"");
        let words = match words {
            [shell, flag, line] if shell.ends_with("sh") && flag.starts_with('-') && flag.ends_with('c') => {
                &Vec::from_iter(line.split_whitespace().map(|word| word.trim_matches(['"', '\'']).to_owned()))
            }
            words => words,
        };
        for (key, values) in settings(words).into_iter().flat_map(in_pairs) {
            let is_number = |value: &str| value.parse::<f64>().is_ok();
            let fraction = |value: &str| value.parse().ok().filter(|_| value.parse::<i128>().is_err());
            let texts = values.iter().map(|&value| fraction(value).map_or(value.to_owned(), kinds::short_number));
            let text = if values.is_empty() { "true".to_owned() } else { Vec::from_iter(texts).join(",") };
            let is_path = values.iter().any(|value| !is_number(value) && Path::new(value).exists());
            if kinds::is_hub_model(&key, &text) && !text.split('/').take(1).any(|owner| Path::new(owner).exists()) {
                all.shown.insert(key, text);
                continue;
            }
            all.add(&key, &text, is_path);
            let is_settings =
                is_script(&text) || [".yaml", ".yml", ".json", ".toml"].iter().any(|it| text.ends_with(it));
            if is_settings
                && all.hidden.contains_key(&key)
                && let Some(content) = small_file(&text)
            {
                all.add_file(&key, &content);
            }
        }
        all
    }

    /// Two files may differ only in a line such as `seed: 2`.
    fn add_file(&mut self, key: &str, content: &[u8]) {
        let mut rest = String::new();
        for line in String::from_utf8_lossy(content).lines() {
            let bare = |text: &str| text.trim_matches([' ', '\t', '"', '\'', ',']).to_owned();
            let setting = line.split_once([':', '=']).map(|(name, value)| (bare(name), bare(value)));
            match setting.filter(|(name, value)| kinds::of(name, value) == kinds::Kind::Seed) {
                Some((name, value)) => drop(self.seeds.entry(name).or_insert(value)),
                None => rest.extend([line, "\n"]),
            }
        }
        self.hide(key, rest.as_bytes());
    }
}
