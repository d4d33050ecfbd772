//! Snapshots: the exact tensors that entered a trainer's model in validation, with their labels.
//!
//! They hold the user's images, so they are kept in the cache and never in a run. Each is a folder named by its hash.
//!
//! | Module | Job |
//! |---|---|
//! | `index` | the stored format |
//! | `codes` | an image's values as bytes |
//! | `writer`, `reader` | one image at a time, in and out |
//! | `store` | the cache's folders, and their limit |
//! | `trainers_set` | a validation set for the evaluator, whose snapshot may be missing |

mod codes;
mod index;
mod reader;
mod store;
#[cfg(test)]
mod tests;
mod trainers_set;
mod writer;

pub use index::MAX_VALUES;
pub use reader::{Snapshot, is_place};
pub use store::Store;
pub use trainers_set::TrainersSet;
pub use writer::{Member, Part, without_common_folder};
