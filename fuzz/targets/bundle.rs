//! A TensorFlow index that serves as its own data shard too.

#![no_main]

use dawnwatch_fuzz::formats::bundle::Index;
use dawnwatch_fuzz::naming::tensorflow::recognise;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(index) = Index::parse(bytes) else { return };
    let shapes = index.variables.iter().map(|(name, variable)| (name.clone(), variable.shape())).collect();
    assert!(recognise(&shapes, None).map_or(true, |network| network.layout.is_sound()));
    for (name, variable) in index.variables.iter().take(16) {
        let data = &bytes[..bytes.len().min(variable.size as usize)];
        if let Ok(Ok(values)) = variable.tensor(name, data.into()).map(|tensor| tensor.permuted(&[3, 2, 0, 1]).values())
        {
            assert!(values.len() <= data.len());
        }
    }
});
