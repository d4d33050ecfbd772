//! Which images another trainer's checkpoint is scored on, and how their classes get labels.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use dawnwatch_core::config::{DataSource, MAX_CLASSES, Origin, Sourced, text};
use dawnwatch_core::run::basis::{Statement, Topic};
use dawnwatch_data::{ClassList, DataSet, FolderRule, Purpose, Request};
use dawnwatch_formats::pytorch::read_plain_pickle;
use dawnwatch_runs::trainers::Description;

use crate::run_directory::labels::check_class_order;
use crate::settings::DataSettings;

/// timm's default output folder is three below its working directory.
const MAX_LEVELS_UP: usize = 5;
const CLASSES_SHOWN: usize = 3;

pub struct Labelling<'a> {
    pub settings: &'a DataSettings,
    pub description: &'a Description,
    pub trainer: &'a str,
    /// The run's folder, unless it is in a bucket.
    pub run_folder: Option<&'a Path>,
    /// The model's own class names, in label order.
    pub own_classes: Option<&'a [String]>,
    /// Whether our trainer gave it those names.
    pub are_classes_ours: bool,
}

pub struct LabelledData {
    pub data: DataSet,
    pub statements: [Statement; 2],
    /// Whether the trainer's last layer may be wider than this data needs.
    pub allows_spare_outputs: bool,
}

pub fn open_data(
    source: &DataSource,
    classes: Option<&ClassList>,
    rule: FolderRule,
    settings: &DataSettings,
) -> Result<DataSet> {
    DataSet::open(&Request {
        source,
        purpose: Purpose::Scoring,
        classes,
        folder_rule: rule,
        class_count: None,
        val_split: None,
        seed: 0,
        memory_bytes: settings.cache_bytes,
    })
}

/// timm's `--class-map`: a name on each line, or a pickled table of names and labels.
fn read_class_map(path: &Path) -> Result<ClassList> {
    let origin = path.display().to_string();
    if path.extension().is_none_or(|extension| extension != "pkl") {
        return ClassList::of_names(text::read(path)?.lines().map(str::trim), origin);
    }
    let table = read_plain_pickle(&std::fs::read(path)?)?;
    let mut names = Vec::new();
    for (name, label) in table.as_object().context("it is not a table")? {
        let label =
            label.as_u64().filter(|&label| label < MAX_CLASSES as u64).context("a label is out of range")? as usize;
        names.resize(names.len().max(label + 1), "");
        if !std::mem::replace(&mut names[label], name).is_empty() {
            bail!("it gives several folders the label {label}");
        }
    }
    ClassList::of_names(names, origin)
}

fn list_in_brief(classes: &[String]) -> String {
    let more = if classes.len() > CLASSES_SHOWN { ", ..." } else { "" };
    format!("{}, in the order {}{more}", classes.len(), classes[..classes.len().min(CLASSES_SHOWN)].join(", "))
}

