//! Sleeping until the directory may have changed.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use dawnwatch_storage::unfinished_target;
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};

use super::Settings;

const DEFAULT_POLL_SECS: f64 = 2.0;
const LONGEST_POLL_SECS: f64 = 60.0;
/// No notification comes from a directory that does not exist, but looking for it costs nothing.
const ABSENT_POLL_SECS: f64 = 0.25;
/// Unless told otherwise, an idle evaluator spends at most one part in this many on listing.
const IDLE_LISTING_RATIO: f64 = 200.0;

pub struct Waiter<'a> {
    settings: &'a Settings,
    origin: Instant,
    idle_since: f64,
    announced: String,
    watcher: Option<RecommendedWatcher>,
    has_warned: bool,
    wake: (SyncSender<()>, Receiver<()>),
}

/// Reads, temporary files, event files and writes in progress bring nothing new to score.
fn matters(event: &Event) -> bool {
    let is_idle = |name: &str| unfinished_target(name).is_some() || name.contains("tfevents");
    let is_unfinished =
        |path: &std::path::PathBuf| path.file_name().and_then(|name| name.to_str()).is_some_and(is_idle);
    let kind_matters = match event.kind {
        EventKind::Access(access) => access == AccessKind::Close(AccessMode::Write),
        // Only Linux says when a writer closes its file.
        EventKind::Modify(ModifyKind::Data(_)) => !cfg!(target_os = "linux"),
        _ => true,
    };
    kind_matters && (event.paths.is_empty() || !event.paths.iter().all(is_unfinished))
}

impl<'a> Waiter<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        let (origin, wake) = (Instant::now(), sync_channel(1));
        Self { settings, origin, idle_since: 0.0, announced: String::new(), watcher: None, has_warned: false, wake }
    }

    /// Seconds on a steady clock.
    pub fn now(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }

    /// Asks for notifications, if the directory exists and they have not been asked for.
    pub fn watch(&mut self) {
        let wanted = self.watcher.is_none() && !self.settings.once;
        let Some(path) = self.settings.notify_path.as_ref().filter(|path| wanted && path.is_dir()) else { return };
        let sender = self.wake.0.clone();
        let handler = move |event: notify::Result<Event>| {
            if event.as_ref().map_or(true, matters) {
                let _one_is_enough = sender.try_send(());
            }
        };
        let watcher = notify::recommended_watcher(handler);
        match watcher.and_then(|mut watcher| watcher.watch(path, RecursiveMode::NonRecursive).map(|()| watcher)) {
            Ok(watcher) => self.watcher = Some(watcher),
            Err(error) if !std::mem::replace(&mut self.has_warned, true) => {
                log::warn!(
                    "no change notifications for {} ({error}); it is listed at intervals instead",
                    path.display()
                );
            }
            Err(_) => {}
        }
    }

    /// For when the directory may have been replaced by another of its name.
    pub fn unwatch(&mut self) {
        self.watcher = None;
    }

    /// Logs what is being waited for, unless that is known.
    pub fn announce(&mut self, message: String) {
        if self.announced != message {
            log::info!("{message}");
            self.announced = message;
        }
    }

    pub fn note_work(&mut self) {
        self.idle_since = self.now();
        self.announced.clear();
    }

    /// Waits for a run to appear; false if `--eval_timeout` has run out.
    pub fn wait_briefly(&mut self, is_bucket: bool) -> bool {
        let pause = if self.watcher.is_some() || is_bucket { DEFAULT_POLL_SECS } else { ABSENT_POLL_SECS };
        if !self.settings.notify_path.as_ref().is_some_and(|path| path.is_dir()) {
            self.unwatch();
        }
        self.wait(self.now() + self.settings.poll_secs.unwrap_or(pause), 0.0)
    }

    /// Waits for a change, the next poll, or the time `until`; false if `--eval_timeout` has run out.
    pub fn wait(&mut self, until: f64, listing_secs: f64) -> bool {
        let (now, timeout) = (self.now(), self.settings.timeout_secs.unwrap_or(f64::INFINITY));
        if now >= self.idle_since + timeout {
            log::warn!("nothing new for {timeout} s (--eval_timeout), so the evaluator ends");
            return false;
        }
        let poll = self
            .settings
            .poll_secs
            .unwrap_or((IDLE_LISTING_RATIO * listing_secs).clamp(DEFAULT_POLL_SECS, LONGEST_POLL_SECS));
        let pause = (until.min(self.idle_since + timeout) - now).clamp(0.0, poll);
        let _woken_or_due = self.wake.1.recv_timeout(Duration::from_secs_f64(pause));
        true
    }
}
