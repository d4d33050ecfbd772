//! Records, each read as an example and as an event.

#![no_main]

use dawnwatch_formats::tensorflow::event::Event;
use dawnwatch_formats::tensorflow::example::labelled_image;
use dawnwatch_formats::tensorflow::record;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut rest = bytes;
    while let (Ok(len), Ok(payload)) = (record::record_len(rest), record::payload(rest)) {
        if let Ok(example) = labelled_image(payload) {
            assert!(example.image.len() < payload.len());
        }
        assert!(Event::parse(payload).is_none_or(|event| event.wall_time.is_finite()));
        rest = &rest[len..];
    }
});
