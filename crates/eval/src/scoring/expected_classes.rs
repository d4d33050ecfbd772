//! How many classes a model must have.

use anyhow::{Result, ensure};
use dawnwatch_data::DataSet;
use dawnwatch_runs::flags::DataSettings;

pub struct ExpectedClasses {
    pub count: usize,
    /// What says so, for messages.
    pub origin: String,
}

impl ExpectedClasses {
    /// `None` if neither the data nor a flag tells.
    pub fn of(data: &DataSet, settings: &DataSettings) -> Result<Option<Self>> {
        // Where the data shows every class, the count must match: one folder too few shifts all later labels.
        let has_every_class = data.format.shows_every_class() || settings.classes.is_some();
        if !has_every_class {
            return Ok(settings.class_count.map(|count| Self { count, origin: "--num_label_classes".to_owned() }));
        }
        if let Some(count) = settings.class_count {
            ensure!(
                count == data.classes.len(),
                "--num_label_classes is {count}, but {} has {} classes; name all {count} with --classes FILE",
                data.description,
                data.classes.len()
            );
        }
        Ok(Some(Self { count: data.classes.len(), origin: data.description.clone() }))
    }
}
