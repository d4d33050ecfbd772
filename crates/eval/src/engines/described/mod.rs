//! Networks that are no ResNet of ours. Python builds one once, and describes it as ONNX without its weights.
//!
//! | Module | Job |
//! |---|---|
//! | [`network`] | one network, from its recipe to a classifier |
//! | [`worker`] | the Python process, whose code is in `python/dawnwatch/_worker` |
//! | [`store`] | the description's files, with which a host needs no Python |
//! | [`descriptions`], [`cache`] | sharing it with other runs, in this process and beyond |
//! | [`sources`] | noticing that the user's code has changed since |
//! | [`own`] | the network that one checkpoint of `dawnwatch.Run` or `dawnwatch run` names |
//! | [`merging`] | an adapter and its base model as one |
//! | [`tracing`] | having Python write the graph |
//! | [`probe`] | proving that a graph computes what Python does |
//! | [`python_engine`] | scoring in Python, for `--engine pytorch` and where there is no graph |

mod cache;
mod descriptions;
mod merging;
mod network;
mod own;
mod probe;
mod python_engine;
mod sources;
mod store;
mod tracing;
mod worker;

pub use descriptions::Descriptions;
pub use network::DescribedNetwork;
pub use own::OwnNetworks;
pub use store::Store;
pub use worker::Worker;
