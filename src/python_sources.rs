//! The Python files that the commands run. They are compiled in, so that no package has to be installed.

macro_rules! sources {
    ($folder:literal, $($name:literal),*) => {
        [$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), $folder, $name)))),*]
    };
}

/// It builds networks.
pub const WORKER: &[(&str, &str)] = &sources!(
    "/python/dawnwatch/_worker/",
    "__init__.py",
    "building.py",
    "call_form.py",
    "classes.py",
    "datasets.py",
    "describing.py",
    "effects.py",
    "guard.py",
    "hugging_face.py",
    "keras_network.py",
    "known_calls.py",
    "libraries.py",
    "memory.py",
    "names.py",
    "network.py",
    "opened_files.py",
    "operations.py",
    "pickling.py",
    "quantized_network.py",
    "random_values.py",
    "scaling.py",
    "script_images.py",
    "serving.py",
    "sources.py",
    "statements.py",
    "torch_network.py",
    "unpickling.py",
    "user_code.py"
);

/// It watches a script, and needs the worker beside it.
pub const WATCHER: &[(&str, &str)] = &sources!(
    "/python/dawnwatch/",
    "_descriptors.py",
    "_watcher/__init__.py",
    "_watcher/channel.py",
    "_watcher/epoch.py",
    "_watcher/interception.py",
    "_watcher/labels.py",
    "_watcher/loaders.py",
    "_watcher/models.py",
    "_watcher/multi_label.py",
    "_watcher/observing.py",
    "_watcher/own_files.py",
    "_watcher/passes.py",
    "_watcher/patches.py",
    "_watcher/progress.py",
    "_watcher/readings.py",
    "_watcher/reporting.py",
    "_watcher/tensors.py",
    "_watcher/tracing.py",
    "_watcher/trackers.py",
    "_watcher/watcher.py"
);

/// It sends rows to MLflow or W&B.
pub const TRACKER: &[(&str, &str)] =
    &sources!("/python/dawnwatch/_tracker/", "__init__.py", "serving.py", "table.py", "to_mlflow.py", "to_wandb.py");

pub const SITE_CUSTOMIZE: &str = include_str!("../python/dawnwatch/_watcher/sitecustomize.py");
