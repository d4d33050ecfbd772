//! One trial's folder in `--output_dir`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use dawnwatch_storage::Storage;

const LOG: &str = "perfzero.log";

pub struct TrialFolder<'a> {
    pub path: PathBuf,
    output: &'a dyn Storage,
    log_name: String,
}

impl<'a> TrialFolder<'a> {
    pub fn new(output: &'a dyn Storage, output_dir: &Path, execution_id: &str) -> Self {
        Self { path: output_dir.join(execution_id), output, log_name: format!("{execution_id}/{LOG}") }
    }

    pub fn log(&self, line: &str) -> Result<()> {
        self.output.append(&self.log_name, format!("{line}\n").as_bytes())
    }
}
