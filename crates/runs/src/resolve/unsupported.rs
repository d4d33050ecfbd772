//! Refusing a run that records what we cannot follow.

use anyhow::{Result, bail};

use super::inputs::Inputs;
use crate::flags::Flags;
use crate::trainers::unsupported::{Obstacle, Setting};

/// The flags that are still needed to set this, or `None` if it does not matter.
fn missing_flags(setting: Setting, flags: &Flags) -> Option<&'static str> {
    let (given, schedule) = (&flags.preprocessing, &flags.schedule);
    let is_unread = given.ignore_saved;
    let (is_settled, names) = match setting {
        Setting::Size => {
            let has_phases = schedule.phases.is_some() || schedule.recipe.is_some();
            (is_unread || flags.image_size.is_some() || has_phases, "--image_size")
        }
        // A command is told the size, and sees to the rest itself.
        _ if flags.has_command() => return None,
        Setting::Crop => (is_unread || given.crop_pct.is_some(), "--crop_pct"),
        Setting::Interpolation => (is_unread || given.interpolation.is_some(), "--interpolation"),
        Setting::Normalization => (is_unread || given.mean.and(given.std).is_some(), "--mean and --std"),
        Setting::Classes => (flags.data.classes.is_some(), "--classes"),
        Setting::Weights => (flags.weight_set.is_some(), "--weights raw"),
        Setting::Tta => (flags.tta.is_some() || !flags.purpose.needs_images(), "--tta none"),
    };
    (!is_settled).then_some(names)
}

/// It comes first, since nothing else is worth fetching for such a run.
pub fn refuse(inputs: &Inputs) -> Result<()> {
    let Inputs { flags, records, evidence, .. } = *inputs;
    if flags.stops_at_target && records.ignores_stop() && evidence.directory().is_some() {
        bail!(
            "--stop_at_target would do nothing, because {} does not look for STOP. Leave the flag out, or start the \
             training with: dawnwatch run --target ... --stop_at_target COMMAND",
            if records.trainer.ignores_stop() { records.trainer.name() } else { "this run's script" }
        );
    }
    for Obstacle { cause, settings } in &inputs.records.run.unsupported.0 {
        let missing: Vec<_> = settings.iter().filter_map(|&setting| missing_flags(setting, flags)).collect();
        if !missing.is_empty() {
            bail!("cannot follow {cause}. To score it all the same, give {}", missing.join(", "));
        }
        if settings.is_empty() && !flags.has_command() {
            bail!("cannot follow {cause}. Start the training with `dawnwatch run`, or give --eval_command");
        }
    }
    Ok(())
}
