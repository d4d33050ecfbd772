//! The Python files that build networks. They are compiled in, so that the commands need no installed package.

macro_rules! sources {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/python/dawnwatch/_worker/", $name)))),*]
    };
}

pub const SOURCES: &[(&str, &str)] = &sources!(
    "__init__.py",
    "building.py",
    "classes.py",
    "describing.py",
    "effects.py",
    "guard.py",
    "hugging_face.py",
    "keras_network.py",
    "known_calls.py",
    "names.py",
    "network.py",
    "operations.py",
    "quantized_network.py",
    "serving.py",
    "sources.py",
    "statements.py",
    "torch_network.py",
    "user_code.py"
);
