//! What has to happen however the process ends.

/// Ends the user's programs, says which checkpoints stay held, and removes temporary folders. It is for a process that
/// exits next, since other threads may be left waiting for ever.
pub fn wind_up() {
    crate::scoring::end_programs();
    dawnwatch_runs::watch::held_folder::warn_of_held_checkpoints();
    dawnwatch_storage::remove_temporary_folders();
}
