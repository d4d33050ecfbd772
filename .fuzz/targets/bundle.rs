//! A TensorFlow index that serves as its own data shard too.

#![no_main]

use dawnwatch_formats::tensorflow::bundle::Index;
use dawnwatch_fuzz::naming::tensorflow::recognise;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(index) = Index::parse(bytes) else { return };
    let shapes = index.variables.iter().map(|(name, variable)| (name.clone(), variable.shape())).collect();
    if let Ok(network) = recognise(&shapes, None) {
        assert!(network.layout.is_sound());
    }
    for (name, variable) in index.variables.iter().take(16) {
        let data = &bytes[..bytes.len().min(variable.size as usize)];
        let Ok(tensor) = variable.tensor(name, data.into()) else { continue };
        if let Ok(values) = tensor.permuted(&[3, 2, 0, 1]).values() {
            assert!(values.len() <= data.len());
        }
    }
});
