//! Moving what releases 1 and 2 wrote with pictures and paths in it into the private folder.

use anyhow::Result;
use dawnwatch_core::run::mistakes::{ClassNames, EARLIER_FILE, Mistakes};
use dawnwatch_core::run::names::{EvalNames, PRIVATE, kept_name};
use dawnwatch_core::run::{parse_versioned, private};
use dawnwatch_report::seal;
use dawnwatch_storage::Storage;

const MAX_BYTES: u64 = 64 << 20;

/// Those of every evaluation, since the others may never be run again.
pub fn move_to_private_folder(storage: &dyn Storage) -> Result<()> {
    for entry in storage.list("")?.unwrap_or_default() {
        if entry.is_folder && entry.name.starts_with("eval") {
            move_mistakes(storage, &entry.name)?;
        } else if !entry.is_folder && is_page_or_workbook(&entry.name) && seal::has_private_format(storage, &entry)? {
            move_file(storage, &entry.name, None)?;
        }
    }
    Ok(())
}

fn is_page_or_workbook(name: &str) -> bool {
    [("report", ".html"), ("results", ".xlsx")]
        .iter()
        .any(|(start, end)| name.starts_with(start) && name.ends_with(end))
}

fn move_mistakes(storage: &dyn Storage, folder: &str) -> Result<()> {
    let name = format!("{folder}/{EARLIER_FILE}");
    // Someone else's folder need not be readable.
    let Ok(Some(bytes)) = storage.read(&name, MAX_BYTES) else { return Ok(()) };
    let (Ok(names), Ok(_)) = (parse_versioned::<ClassNames>(&bytes), parse_versioned::<Mistakes>(&bytes)) else {
        return Ok(());
    };
    let classes = EvalNames::classes_in(folder);
    if storage.stat(&classes)?.is_none() {
        names.write(storage, &classes)?;
    }
    move_file(storage, &name, EvalNames::of_folder(folder).map(|evaluation| evaluation.mistakes()))
}

/// `successor` is the file that has taken its place, if that has the same format.
fn move_file(storage: &dyn Storage, name: &str, successor: Option<String>) -> Result<()> {
    let mut target = format!("{PRIVATE}/earlier/{name}");
    match successor {
        Some(successor) if storage.stat(&successor)?.is_none() => target = successor,
        _ if storage.stat(&target)?.is_some() => target = kept_name(storage, &target)?,
        _ => {}
    }
    private::make_folder(storage)?;
    storage.rename(name, &target)?;
    log::info!("{} has pictures or paths that a trainer might upload, and is moved to {target}", storage.locate(name));
    Ok(())
}
