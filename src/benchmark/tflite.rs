//! Scoring a TFLite file with LiteRT, through `--eval_command`.

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::Unsupported;
use tempfile::TempPath;

const SCORER: &str = include_str!("../../scripts/litert_scorer.py");

pub struct LiteRt<'a> {
    python: &'a Path,
    script: TempPath,
}

impl<'a> LiteRt<'a> {
    pub fn find(python: &'a Path) -> Result<Self> {
        let mut script =
            tempfile::Builder::new().suffix(".py").tempfile().context("cannot make a temporary file; set TMPDIR")?;
        script.write_all(SCORER.as_bytes())?;
        let mut probe = Command::new(python);
        probe.args(["-c", "import numpy, ai_edge_litert.interpreter"]).stdin(Stdio::null());
        ensure!(
            probe.output().is_ok_and(|output| output.status.success()),
            Unsupported(format!(
                "LiteRT is missing: run `{} -m pip install ai-edge-litert`, or give --python one that has it",
                python.display()
            ))
        );
        Ok(Self { python, script: script.into_temp_path() })
    }

    /// The value of `--eval_command`. The scorer gets its images from this program, run with `input_arguments`.
    pub fn command(&self, input_arguments: &[OsString]) -> Result<String> {
        // Run as a script, its folder would come first on Python's path, and every user can write to that folder.
        let run = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')";
        let start: [OsString; 6] = [
            self.python.into(),
            "-c".into(),
            run.into(),
            (*self.script).into(),
            "{checkpoint}".into(),
            std::env::current_exe()?.into(),
        ];
        let words: Option<Vec<&str>> = start.iter().chain(input_arguments).map(|word| word.to_str()).collect();
        let words = words.context("a path is not valid Unicode; rename it")?;
        Ok(shlex::try_join(words)?)
    }
}
