//! The operating system's notifications of changes in the model directory.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dawnwatch_storage::final_name_of_temp_file;
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};

pub struct Notifications {
    /// `None` if they are not wanted.
    folder: Option<PathBuf>,
    watcher: Option<RecommendedWatcher>,
    has_warned: bool,
    is_pending: Arc<AtomicBool>,
}

impl Notifications {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, watcher: None, has_warned: false, is_pending: Arc::default() }
    }

    /// Asks for them, once the folder exists. Each one unparks the thread that calls this.
    pub fn start(&mut self) {
        let Some(folder) = self.folder.as_ref().filter(|folder| self.watcher.is_none() && folder.is_dir()) else {
            return;
        };
        match watch(folder, self.is_pending.clone()) {
            Ok(watcher) => self.watcher = Some(watcher),
            Err(_) if self.has_warned => {}
            Err(error) => {
                let folder = folder.display();
                log::warn!("no change notifications for {folder} ({error}); it is listed at intervals instead");
                self.has_warned = true;
            }
        }
    }

    pub fn stop(&mut self) {
        self.watcher = None;
    }

    pub fn stop_if_folder_is_gone(&mut self) {
        if !self.folder.as_deref().is_some_and(Path::is_dir) {
            self.stop();
        }
    }

    /// Whether any has come since the last call.
    pub fn take(&self) -> bool {
        self.is_pending.swap(false, Ordering::SeqCst)
    }
}

fn watch(folder: &Path, is_pending: Arc<AtomicBool>) -> notify::Result<RecommendedWatcher> {
    let job = std::thread::current();
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
        if event.as_ref().map_or(true, may_bring_work) {
            is_pending.store(true, Ordering::SeqCst);
            job.unpark();
        }
    })?;
    watcher.watch(folder, RecursiveMode::NonRecursive)?;
    Ok(watcher)
}

/// Reads, temporary files, event files and writes in progress bring nothing new to score.
fn may_bring_work(event: &Event) -> bool {
    let is_finished_change = match event.kind {
        EventKind::Access(access) => access == AccessKind::Close(AccessMode::Write),
        // Only Linux says when a writer closes its file.
        EventKind::Modify(ModifyKind::Data(_)) => !cfg!(target_os = "linux"),
        _ => true,
    };
    let is_ignored = |path: &PathBuf| {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        final_name_of_temp_file(name).is_some() || name.contains("tfevents")
    };
    is_finished_change && (event.paths.is_empty() || !event.paths.iter().all(is_ignored))
}
