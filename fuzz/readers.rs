//! The product's own source files, under the module names that they expect.

#![cfg(not(test))]

#[path = "../src/config/mod.rs"]
pub mod config;
#[path = "../src/checkpoint/formats/mod.rs"]
pub mod formats;
#[path = "../src/checkpoint/naming/mod.rs"]
pub mod naming;
#[path = "../src/tf_format/mod.rs"]
pub mod tf_format;
