//! Logs and progress on standard error, results on standard output.

use std::io::{IsTerminal, Write, stderr, stdout};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::progress::{EVERY_RANK, Progress};

/// Between progress lines, where there is no terminal to draw a bar on.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

struct Screen {
    speaker: &'static str,
    bar: Option<ProgressBar>,
    /// When the work in hand began, or last had a progress line.
    quiet_since: Option<Instant>,
}

static SCREEN: Mutex<Screen> = Mutex::new(Screen { speaker: "", bar: None, quiet_since: None });

static IS_FOLLOWER: AtomicBool = AtomicBool::new(false);

fn screen() -> MutexGuard<'static, Screen> {
    SCREEN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Screen {
    /// A reader that has gone away must not stop a run.
    fn write(&self, mut stream: impl Write, text: &str) {
        let mut write = || drop(stream.write_all(text.as_bytes()).and_then(|()| stream.flush()));
        match &self.bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    fn say(&self, message: &str) {
        // File names may hold escape sequences.
        let plain = message.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
        self.write(stderr(), &format!("{} {}: {plain}\n", chrono::Local::now().format("%H:%M:%S"), self.speaker));
    }
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        let is_for_all = metadata.level() == Level::Error || metadata.target() == EVERY_RANK;
        metadata.target().starts_with(env!("CARGO_CRATE_NAME")) && (is_for_all || !IS_FOLLOWER.load(Ordering::Relaxed))
    }

    fn log(&self, record: &Record) {
        let prefix = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        if self.enabled(record.metadata()) {
            let message = format!("{prefix}{}", record.args());
            screen().say(&message);
        }
    }

    fn flush(&self) {}
}

pub fn install(speaker: &'static str) {
    speak_as(speaker);
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

pub fn speak_as(speaker: &'static str) {
    screen().speaker = speaker;
}

/// Leaves it to rank 0 to say what all ranks would.
pub fn speak_as_follower(rank: usize) {
    speak_as(format!("trainer {rank}").leak());
    IS_FOLLOWER.store(true, Ordering::Relaxed);
}

pub fn print(text: &str) {
    screen().write(stdout(), text);
}

/// Passes on a line of another process's log.
pub fn relay(line: &str) {
    screen().write(stderr(), &format!("{line}\n"));
}

pub fn show_progress(Progress { done, total, note }: Progress) {
    if done >= total {
        return clear_progress();
    }
    let mut screen = screen();
    if stderr().is_terminal() {
        let style = || ProgressStyle::with_template("{bar:12} {percent:>3}% {msg}").expect("a valid template");
        let bar = screen.bar.get_or_insert_with(|| ProgressBar::new(total).with_style(style()));
        bar.set_length(total);
        bar.set_position(done);
        bar.set_message(note);
    } else if screen.quiet_since.get_or_insert_with(Instant::now).elapsed() >= LINE_INTERVAL {
        screen.quiet_since = Some(Instant::now());
        screen.say(&note);
    }
}

pub fn show_download(name: &str, received: u64, total: Option<u64>) {
    let of = total.map(|total| format!(" of {:.1}", total as f64 / 1e6)).unwrap_or_default();
    let note = format!("{name}: {:.1}{of} MB", received as f64 / 1e6);
    show_progress(Progress { done: received, total: total.unwrap_or(u64::MAX), note });
}

pub fn clear_progress() {
    let mut screen = screen();
    screen.quiet_since = None;
    if let Some(bar) = screen.bar.take() {
        bar.finish_and_clear();
    }
}
