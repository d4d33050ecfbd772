//! What Python has made of each network in this process, so that the runs of a sweep ask only once.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};

use dawnwatch_core::config::ImageSize;
use dawnwatch_storage::locked;

use super::probe::Probe;
use super::python_engine::PythonEngine;
use super::store::Description;

/// `None` if the network cannot be described.
pub type ProvenGraph = Option<Arc<(Vec<u8>, Probe)>>;

#[derive(Clone, Default)]
pub struct Descriptions(Arc<Mutex<Made>>);

#[derive(Default)]
struct Made {
    descriptions: Vec<Description>,
    graphs: BTreeMap<(Key, ImageSize), ProvenGraph>,
    engines: HashMap<Key, Weak<PythonEngine>>,
}

/// A description's id, and its number of weights, which shows another number of classes where the id does not.
type Key = (String, usize);

fn key(description: &Description) -> Key {
    (description.id.clone(), description.contents.slots.count())
}

impl Descriptions {
    pub(super) fn find(&self, fits: impl Fn(&Description) -> bool) -> Option<Description> {
        locked(&self.0).descriptions.iter().rfind(|description| fits(description)).cloned()
    }

    pub(super) fn add(&self, description: &Description) {
        locked(&self.0).descriptions.push(description.clone());
    }

    pub(super) fn graph(&self, of: &Description, size: ImageSize) -> Option<ProvenGraph> {
        locked(&self.0).graphs.get(&(key(of), size)).cloned()
    }

    pub(super) fn add_graph(&self, of: &Description, size: ImageSize, graph: ProvenGraph) {
        locked(&self.0).graphs.insert((key(of), size), graph);
    }

    /// One Python scores all the runs of a network. It ends with the last of them.
    pub(super) fn engine(&self, of: &Description, start: impl FnOnce() -> PythonEngine) -> Arc<PythonEngine> {
        let engines = &mut locked(&self.0).engines;
        let engine = engines.get(&key(of)).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(start()));
        engines.insert(key(of), Arc::downgrade(&engine));
        engine
    }
}
