//! Which images are scored, and how their classes get labels.

use std::collections::HashSet;

use anyhow::{Context, anyhow, bail};
use dawnwatch_core::config::{DataSource, Origin, Sourced};
use dawnwatch_core::progress::counted;
use dawnwatch_core::run::basis::{Statement, Topic};
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_data::{ClassList, FolderRule, Format};
use dawnwatch_metrics::USUAL_THRESHOLD;

use super::inputs::{Inputs, Need, Unresolved};
use super::schedule::Schedule;
use super::spec::DataSpec;
use crate::evidence::images::{DataPlace, DataRequest, ImageFacts};
use crate::flags::{Purpose, check_class_order};
use crate::trainers::hugging_face::are_placeholders;

const CLASSES_SHOWN: usize = 3;

pub fn resolve(inputs: &Inputs, schedule: Option<&Schedule>) -> Result<(DataSpec, Vec<Statement>), Unresolved> {
    let flags = inputs.flags;
    let spec = match (flags.purpose, inputs.own_run()) {
        (Purpose::Weights | Purpose::Export, _) => DataSpec::Unused,
        (Purpose::Command, run) => {
            DataSpec::ForCommand(flags.data.source.as_ref().or(run.map(|run| &run.config.data.source)).cloned())
        }
        (Purpose::Scoring, Some(run)) => {
            DataSpec::OfOwnRun { run: Box::new(run.clone()), uses_small_copies: flags.image_size.is_none() }
        }
        (Purpose::Scoring, None) => {
            return match inputs.validation_set() {
                Some(set) => Ok(of_trainers_set(inputs, set)?),
                None => of_another_trainer(inputs, schedule),
            };
        }
    };
    Ok((spec, Vec::new()))
}

fn has_single_label_rows(inputs: &Inputs) -> bool {
    inputs.precedent().is_some_and(|rows| rows.problem.is_single_label())
}

/// If the trainer's records make the run multi-label, even where each validation image has one class.
pub fn threshold(inputs: &Inputs) -> Option<f64> {
    let records = inputs.records;
    // Mixup gives a single-label model floats for targets too, but such a run has class folders or logs its accuracy.
    let is_in_a_table = inputs.evidence.images.as_ref().is_some_and(|it| matches!(it.format, Format::Labelled { .. }));
    let has_multi_label_rows = inputs.precedent().is_some() && !has_single_label_rows(inputs);
    let is_by_its_config = records.sidecar.is_called_multi_label && is_in_a_table && records.accuracy.is_none();
    let threshold = records.run.threshold.or((is_by_its_config || has_multi_label_rows).then_some(USUAL_THRESHOLD));
    threshold.filter(|threshold| 0.0 < *threshold && *threshold < 1.0 && !has_single_label_rows(inputs))
}

fn of_trainers_set(inputs: &Inputs, set: &ValidationSet) -> anyhow::Result<(DataSpec, Vec<Statement>)> {
    let Inputs { flags, records, .. } = *inputs;
    let (given, schedule) = (&flags.preprocessing, &flags.schedule);
    let has_other_size = flags.image_size.is_some_and(|size| Some(size) != records.own_size);
    let preparing = [
        (has_other_size || schedule.phases.is_some() && flags.image_size.is_none(), "--image_size or --phases"),
        (given.crop_pct.is_some(), "--crop_pct"),
        (given.interpolation.is_some(), "--interpolation"),
        (given.mean.or(given.std).is_some(), "--mean or --std"),
        (given.ignore_saved, "--ignore_saved_preprocessing"),
        (flags.data.small_copies.is_some(), "--data_dir_small"),
    ];
    if let Some((_, flag)) = preparing.into_iter().find(|(is_given, _)| *is_given) {
        bail!("this run's images are prepared already, by its trainer. Leave out {flag}, or give --data_dir too");
    }
    let mut classes = inputs.own_classes().unwrap_or_default();
    if let Some(listed) = &flags.data.classes {
        check_class_order(&listed.names, classes)?;
        classes = &listed.names;
    }
    let spec = DataSpec::TrainersSet {
        set: set.clone(),
        classes: classes.to_vec(),
        takes_logits: inputs.takes_trainers_logits(),
    };
    let data = Sourced::recorded(counted(set.images, "image"), "the trainer's own validation");
    Ok((spec, vec![Statement::new(Topic::Data, data)]))
}

