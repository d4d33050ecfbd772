//! Networks and their files: the ones that dawnwatch trains, any checkpoint's weights, and exports.

pub mod builtin;
pub mod checkpoint;
pub mod device;
pub mod export;
