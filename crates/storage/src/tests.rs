//! What every kind of storage has to do alike.

use std::sync::Arc;
use std::time::Duration;

use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::bucket::Bucket;
use super::lease::{FoundLease, Lease, LeaseLost, LeaseState, LeaseWatcher, OnRelease};
use super::*;

const TERM: Duration = Duration::from_secs(1000);

/// Each kind, as two processes see it.
fn for_each_kind(test: impl Fn(StorageHandle, StorageHandle)) {
    let folder = tempfile::tempdir().unwrap();
    let bucket = Bucket::in_memory();
    test(open(folder.path()).unwrap(), open(folder.path()).unwrap());
    test(bucket.unlocked(), Arc::new(bucket));
}

fn text(storage: &dyn Storage, name: &str) -> Option<String> {
    storage.read(name, 1 << 20).unwrap().map(|bytes| String::from_utf8(bytes).unwrap())
}

#[test]
fn racing_swaps_lose_no_update() {
    for_each_kind(|storage, _| {
        std::thread::scope(|scope| {
            for writer in ["a", "b", "c", "d"] {
                let storage = &*storage;
                scope.spawn(move || {
                    for _ in 0..25 {
                        loop {
                            let old = text(storage, "x/log");
                            let new = old.clone().unwrap_or_default() + writer;
                            if storage
                                .compare_and_swap("x/log", old.as_deref().map(str::as_bytes), new.as_bytes())
                                .unwrap()
                            {
                                break;
                            }
                        }
                    }
                });
            }
        });
        assert_eq!(text(&*storage, "x/log").unwrap().len(), 100);
    });
}

#[test]
fn a_lease_that_is_taken_over_writes_nothing() {
    for_each_kind(|first, second| {
        let lease = Lease::take(&first, "claim", None, TERM, OnRelease::Delete).unwrap().unwrap();
        let paused = Fenced { storage: first, lease };
        paused.publish("score", b"first").unwrap();
        let FoundLease { state, content: found } =
            LeaseWatcher::default().look(&second, "claim", Duration::ZERO).unwrap();
        assert!(matches!(state, LeaseState::Held { is_seen_renewed: false, .. }));
        assert!(Lease::take(&second, "claim", None, TERM, OnRelease::Delete).unwrap().is_none());

        let successor = Lease::take(&second, "claim", found.as_deref(), TERM, OnRelease::Delete).unwrap().unwrap();
        assert!(paused.publish("score", b"late").unwrap_err().is::<LeaseLost>() && paused.delete("score").is_err());
        drop(paused);
        successor.confirm().unwrap();
        drop(successor);
        assert_eq!([text(&*second, "score"), text(&*second, "claim")], [Some("first".into()), None]);
    });
}

#[test]
fn a_large_file_and_its_ranges_come_back() {
    let bytes: Vec<u8> = (0..20 << 20).map(|at: u32| (at % 251) as u8).collect();
    for_each_kind(|storage, _| {
        storage.publish("large", &bytes).unwrap();
        assert!(storage.read("large", u64::MAX).unwrap().unwrap() == bytes);
        assert!(storage.read_range("large", 5, 17 << 20).unwrap().unwrap() == bytes[5..][..17 << 20]);
        assert!(storage.read("large", 1000).unwrap_err().to_string().contains("more than the limit"));
    });
}

#[test]
fn an_extended_file_is_whole_for_other_readers_without_a_flush() {
    for_each_kind(|writer, reader| {
        writer.publish("table", b"one").unwrap();
        writer.extend("table", b"one two", 3).unwrap();
        assert_eq!(text(&*reader, "table").as_deref(), Some("one two"));
    });
}

/// Every file and its content.
fn contents(storage: &dyn Storage, folder: &str) -> Vec<(String, Option<String>)> {
    let mut found = Vec::new();
    for entry in storage.list(folder.trim_end_matches('/')).unwrap().unwrap_or_default() {
        let name = format!("{folder}{}", entry.name);
        if entry.is_folder {
            found.extend(contents(storage, &format!("{name}/")));
        } else {
            found.push((name.clone(), text(storage, &name)));
        }
    }
    found.sort();
    found
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn a_bucket_behaves_as_a_disk(calls in prop::collection::vec((0..7u8, 0..4usize, "[ab]{0,2}"), 0..25)) {
        let folder = tempfile::tempdir().unwrap();
        let outcome = |storage: &dyn Storage| {
            let mut answers = Vec::new();
            for (call, file, content) in &calls {
                let name = ["one", "one two", "d/one", "dd/é"][*file];
                let bytes = content.as_bytes();
                let is_there = storage.stat(name).unwrap().is_some();
                match call {
                    0 => storage.publish(name, bytes).unwrap(),
                    1 if !bytes.is_empty() => storage.append(&format!("{name}.log"), bytes).and_then(|()| storage.flush()).unwrap(),
                    2 => storage.delete(name).unwrap(),
                    3 => answers.push(format!("{:?}", storage.compare_and_swap(name, is_there.then_some(bytes), b"b").unwrap())),
                    4 if is_there => storage.rename(name, "moved").unwrap(),
                    5 if is_there && *file == 2 => storage.replace_folder("d", "dd", "one").unwrap(),
                    _ => answers.push(format!("{:?}", storage.read_range(name, bytes.len() as u64, 1).unwrap())),
                }
            }
            (answers, contents(storage, ""))
        };
        prop_assert_eq!(outcome(&Bucket::in_memory()), outcome(&LocalDisk::new(folder.path())));
    }
}
