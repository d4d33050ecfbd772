//! Finding the images that a run was trained on, from where its validation images are.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::config::DataSource;
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_data::{ClassList, DataSet, FolderRule, Purpose, Request, Role, SharedImages};
use dawnwatch_storage::is_url;

use crate::evidence::{Evidence, Subject};
use crate::flags::Flags;

/// Of a format that is read whole. The rest goes to a temporary file.
const MEMORY_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct TrainingPlace {
    source: DataSource,
    way: Way,
}

#[derive(Clone)]
enum Way {
    OwnRun(Box<RunFile>),
    /// The source has both parts.
    Split(FolderRule),
    /// The source is the validation part. The trainer may have named the other.
    Beside(FolderRule, Option<String>),
}

fn folder_beside(validation: &Path, name: Option<&str>) -> Result<PathBuf> {
    let validation = std::path::absolute(validation)?;
    let parent = validation.parent().context("nothing is beside the validation images")?;
    let folders = fs::read_dir(parent)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir());
    let called_so = Vec::from_iter(folders.filter(|folder| Role::of_part(folder) == Some(Role::Training)));
    match (name.map(|name| parent.join(name)), &called_so[..]) {
        (Some(named), _) if named.is_dir() => Ok(named),
        (None, [only]) if Role::of_folder(&validation).is_some_and(|role| role != Role::Training) => Ok(only.clone()),
        (None, [_, _, ..]) => bail!("several folders in {} are called so", parent.display()),
        _ => bail!("none are beside {}", validation.display()),
    }
}

impl TrainingPlace {
    /// `None` if the validation images are not read from a data set.
    pub fn of(evidence: &Evidence, flags: &Flags) -> Option<Self> {
        if let Subject::OwnRun(run) | Subject::Checkpoint(Some(run)) = &evidence.subject {
            let source = flags.data.source.as_ref().unwrap_or(&run.config.data.source).clone();
            return Some(Self { source, way: Way::OwnRun(run.clone()) });
        }
        let (images, record) = (evidence.images.as_ref()?, &evidence.records.run);
        let rule = record.folder_rule.unwrap_or(FolderRule::Unknown);
        let way = if images.format.is_unsplit() {
            Way::Beside(rule, record.training_split.clone())
        } else {
            Way::Split(rule)
        };
        Some(Self { source: images.source.clone(), way })
    }

    /// As against generated, or in a bucket.
    pub fn is_on_disk(&self) -> bool {
        matches!(&self.source, DataSource::Path(path) if !is_url(path))
    }

    /// `classes` are those of the validation images. An error completes "the training images cannot be had: ...".
    pub fn open(&self, classes: &[String]) -> Result<SharedImages> {
        let classes = ClassList { names: classes.to_vec(), origin: "the validation images".into() };
        let request = Request {
            source: &self.source,
            purpose: Purpose::Training,
            classes: Some(&classes),
            folder_rule: FolderRule::default(),
            may_split_labels: !matches!(self.way, Way::OwnRun(_)),
            class_count: None,
            val_split: None,
            seed: 0,
            memory_bytes: MEMORY_BYTES,
        };
        let data = match (&self.way, &self.source) {
            (Way::OwnRun(run), _) => {
                DataSet::open(&Request { val_split: run.config.data.val_split, seed: run.config.seed, ..request })?
            }
            (&Way::Beside(folder_rule, ref name), DataSource::Path(path)) if !is_url(path) => {
                let source = &DataSource::Path(folder_beside(path, name.as_deref())?);
                DataSet::open(&Request { source, folder_rule, val_split: Some(0.0), ..request })?
            }
            (Way::Beside(..), _) => bail!("give --data_dir the folder that has both parts"),
            (&Way::Split(folder_rule), _) => DataSet::open(&Request { folder_rule, ..request })?,
        };
        let images =
            data.train.filter(|images| images.len() > 0).with_context(|| format!("{} has none", data.description))?;
        match &self.way {
            Way::OwnRun(run) => ensure!(
                images.quick_fingerprint()? == run.config.data.fingerprint,
                "those of {} are not the ones that the run was trained on",
                data.description
            ),
            Way::Split(_) => ensure!(data.val_split.is_none(), "{} does not say which they are", data.description),
            Way::Beside(..) => {}
        }
        Ok(images)
    }
}