impl Labelling<'_> {
    /// A relative path was meant for the trainer's working directory, which is most likely above its run.
    fn resolve(&self, recorded: &str) -> Option<PathBuf> {
        let run_folder = self.run_folder.and_then(|folder| folder.canonicalize().ok()).unwrap_or_default();
        let places = run_folder.ancestors().take(MAX_LEVELS_UP).chain([Path::new(".")]);
        places.map(|place| place.join(recorded)).find_map(|path| path.canonicalize().ok())
    }

    fn source(&self) -> Result<Sourced<DataSource>> {
        if let Some(source) = &self.settings.source {
            return Ok(Sourced::flag(source.clone()));
        }
        let recorded = self.description.data.clone();
        let recorded = recorded.context("this trainer's checkpoints do not name their data; give --data_dir")?;
        let path = self.resolve(&recorded.value);
        let path =
            path.with_context(|| format!("the run's data, {}, is not there; give --data_dir", recorded.value))?;
        Ok(recorded.map(|_| DataSource::Path(path)))
    }

    /// The split's folder, if the trainer names one and it is there.
    fn split_in(&self, source: &DataSource) -> DataSource {
        let DataSource::Path(root) = source else { return source.clone() };
        let split = self.description.splits.iter().map(|name| root.join(name)).find(|folder| folder.is_dir());
        DataSource::Path(split.unwrap_or_else(|| root.clone()))
    }

    pub fn open(&self) -> Result<LabelledData> {
        let Sourced { value: source, origin } = self.source()?;
        let opened = self.label(&source);
        let is_recorded = origin != Origin::Flag;
        let (data, classes_origin) = match is_recorded {
            true => opened.context("cannot use the data that the run names (for other data, give --data_dir)")?,
            false => opened?,
        };
        // A part of a data set would get other labels than the whole did, so it must be the one that was trained on.
        let has_training_part = matches!(&source, DataSource::Path(root) if root.join("train").is_dir());
        let classes = Sourced { value: list_in_brief(&data.classes), origin: classes_origin };
        Ok(LabelledData {
            statements: [
                Statement::new(Topic::Data, Sourced { value: &data.description, origin }),
                Statement::new(Topic::Classes, classes),
            ],
            allows_spare_outputs: self.description.keeps_spare_outputs && (is_recorded || has_training_part),
            data,
        })
    }

    /// Labels follow `--classes`; else the model's own names, if the folders have them; else the trainer's way.
    pub fn label(&self, source: &DataSource) -> Result<(DataSet, Origin)> {
        let settings = self.settings;
        let source = &self.split_in(source);
        if let Some(listed) = &settings.classes {
            let data = open_data(source, Some(listed), FolderRule::default(), settings)?;
            if let Some(trained) = self.own_classes.filter(|_| self.are_classes_ours) {
                check_class_order(&data.classes, trained)?;
            }
            return Ok((data, Origin::Flag));
        }
        let rule = self.description.folder_rule.unwrap_or_default();
        if let Some(map) = &self.description.class_map {
            return match self.class_map(&map.value, source) {
                Ok(classes) => {
                    let data = open_data(source, Some(&classes), rule, settings)?;
                    Ok((data, Origin::Recorded(format!("the class map {}", classes.origin))))
                }
                Err(error) => {
                    log::warn!("cannot follow the run's class map, {}: {error:#}", map.value);
                    Ok((open_data(source, None, rule, settings)?, Origin::Assumed))
                }
            };
        }
        let data = open_data(source, None, rule, settings)?;
        if let Some(own_names) = self.own_classes.filter(|names| self.should_match_by_name(names, &data)) {
            let classes = ClassList { names: own_names.to_vec(), origin: "the checkpoint".into() };
            // Shards take long to open, and these would get the same labels again.
            let is_in_order = data.format.numbers_its_classes() && data.classes == own_names;
            let data =
                if is_in_order { data } else { open_data(source, Some(&classes), FolderRule::default(), settings)? };
            return Ok((data, Origin::Recorded("the checkpoint's class names".into())));
        }
        let origin = match self.description.folder_rule {
            _ if data.format.numbers_its_classes() => Origin::Recorded("the data's labels".into()),
            Some(_) => Origin::Recorded(format!("the way {} orders folders", self.trainer)),
            None => Origin::Assumed,
        };
        Ok((data, origin))
    }

    fn class_map(&self, recorded: &str, split: &DataSource) -> Result<ClassList> {
        let in_split = match split {
            DataSource::Path(folder) => Some(folder.join(recorded)).filter(|path| path.is_file()),
            _ => None,
        };
        read_class_map(&self.resolve(recorded).or(in_split).context("it is not there")?)
    }

    fn should_match_by_name(&self, own_names: &[String], data: &DataSet) -> bool {
        // Our export of another trainer's model may have only numbers for names, or Hugging Face's `LABEL_0`.
        let is_number = |(label, name): (usize, &String)| name.trim_start_matches("LABEL_") == label.to_string();
        let are_numbers = own_names.iter().enumerate().all(is_number);
        let lower_names: HashSet<_> = own_names.iter().map(|name| name.to_lowercase()).collect();
        let is_any_a_folder = data.classes.iter().any(|folder| lower_names.contains(&folder.to_lowercase()));
        data.format.has_class_names() && ((self.are_classes_ours && !are_numbers) || is_any_a_folder)
    }
}
