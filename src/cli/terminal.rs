//! Logs and progress on standard error, results on standard output.

use std::io::{IsTerminal, Write, stderr, stdout};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dawnwatch_core::log_subject;
use dawnwatch_core::progress::Progress;
use indicatif::{ProgressBar, ProgressStyle};

/// Between progress lines, where there is no terminal to draw a bar on.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

struct Screen {
    log_name: &'static str,
    bar: Option<ProgressBar>,
    /// Whether `bar` is a table, which stays until it is final.
    has_table: bool,
    shows_progress_lines: bool,
    /// When the current work began, or last had a progress line.
    quiet_since: Option<Instant>,
}

static SCREEN: Mutex<Screen> =
    Mutex::new(Screen { log_name: "", bar: None, has_table: false, shows_progress_lines: true, quiet_since: None });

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
        let subject = log_subject::get().map(|run| format!("{run}: ")).unwrap_or_default();
        let plain = format!("{subject}{message}").replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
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
    if screen.has_table {
        return;
    }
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
    let has_table = screen.has_table;
    if let Some(bar) = screen.bar.take_if(|_| !has_table) {
        bar.finish_and_clear();
    }
}

/// Keeps the lines below the log, as far as they fit in half of the terminal.
pub fn show_table(lines: &[String], is_final: bool) {
    let (height, width) = console::Term::stderr().size();
    let room = usize::from(height / 2).max(4);
    let shown = if lines.len() > room { &lines[..room - 1] } else { lines };
    // A folder's name may hold escape sequences.
    let fit = |line: &String| {
        console::truncate_str(&line.replace(char::is_control, "\u{fffd}"), width.into(), "…").into_owned()
    };
    let more = (shown.len() < lines.len()).then(|| format!("and {} more", lines.len() - shown.len()));
    let text = format!("\n{}", Vec::from_iter(shown.iter().map(fit).chain(more)).join("\n"));

    let mut screen = screen();
    if !screen.has_table || is_final {
        screen.bar.take().inspect(|bar| bar.finish_and_clear());
    }
    screen.has_table = !is_final;
    if is_final {
        return screen.write(stderr(), &format!("{text}\n\n"));
    }
    let style = || ProgressStyle::with_template("{msg}").expect("a valid template");
    let bar = screen.bar.get_or_insert_with(|| ProgressBar::no_length().with_style(style()));
    if bar.message() != text {
        bar.set_message(text);
    }
}
