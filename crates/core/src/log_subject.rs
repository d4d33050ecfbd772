//! The run that a thread's log lines are about, where one process follows several.

use std::cell::RefCell;

thread_local! {
    static SUBJECT: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub fn get() -> Option<String> {
    SUBJECT.try_with(|subject| subject.borrow().clone()).ok().flatten()
}

pub fn set(subject: Option<String>) {
    SUBJECT.set(subject);
}
