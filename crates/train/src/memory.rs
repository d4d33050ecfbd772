//! Refusing a batch that cannot fit, rather than being killed for it hours into a run.

use std::fs::read_to_string;

use anyhow::{Result, bail};
use dawnwatch_core::config::{RunConfig, Unsupported};
use dawnwatch_models::builtin::Architecture;

use super::ranks::Ranks;

/// The machine's memory or the container's, where the system says.
fn installed_bytes() -> Option<u64> {
    let meminfo = read_to_string("/proc/meminfo").ok()?;
    let kibibytes: u64 = meminfo.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    let container = read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    Some(container.unwrap_or(u64::MAX).min(kibibytes << 10))
}

pub fn check(config: &RunConfig, ranks: Ranks) -> Result<()> {
    let size = config.phases.within(config.total_steps).iter().map(|phase| phase.size).max().unwrap_or(1);
    let image_bytes = Architecture::of(&config.model, config.data.classes).training_bytes(1, size);
    // This host's ranks hold only their share of the batch.
    let per_image = (image_bytes * ranks.host.count as u64).div_ceil(ranks.job.count as u64);
    let needed = per_image.saturating_mul(config.batch_size as u64);
    let Some(installed) = installed_bytes() else { return Ok(()) };
    if needed > installed {
        // The largest power of two that fills at most half the memory.
        let suggested_batch = 1u64 << (installed / 2 / per_image).max(2).ilog2();
        bail!(Unsupported(format!(
            "a batch of {} at {size} pixels needs about {:.0} GB for {}, and there are {:.0} GB; use \
             --train_batch_size {suggested_batch} or smaller --phases",
            config.batch_size,
            needed as f64 / 1e9,
            config.model,
            installed as f64 / 1e9,
        )));
    }
    Ok(())
}
