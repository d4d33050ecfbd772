//! What the log says of a script, each thing once however many epochs repeat it.

use std::collections::HashSet;

pub const USE_RUN: &str = "To name the model and the images yourself, use dawnwatch.Run in the script";

#[derive(Default)]
pub struct Notices {
    said: HashSet<String>,
}

impl Notices {
    pub fn warn_once(&mut self, text: String) {
        if !self.said.contains(&text) {
            log::warn!("{text}");
            self.said.insert(text);
        }
    }

    pub fn no_row(&mut self, cause: &str) {
        self.warn_once(format!("a validation pass gets no row, because {cause}. {USE_RUN}"));
    }

    /// No failure of ours may reach the script.
    pub fn report<T>(&mut self, outcome: anyhow::Result<T>) -> Option<T> {
        outcome
            .inspect_err(|error| self.warn_once(format!("{error:#}. The script goes on, but rows may be missing")))
            .ok()
    }
}
