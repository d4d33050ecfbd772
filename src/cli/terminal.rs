//! Logs and progress on standard error, results on standard output.

use std::io::{IsTerminal, Write, stderr, stdout};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dawnwatch_core::progress::Progress;
use indicatif::{ProgressBar, ProgressStyle};

/// Between progress lines, where there is no terminal to draw a bar on.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

struct Screen {
    log_name: &'static str,
    bar: Option<ProgressBar>,
    shows_progress_lines: bool,
    /// When the current work began, or last had a progress line.
    quiet_since: Option<Instant>,
}

static SCREEN: Mutex<Screen> =
    Mutex::new(Screen { log_name: "", bar: None, shows_progress_lines: true, quiet_since: None });

fn screen() -> MutexGuard<'static, Screen> {
    SCREEN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Screen {
    fn write(&self, mut stream: impl Write, text: &str) {
        let mut write = || {
            stream.write_all(text.as_bytes())?;
            stream.flush()
        };
        // A reader that has gone away must not stop a run.
        let _closed_pipe = match &self.bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        };
    }

    fn log_line(&self, message: &str) {
        // File names may hold escape sequences.
        let plain = message.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
        let time = chrono::Local::now().format("%H:%M:%S");
        self.write(stderr(), &format!("{time} {}: {plain}\n", self.log_name));
    }

    fn draw_bar(&mut self, progress: Progress) {
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{bar:12} {percent:>3}% {msg}").expect("a valid template");
            ProgressBar::new(progress.total).with_style(style)
        });
        bar.set_length(progress.total);
        bar.set_position(progress.done);
        bar.set_message(progress.note);
    }

    fn log_progress_if_due(&mut self, note: &str) {
        let quiet_since = self.quiet_since.get_or_insert_with(Instant::now);
        if quiet_since.elapsed() >= LINE_INTERVAL {
            *quiet_since = Instant::now();
            self.log_line(note);
        }
    }
}

/// Sets what log lines begin with, after the time.
pub fn set_log_name(name: &'static str) {
    screen().log_name = name;
}

pub fn log_line(message: &str) {
    screen().log_line(message);
}

pub fn print(text: &str) {
    screen().write(stdout(), text);
}

/// Passes on a line of another process's log.
pub fn relay(line: &str) {
    screen().write(stderr(), &format!("{line}\n"));
}

/// The bar on a terminal stays.
pub fn hide_progress_lines() {
    screen().shows_progress_lines = false;
}

pub fn show_progress(progress: Progress) {
    if progress.done >= progress.total {
        clear_progress();
        return;
    }
    let mut screen = screen();
    if stderr().is_terminal() {
        screen.draw_bar(progress);
    } else if screen.shows_progress_lines {
        screen.log_progress_if_due(&progress.note);
    }
}

pub fn show_download(name: &str, received: u64, total: Option<u64>) {
    let megabytes = |bytes: u64| bytes as f64 / 1e6;
    let note = match total {
        Some(total) => format!("{name}: {:.1} of {:.1} MB", megabytes(received), megabytes(total)),
        None => format!("{name}: {:.1} MB", megabytes(received)),
    };
    show_progress(Progress { done: received, total: total.unwrap_or(u64::MAX), note });
}

pub fn clear_progress() {
    let mut screen = screen();
    screen.quiet_since = None;
    if let Some(bar) = screen.bar.take() {
        bar.finish_and_clear();
    }
}
