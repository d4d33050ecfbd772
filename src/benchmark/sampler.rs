//! Sampling the memory and CPU use of a process and its descendants.

use std::collections::BTreeSet;

use anyhow::Result;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::summary::ProcessInfo;

/// Finding descendants reads every process of the machine, which is too costly to do at each sample.
const SAMPLES_PER_SEARCH: u32 = 8;
const MAX_GENERATIONS: usize = 8;

pub struct Sampler {
    system: System,
    /// The process and its descendants.
    pids: BTreeSet<Pid>,
    samples: u32,
}

impl Sampler {
    pub fn new(process_id: u32) -> Result<Self> {
        Ok(Self { system: System::new()?, pids: [Pid::from_u32(process_id)].into(), samples: 0 })
    }

    pub fn sample(&mut self, peaks: &mut ProcessInfo) {
        if self.samples % SAMPLES_PER_SEARCH == 1 {
            self.find_descendants();
        }
        self.samples += 1;
        let pids = Vec::from_iter(self.pids.iter().copied());
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory().with_cpu();
        self.system.refresh_processes_specifics(ProcessesToUpdate::Some(&pids), true, wanted);

        let mut sample = ProcessInfo::default();
        for process in pids.iter().filter_map(|&pid| self.system.process(pid)) {
            sample.max_rss += process.memory();
            sample.max_vms += process.virtual_memory();
            sample.max_cpu_percent += process.cpu_usage();
        }
        peaks.add_sample(sample);
    }

    fn find_descendants(&mut self) {
        let Ok(mut all) = System::new() else { return };
        all.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
        let is_ours = |&pid: &Pid| {
            let ancestors = std::iter::successors(Some(pid), |&pid| all.process(pid)?.parent());
            ancestors.take(MAX_GENERATIONS).any(|ancestor| self.pids.contains(&ancestor))
        };
        self.pids = all.processes().keys().copied().filter(is_ours).collect();
    }
}
