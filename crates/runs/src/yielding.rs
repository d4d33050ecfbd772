//! The flags for one run of a sweep. One that was given for another run gives way to what this one records.

use std::path::Path;

use dawnwatch_core::config::{DataSource, Origin, Sourced};
use dawnwatch_core::run::basis::Topic;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_models::checkpoint::Kind;
use dawnwatch_storage::is_url;

use crate::evidence::images::locate;
use crate::evidence::records::Records;
use crate::evidence::stored::StoredScores;
use crate::flags::Flags;
use crate::trainers::hugging_face::are_placeholders;
use crate::trainers::interface::{Epoch, Facts};
use crate::trainers::unsupported::Setting;

/// The flags that are left, and the names of those that have gone.
struct Narrowing {
    flags: Flags,
    unused: Vec<&'static str>,
}

impl Narrowing {
    fn drop<T>(&mut self, name: &'static str, flag: impl FnOnce(&mut Flags) -> &mut Option<T>) {
        if flag(&mut self.flags).take().is_some() {
            self.unused.push(name);
        }
    }

    fn drop_size(&mut self) {
        let is_given = self.flags.image_size.take().is_some();
        self.drop(if is_given { "--image_size" } else { "--phases" }, |flags| &mut flags.schedule.phases);
    }

    fn drop_data(&mut self) {
        self.drop("--data_dir", |flags| &mut flags.data.source);
        self.drop("--data_dir_small", |flags| &mut flags.data.small_copies);
        self.drop("--num_label_classes", |flags| &mut flags.data.class_count);
        self.flags.data.is_all_validation = false;
    }

    fn finish(self) -> Flags {
        if !self.unused.is_empty() {
            let unused = self.unused.join(", ");
            log::info!("this run's own records come before {unused}. To override them, name the run alone");
        }
        self.flags
    }
}

pub fn for_own_run(flags: &Flags, run: &RunFile) -> Flags {
    let flags = Flags { pattern: None, superseded_by_run_json: Vec::new(), ..flags.clone() };
    let mut narrowing = Narrowing { flags, unused: Vec::new() };
    // A named evaluation is there to differ from the trainer's.
    if !narrowing.flags.is_named() {
        narrowing.drop_size();
        narrowing.drop("--classes", |flags| &mut flags.data.classes);
        if !matches!(&run.config.data.source, DataSource::Path(path) if !path.exists() && !is_url(path)) {
            narrowing.drop_data();
        }
    }
    narrowing.finish()
}

/// `records` and `facts` are those of one checkpoint. `folder` is the run's, unless it is in a bucket.
pub fn for_other_run(
    flags: &Flags,
    records: &Records,
    facts: &Facts,
    stored: &StoredScores,
    folder: Option<&Path>,
) -> Flags {
    let Records { run, sidecar, .. } = records;
    let mut narrowing = Narrowing { flags: flags.clone(), unused: Vec::new() };
    // A flag that the run's rows were scored with is meant for it.
    let is_open =
        |topic| stored.own.as_ref().is_none_or(|rows| flags.rescore || rows.origin(topic) != Some(&Origin::Flag));
    let is_followed = |setting| !run.unsupported.0.iter().any(|obstacle| obstacle.settings.contains(&setting));
    let yields = |topic, setting| is_open(topic) && is_followed(setting) && !flags.is_named();

    let names_network = run.recipe.is_some() || run.architecture.is_some() || sidecar.recipe.is_some();
    let holds_network = run.is_described || !matches!(records.kind, Kind::Tensors);
    if (names_network || holds_network) && is_open(Topic::Network) {
        narrowing.drop("--network", |flags| &mut flags.network);
    }
    if records.validated_weights.is_some() && yields(Topic::Weights, Setting::Weights) {
        narrowing.drop("--weights", |flags| &mut flags.weight_set);
    }

    let is_prepared = run.validation_set.is_some();
    let recorded = |origin: Option<Origin>, topic, setting| {
        let by_sidecar = sidecar.preprocessing.is_some() && !sidecar.unstated.contains(&topic);
        // A network from a library tells its defaults once it is built.
        let by_trainer = origin.is_some_and(|origin| origin != Origin::Assumed || run.recipe.is_some());
        (is_prepared || by_sidecar || by_trainer) && yields(topic, setting) && !flags.preprocessing.ignore_saved
    };
    fn origin<T>(part: &Option<Sourced<T>>) -> Option<Origin> {
        part.as_ref().map(|part| part.origin.clone())
    }
    if recorded(origin(&run.transform.size), Topic::Size, Setting::Size) {
        narrowing.drop_size();
    }
    if recorded(origin(&run.transform.framing), Topic::Crop, Setting::Crop) {
        narrowing.drop("--crop_pct", |flags| &mut flags.preprocessing.crop_pct);
    }
    if recorded(origin(&run.transform.interpolation), Topic::Interpolation, Setting::Interpolation) {
        narrowing.drop("--interpolation", |flags| &mut flags.preprocessing.interpolation);
    }
    if recorded(origin(&run.transform.normalization), Topic::Normalization, Setting::Normalization) {
        narrowing.drop("--mean", |flags| &mut flags.preprocessing.mean);
        narrowing.drop("--std", |flags| &mut flags.preprocessing.std);
    }

    // Lightning's `data_dir` may be a folder that the script divides.
    let data = run.data.as_ref().filter(|_| run.folder_rule.is_some());
    let has_data = is_prepared || data.is_some_and(|path| locate(folder, &path.value).is_some());
    if has_data && is_open(Topic::Data) && !flags.is_named() {
        narrowing.drop_data();
    }
    let names = run.classes.as_ref().or(sidecar.classes.as_ref()).filter(|names| !are_placeholders(names));
    if (has_data || names.is_some() || run.class_map.is_some()) && yields(Topic::Classes, Setting::Classes) {
        narrowing.drop("--classes", |flags| &mut flags.data.classes);
    }

    if matches!(facts.epoch, Some(Epoch::Done(_) | Epoch::Unfinished)) && is_open(Topic::Epochs) {
        narrowing.drop("--steps_per_epoch", |flags| &mut flags.schedule.steps_per_epoch);
        narrowing.drop("--num_train_images", |flags| &mut flags.schedule.train_images);
        narrowing.drop("--recipe", |flags| &mut flags.schedule.recipe);
    }
    if run.planned_epochs.is_some() || run.marks_its_end || run.is_described {
        narrowing.drop("--train_epochs", |flags| &mut flags.schedule.epochs);
        narrowing.drop("--train_steps", |flags| &mut flags.schedule.last_step);
    }
    if records.ignores_stop() && std::mem::take(&mut narrowing.flags.stops_at_target) {
        log::warn!("--stop_at_target cannot stop this run, because its trainer does not look for STOP");
    }
    // No one time is the start of several runs.
    if is_open(Topic::Clock) {
        narrowing.drop("--start_time", |flags| &mut flags.start_time);
    }
    narrowing.finish()
}
