//! The value of `--eval_command`.

use std::fmt;
use std::str::FromStr;

/// A program and its arguments, which may hold placeholders such as `{checkpoint}`. No shell ever sees them.
#[derive(Clone, Debug)]
pub struct EvalCommand {
    /// Never empty.
    words: Vec<String>,
}

impl EvalCommand {
    pub fn program(&self) -> &str {
        &self.words[0]
    }

    pub fn has_placeholder(&self, name: &str) -> bool {
        let placeholder = format!("{{{name}}}");
        self.words.iter().any(|word| word.contains(&placeholder))
    }

    /// Unless it places the checkpoint itself, that and the size are appended.
    pub fn takes_size(&self) -> bool {
        self.has_placeholder("image_size") || !self.has_placeholder("checkpoint")
    }

    /// `values` gives each placeholder's name and value.
    pub fn arguments(&self, values: &[(&str, String)]) -> Vec<String> {
        self.words[1..].iter().map(|word| fill(word, values)).collect()
    }
}

/// Works in one pass, so that a path that looks like a placeholder stays as it is.
fn fill(word: &str, values: &[(&str, String)]) -> String {
    let mut pieces = word.split('{');
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let known = values.iter().find_map(|(name, value)| Some((value, piece.strip_prefix(name)?.strip_prefix('}')?)));
        match known {
            Some((value, rest)) => filled.extend([value, rest]),
            None => filled.extend(["{", piece]),
        }
    }
    filled
}

impl FromStr for EvalCommand {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match shlex::split(text) {
            Some(words) if !words.is_empty() => Ok(Self { words }),
            _ => Err("give a program and its arguments, with all quotes closed"),
        }
    }
}

impl fmt::Display for EvalCommand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.words.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filled_in_path_is_not_filled_in_again() {
        let values = [("checkpoint", "/{step}".to_owned()), ("step", "7".to_owned())];
        assert_eq!(fill("--in={checkpoint},{step},{other}", &values), "--in=/{step},7,{other}");
    }
}
