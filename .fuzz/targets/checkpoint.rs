//! safetensors and both of PyTorch's formats, through to the network that their names describe.

#![no_main]

use dawnwatch_fuzz::naming::pytorch::{Strides, recognise};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(tensors) = dawnwatch_formats::read(bytes) else { return };
    let shapes = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.shape.clone())).collect();
    if let Ok(network) = recognise(&shapes, None, Strides::default()) {
        assert!(network.layout.is_sound());
    }
    for values in tensors.values().take(64).filter_map(|tensor| tensor.values().ok()) {
        assert!(values.len() <= bytes.len());
    }
});
