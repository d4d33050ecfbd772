//! The snapshots that a command has made. A process sends its images once, however many models it trains.

use std::collections::HashMap;

use crate::joining::Pass;
use crate::notices::Notices;

/// By [`Pass::inputs`].
#[derive(Default)]
pub struct Snapshots(HashMap<u64, Result<String, String>>);

impl Snapshots {
    /// Gives the pass the snapshot of its inputs, if it or an earlier one has made that.
    pub fn complete(&mut self, mut pass: Pass, notices: &mut Notices) -> Pass {
        if let Some(made) = pass.snapshot.take() {
            if let Err(cause) = &made {
                notices.warn_once(format!("there is no snapshot, which only scoring again later needs: {cause}"));
            }
            self.0.insert(pass.inputs, made);
        }
        Pass { snapshot: self.0.get(&pass.inputs).cloned(), ..pass }
    }
}
