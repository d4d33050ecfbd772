//! Calling a library that panics on some damaged files, or when a device fails.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static IS_EXPECTED: Cell<bool> = const { Cell::new(false) };
}

/// `None` if `work` panics. Nothing is printed then, so that the caller's error is all that the user sees.
pub fn catch_quietly<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_with_message(work).ok()
}

/// As [`catch_quietly`], with what the panic said.
pub fn catch_with_message<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            // This one is on the GPU's own thread, which goes on, and then gives whoever waits for it an error.
            let is_full_gpu = info.payload_as_str().is_some_and(|text| text.starts_with("wgpu error: Out of Memory"));
            if !IS_EXPECTED.get() && !is_full_gpu {
                print(info);
            }
        }));
    });
    let outer = IS_EXPECTED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_EXPECTED.set(outer);
    outcome.map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(panic) => panic.downcast_ref::<&str>().map_or("a panic", |message| message).to_owned(),
    })
}
