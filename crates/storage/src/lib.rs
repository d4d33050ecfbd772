//! One interface, [`Storage`], to a folder on a disk or in a bucket. All access to a model directory goes through it.
//!
//! Names are relative, with `/` between their parts. Callers never ask which kind of storage they have: what differs
//! is behind [`Storage::extend`], [`Storage::pacing`] and [`LocalCopy`].

pub mod bucket;
mod fenced;
pub mod http;
mod interface;
pub mod lease;
mod local;
mod mirror;
mod mutex;
mod pacing;
mod paths;
mod reader;
mod renamed;
mod room;
mod temporary;
#[cfg(test)]
mod tests;

pub use bucket::is_url;
pub use bucket::patience::{Outage, Refused, without_waiting};
pub use fenced::Fenced;
pub use interface::{Entry, Inaccessible, Lock, LockAttempt, Sharing, Storage, StorageHandle};
pub use local::{LocalDisk, Moved, file_version, final_name_of_temp_file};
pub use mirror::mirror;
pub use mutex::locked;
pub use pacing::{Looks, Pacing};
pub use paths::{
    LocalCopy, copy_to_disk, is_folder, is_same_file, link_to_disk, local_path, open, open_ancestor, open_folder,
    open_parent,
};
pub use reader::FileReader;
pub use renamed::Renamed;
pub use room::ensure_room;
pub use temporary::{TemporaryFolder, remove_temporary_folders, unnamed_file};
