//! Which log lines are shown: `RUST_LOG` chooses, and by default those of our own crates from `info` up.

use std::sync::atomic::{AtomicBool, Ordering};

use dawnwatch_core::config::text;
use dawnwatch_core::progress::EVERY_RANK;
use env_filter::{Builder, Filter};
use log::{Level, LevelFilter, Log, Metadata, Record};

use super::terminal;

/// What the names of all our crates begin with.
const OUR_CRATES: &str = env!("CARGO_CRATE_NAME");

static IS_FOLLOWER: AtomicBool = AtomicBool::new(false);

struct Logger {
    filter: Filter,
}

fn is_ours(metadata: &Metadata) -> bool {
    metadata.target().starts_with(OUR_CRATES)
}

/// No filter hides these: a command must say why it failed, and the benchmark harness reads that from its log.
fn is_our_error(metadata: &Metadata) -> bool {
    metadata.level() == Level::Error && is_ours(metadata)
}

/// Rank 0 says what all ranks would.
fn is_left_to_the_leader(metadata: &Metadata) -> bool {
    IS_FOLLOWER.load(Ordering::Relaxed) && metadata.level() != Level::Error && metadata.target() != EVERY_RANK
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        is_our_error(metadata) || (self.filter.enabled(metadata) && !is_left_to_the_leader(metadata))
    }

    fn log(&self, record: &Record) {
        let metadata = record.metadata();
        let is_shown = is_our_error(metadata) || (self.enabled(metadata) && self.filter.matches(record));
        if !is_shown {
            return;
        }
        // With its origin first, a library's error is not taken for the command's own.
        let origin = if is_ours(metadata) { String::new() } else { format!("[{}] ", record.target()) };
        let level = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            Level::Info => "",
            Level::Debug => "debug: ",
            Level::Trace => "trace: ",
        };
        terminal::log_line(&text::shortened(format!("{origin}{level}{}", record.args())));
    }

    fn flush(&self) {}
}

fn default_filter() -> Filter {
    Builder::new().filter_module(OUR_CRATES, LevelFilter::Info).build()
}

fn filter_from_environment() -> Result<Filter, env_filter::ParseError> {
    let directives = std::env::var("RUST_LOG").unwrap_or_default();
    if directives.trim().is_empty() {
        return Ok(default_filter());
    }
    Ok(Builder::new().try_parse(&directives)?.build())
}

pub fn install() {
    let asked = filter_from_environment();
    let filter = asked.as_ref().map_or_else(|_| default_filter(), Filter::clone);
    if !filter.enabled(&Metadata::builder().level(Level::Info).target(OUR_CRATES).build()) {
        terminal::hide_progress_lines();
    }
    let logger: &Logger = Box::leak(Box::new(Logger { filter }));
    if log::set_logger(logger).is_ok() {
        log::set_max_level(logger.filter.filter().max(LevelFilter::Error));
    }
    if let Err(error) = asked {
        log::warn!("ignoring RUST_LOG ({error}); write a level such as warn, or dawnwatch=info,ureq=debug");
    }
}

/// From here on this process logs only its errors, and what is marked for every rank.
pub fn become_follower(rank: usize) {
    terminal::set_log_name(format!("trainer {rank}").leak());
    IS_FOLLOWER.store(true, Ordering::Relaxed);
}
