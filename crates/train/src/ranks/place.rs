//! This process's place among the ranks of a job.

use dawnwatch_core::config::{GpuSharing, Share};

#[derive(Clone, Copy, Debug)]
pub struct Ranks {
    pub job: Share,
    /// Among the ranks on this host.
    pub host: Share,
    pub gpus: GpuSharing,
    /// How many ranks on this host, including this one, are bound to the same set of cores.
    pub sharing_cores: usize,
}

impl Ranks {
    pub const ALONE: Self = Self { job: Share::WHOLE, host: Share::WHOLE, gpus: GpuSharing::ALONE, sharing_cores: 1 };

    pub fn are_several(self) -> bool {
        self.job.count > 1
    }

    /// This rank's part of the cores, if it has to share them.
    pub fn threads(self) -> Option<usize> {
        if self.sharing_cores <= 1 {
            return None;
        }
        let cores = std::thread::available_parallelism().ok()?;
        Some((cores.get() / self.sharing_cores).max(1))
    }

    /// The one rank that touches the model directory.
    pub fn is_leader(self) -> bool {
        self.job.index == 0
    }
}
