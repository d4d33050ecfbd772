//! The value of `--checkpoint_pattern`.

use std::str::FromStr;

use regex::Regex;

/// No pattern reaches further down into the model directory than this many folders.
const MAX_DEPTH: usize = 4;

/// A regular expression that a checkpoint's whole path within the model directory must match.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl Pattern {
    pub fn regex(&self) -> &Regex {
        &self.0
    }

    /// How many folders deep it can match.
    pub fn depth(&self) -> usize {
        let text = self.0.as_str().replace("[^/]", "");
        let slashes = text.matches('/').count();
        let may_repeat_folders = [".*", ".+", ")*", ")+", "){"].iter().any(|repetition| text.contains(repetition));
        if slashes > 0 && may_repeat_folders { MAX_DEPTH } else { slashes.min(MAX_DEPTH) }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unanchored = Regex::new(text).map_err(|error| error.to_string())?;
        if !unanchored.capture_names().flatten().any(|name| ["step", "epoch", "epoch0"].contains(&name)) {
            return Err(r"it needs a group named step, epoch or epoch0, as in 'net_(?<step>\d+)\.pt'".into());
        }
        Regex::new(&format!("^(?:{text})$")).map(Self).map_err(|error| error.to_string())
    }
}
