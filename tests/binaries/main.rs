//! The real binaries, in scratch directories.

#![cfg(unix)]

mod bad_input;
mod bare_checkpoints;
mod benchmarks;
mod bucket_faults;
mod buckets;
mod changed_images;
mod checkpoints;
mod command_line;
mod companion;
mod data_folder_names;
mod eval_command;
mod exports;
mod folders;
mod following;
mod front_door;
mod gpu;
mod graphs;
mod held_checkpoints;
mod histories;
mod hub;
mod kills;
mod layouts;
mod other_trainers;
mod replicas;
mod reports;
mod resuming;
mod retention;
mod reused_folders;
mod rollbacks;
mod s3_server;
mod scoring;
mod shared;
mod speed_options;
mod spreadsheets;
mod support;
mod sweeps;
mod training;
mod unconfirmed;
mod unread_formats;
mod unreadable;
mod unusual_directories;
mod watched_commands;
mod watching;
