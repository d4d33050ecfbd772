//! Sleeping until the directory may have changed, and `--eval_timeout`.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use dawnwatch_storage::final_name_of_temp_file;
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};

use super::run_directory::TrainerState;
use super::settings::WatchSettings;

const DEFAULT_POLL: Duration = Duration::from_secs(2);
const LONGEST_POLL: Duration = Duration::from_secs(60);
/// Without `--poll_interval`, an idle evaluator spends at most 1/N of its time on listing.
const IDLE_LISTING_RATIO: u32 = 200;
/// The same, for a search for a run. Its first checkpoint is not kept until it is found.
const SEARCH_RATIO: u32 = 50;

pub struct Waiter {
    poll_interval: Option<Duration>,
    idle_timeout: Option<Duration>,
    started_by_trainer: bool,
    idle_since: Instant,
    has_timed_out: bool,
    last_announcement: String,
    last_choice: String,
    notifications: Notifications,
}

impl Waiter {
    pub fn new(settings: &WatchSettings) -> Self {
        let notify_path = if settings.once { None } else { settings.notify_path.clone() };
        Self {
            poll_interval: settings.poll_interval,
            idle_timeout: settings.idle_timeout,
            started_by_trainer: settings.started_by_trainer,
            idle_since: Instant::now(),
            has_timed_out: false,
            last_announcement: String::new(),
            last_choice: String::new(),
            notifications: Notifications::new(notify_path),
        }
    }

    /// Asks for change notifications, once the directory exists.
    pub fn watch(&mut self) {
        self.notifications.start();
    }

    /// For when the directory may have been replaced by another at the same path.
    pub fn unwatch(&mut self) {
        self.notifications.stop();
    }

    /// Logs what is being waited for, unless that has just been said.
    pub fn announce(&mut self, message: &str) {
        if self.last_announcement != message {
            log::info!("{message}");
            self.last_announcement = message.to_owned();
        }
    }

    /// Logs which run is followed, unless that was the last choice too.
    pub fn announce_choice(&mut self, message: &str) {
        if std::mem::replace(&mut self.last_choice, message.to_owned()) != message {
            log::info!("{message}");
        }
    }

    pub fn announce_idle(&mut self, trainer: TrainerState) {
        if trainer == TrainerState::Dead {
            self.announce(
                "the trainer is not running, and did not finish: it has died or been stopped. Waiting for it to resume",
            );
        } else if !self.started_by_trainer {
            self.announce("up to date; waiting for the next checkpoint (with --once it would exit)");
        }
    }

    /// Restarts `--eval_timeout`.
    pub fn reset_idle_timer(&mut self) {
        self.idle_since = Instant::now();
        self.last_announcement.clear();
    }

    pub fn check_timeout(&mut self) {
        if let Some(timeout) = self.idle_timeout.filter(|&timeout| self.idle_since.elapsed() >= timeout) {
            log::warn!("nothing new for {} s (--eval_timeout), so the evaluator ends", timeout.as_secs_f64());
            self.has_timed_out = true;
        }
    }

    pub fn has_timed_out(&self) -> bool {
        self.has_timed_out
    }

    /// Waits for a run to appear. No notification comes from a directory that does not exist yet, or from the folders
    /// below it, so it is looked for as often as the storage and the cost of a look allow.
    pub fn wait_for_run(&mut self, storage_poll_interval: Duration, cost: Duration) {
        let pause = (SEARCH_RATIO * cost).clamp(storage_poll_interval, LONGEST_POLL);
        self.notifications.stop_if_folder_is_gone();
        self.wait(Some(Instant::now() + self.poll_interval.unwrap_or(pause)), Duration::ZERO);
    }

    /// Waits for a notification, the next poll or the time `until`, whichever comes first.
    pub fn wait(&mut self, until: Option<Instant>, listing_cost: Duration) {
        self.check_timeout();
        if self.has_timed_out {
            return;
        }
        let usual_poll = (IDLE_LISTING_RATIO * listing_cost).clamp(DEFAULT_POLL, LONGEST_POLL);
        let mut pause = self.poll_interval.unwrap_or(usual_poll);
        let timeout_at = self.idle_timeout.map(|timeout| self.idle_since + timeout);
        for deadline in [until, timeout_at].into_iter().flatten() {
            pause = pause.min(deadline.saturating_duration_since(Instant::now()));
        }
        self.notifications.wait(pause);
    }
}

/// The operating system's notifications of changes in the model directory.
struct Notifications {
    /// `None` if they are not wanted.
    folder: Option<PathBuf>,
    watcher: Option<RecommendedWatcher>,
    has_warned: bool,
    sender: SyncSender<()>,
    receiver: Receiver<()>,
}

impl Notifications {
    fn new(folder: Option<PathBuf>) -> Self {
        // One pending notification is as good as many.
        let (sender, receiver) = sync_channel(1);
        Self { folder, watcher: None, has_warned: false, sender, receiver }
    }

    fn are_on(&self) -> bool {
        self.watcher.is_some()
    }

    fn start(&mut self) {
        let Some(folder) = &self.folder else { return };
        if self.are_on() || !folder.is_dir() {
            return;
        }
        match watch(folder, self.sender.clone()) {
            Ok(watcher) => self.watcher = Some(watcher),
            Err(_) if self.has_warned => {}
            Err(error) => {
                let folder = folder.display();
                log::warn!("no change notifications for {folder} ({error}); it is listed at intervals instead");
                self.has_warned = true;
            }
        }
    }

    fn stop(&mut self) {
        self.watcher = None;
    }

    fn stop_if_folder_is_gone(&mut self) {
        if !self.folder.as_deref().is_some_and(Path::is_dir) {
            self.stop();
        }
    }

    fn wait(&self, at_most: Duration) {
        let _notified_or_timed_out = self.receiver.recv_timeout(at_most);
    }
}

fn watch(folder: &Path, sender: SyncSender<()>) -> notify::Result<RecommendedWatcher> {
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
        if event.as_ref().map_or(true, may_bring_work) {
            let _already_pending = sender.try_send(());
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