fn of_another_trainer(inputs: &Inputs, schedule: Option<&Schedule>) -> Result<(DataSpec, Vec<Statement>), Unresolved> {
    let (settings, run) = (&inputs.flags.data, &inputs.records.run);
    if let Some(folder) = &settings.snapshots {
        let folder = folder.display();
        return Err(
            anyhow!("{folder} is a snapshot, which serves only the runs that made it; give --data_dir images").into()
        );
    }
    let given = settings.source.clone().map(|source| Sourced::flag(DataPlace::Given(source)));
    let Sourced { value: place, origin } = given
        .or(run.data.clone().map(|path| path.map(DataPlace::Recorded)))
        .context("this trainer's checkpoints do not name their data; give --data_dir")?;
    let is_listed = settings.classes.is_some();
    let mut request = DataRequest {
        place,
        splits: run.splits.clone(),
        classes: settings.classes.clone(),
        class_map: run.class_map.clone().filter(|_| !is_listed),
        folder_rule: run.folder_rule.unwrap_or(if run.run_id.is_some() {
            FolderRule::Dawnwatch
        } else {
            FolderRule::Unknown
        }),
        may_split_labels: inputs.records.run_id().is_none() && !has_single_label_rows(inputs),
    };
    let images = inputs.evidence.images.as_ref().ok_or_else(|| Need::Images(request.clone()))?;
    let classes = labels(inputs, images, &mut request)?;

    // A part of a data set would get other labels than the whole did, so it must be the one that was trained on.
    let is_trained_on = origin != Origin::Flag || images.has_training_part;
    let had_spare_outputs = inputs.stored.own.as_ref().is_some_and(|rows| rows.outputs > classes.value.len());
    let small_copies = settings.small_copies.clone().zip(schedule.and_then(Schedule::small_copies_up_to));
    let spec = DataSpec::Images {
        small_copies: small_copies.map(|(path, up_to)| {
            Box::new((DataRequest { place: DataPlace::Given(DataSource::Path(path)), ..request.clone() }, up_to))
        }),
        request,
        // The trainer's accuracy also speaks for the width of the last layer.
        allows_spare_outputs: (run.keeps_spare_outputs && is_trained_on)
            || had_spare_outputs
            || inputs.evidence.matched.is_some(),
    };
    let data = Statement::new(Topic::Data, Sourced { value: &images.description, origin });
    Ok((spec, vec![data, Statement::new(Topic::Classes, classes.map(in_brief))]))
}

/// Labels follow `--classes`; else the run's class map; else the model's own names, if the data has them; else the data
/// or the trainer's way with folders. `request` is changed if the images must be opened again for that.
fn labels<'a>(
    inputs: &Inputs<'a>,
    images: &'a ImageFacts,
    request: &mut DataRequest,
) -> anyhow::Result<Sourced<&'a [String]>> {
    let records = inputs.records;
    let are_names_ours = records.run_id().is_some();
    let as_opened = &images.classes[..];
    if request.classes.is_some() {
        check_class_order(as_opened, inputs.own_classes().filter(|_| are_names_ours).unwrap_or_default())?;
        return Ok(Sourced::flag(as_opened));
    }
    if request.class_map.is_some() {
        return Ok(match &images.class_map {
            Some(place) => Sourced::recorded(as_opened, &format!("the class map {place}")),
            None => Sourced::assumed(as_opened),
        });
    }
    let is_matched_by_name = |names: &&[String]| {
        let lower: HashSet<_> = names.iter().map(|name| name.to_lowercase()).collect();
        let is_any_in_the_data = as_opened.iter().any(|class| lower.contains(&class.to_lowercase()));
        // Our export of another trainer's model may have no real names.
        images.format.has_class_names() && ((are_names_ours && !are_placeholders(names)) || is_any_in_the_data)
    };
    // Scripts often keep shorter names to show, as in `plane` for the folder `airplane`.
    let only_renames = |names: &&[String]| {
        let folders: HashSet<_> = as_opened.iter().map(|class| class.to_lowercase()).collect();
        let pairs = || names.iter().zip(as_opened).map(|(name, class)| (name.to_lowercase(), class.to_lowercase()));
        let is_each_in_place = pairs().all(|(name, class)| name == class || !folders.contains(&name));
        !are_names_ours
            && names.len() == as_opened.len()
            && is_each_in_place
            && pairs().any(|(name, class)| name != class)
    };
    if let Some(names) = inputs.own_classes().filter(is_matched_by_name).filter(|names| !only_renames(names)) {
        // Shards take long to open, and these would get the same labels again.
        if !(images.format.numbers_its_classes() && as_opened == names) {
            request.classes = Some(ClassList { names: names.to_vec(), origin: "the checkpoint".into() });
        }
        return Ok(Sourced::recorded(names, "the checkpoint's class names"));
    }
    Ok(match records.run.folder_rule {
        _ if images.format.numbers_its_classes() => Sourced::recorded(as_opened, "the data's labels"),
        Some(_) => Sourced::recorded(as_opened, &format!("the way {} orders folders", records.trainer.name())),
        None => Sourced::assumed(as_opened),
    })
}

fn in_brief(classes: &[String]) -> String {
    let more = if classes.len() > CLASSES_SHOWN { ", ..." } else { "" };
    format!("{}, in the order {}{more}", classes.len(), classes[..classes.len().min(CLASSES_SHOWN)].join(", "))
}
