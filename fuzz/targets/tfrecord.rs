//! Records, each read as an example and as an event.

#![no_main]

use dawnwatch_fuzz::tf_format::{event::Event, example::labelled_image, record};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut rest = bytes;
    while let (Ok(len), Ok(payload)) = (record::record_len(rest), record::payload(rest)) {
        assert!(labelled_image(payload).map_or(true, |(image, _)| image.len() < payload.len()));
        assert!(Event::parse(payload).is_none_or(|event| event.wall_time.is_finite()));
        rest = &rest[len..];
    }
});
