//! Checking `--classes` against the classes that a model was trained with.

use std::collections::HashSet;

use anyhow::{Result, ensure};

/// `--classes` may rename a model's classes, but must not reorder them.
pub fn check_class_order(listed: &[String], trained: &[String]) -> Result<()> {
    let trained_names: HashSet<_> = trained.iter().collect();
    for (listed, trained) in listed.iter().zip(trained) {
        ensure!(
            listed == trained || !trained_names.contains(listed),
            "--classes has `{listed}` where the model was trained with `{trained}`; leave it out, or keep that order"
        );
    }
    Ok(())
}
