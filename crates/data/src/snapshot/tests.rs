use std::fs;
use std::path::{Path, PathBuf};

use dawnwatch_core::config::{ImageSize, InputShape};
use proptest::collection::vec;
use proptest::prelude::*;

use super::store::SNAPSHOTS;
use super::*;

fn store(cache: &Path) -> Store {
    Store { cache: cache.to_owned(), max_bytes: 1 << 30, checkpoint_bytes: 0 }
}

fn shape(channels: usize, height: usize, width: usize) -> InputShape {
    InputShape { size: ImageSize { height, width }, channels }
}

/// The images are dealt to the parts in turn.
fn write(store: &Store, shape: InputShape, images: &[Vec<f32>], part_count: usize) -> PathBuf {
    let mut parts: Vec<_> = (0..part_count).map(|_| Part::new(store, shape).unwrap()).collect();
    let members: Vec<Member> = (0..images.len()).map(|image| (image % part_count, image / part_count)).collect();
    for (image, (part, _)) in images.iter().zip(&members) {
        parts[*part].add(image).unwrap();
    }
    let id = Part::join(parts, &members, &Vec::from_iter((0..images.len()).map(dawnwatch_metrics::Label::One)), None)
        .unwrap();
    store.cache.join(SNAPSHOTS).join(id)
}

fn assert_holds(folder: &Path, shape: InputShape, images: &[Vec<f32>]) {
    let snapshot = Snapshot::open(folder).unwrap();
    let area = shape.len() / shape.channels;
    for (index, planes) in images.iter().enumerate() {
        let expected = (0..shape.len()).map(|at| planes[at % shape.channels * area + at / shape.channels].to_bits());
        assert!(snapshot.read(index).unwrap().into_iter().map(f32::to_bits).eq(expected));
    }
}

proptest! {
    #![proptest_config(dawnwatch_testing::seeded(32))]

    #[test]
    fn any_bits_come_back_and_the_id_does_not_depend_on_the_parts(
        (shape, images) in (1..14usize, 1..20usize, 1..20usize, any::<u32>()).prop_flat_map(|(c, h, w, mask)| {
            let value = any::<u32>().prop_map(move |bits| f32::from_bits(bits & mask));
            (Just(shape(c, h, w)), vec(vec(value, c * h * w), 1..6))
        }),
    ) {
        let caches = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [whole, divided] = [0, 1].map(|at| write(&store(caches[at].path()), shape, &images, 1 + 2 * at));
        prop_assert_eq!(whole.file_name(), divided.file_name());
        assert_holds(&whole, shape, &images);
        assert_holds(&divided, shape, &images);
    }
}

#[test]
fn a_value_takes_one_byte_or_two_or_four_by_how_many_there_are() {
    let shape = shape(2, 300, 300);
    for (kinds, bytes) in [(256, 1), (65_536, 2), (90_000, 4)] {
        let cache = tempfile::tempdir().unwrap();
        let images = [Vec::from_iter((0..shape.len()).map(|at| ((at % kinds) as f32 - 0.4) / 0.3))];
        let folder = write(&store(cache.path()), shape, &images, 1);
        assert_eq!(folder.join("pixels-0").metadata().unwrap().len(), bytes * shape.len() as u64);
        assert_holds(&folder, shape, &images);
    }
}

#[test]
fn damage_is_named_and_never_served() {
    let cache = tempfile::tempdir().unwrap();
    let (store, shape, images) = (store(cache.path()), shape(1, 2, 2), [vec![1.0, 2.0, 3.0, 4.0]]);
    let folder = write(&store, shape, &images, 1);
    fs::write(folder.join("pixels-0"), [0, 1, 2, 2]).unwrap();
    assert!(Snapshot::open(&folder).unwrap().read(0).unwrap_err().to_string().contains("is damaged"));
    fs::write(folder.join("pixels-0"), [0]).unwrap();
    assert!(format!("{:#}", Snapshot::open(&folder).err().unwrap()).contains("cut short"));
    assert_holds(&write(&store, shape, &images, 1), shape, &images);
}

#[test]
fn the_limit_and_the_trainers_room_are_kept_and_no_draft_is_left() {
    let cache = tempfile::tempdir().unwrap();
    let small = Store { max_bytes: 1000, ..store(cache.path()) };
    let crowded = Store { checkpoint_bytes: 1 << 58, ..store(cache.path()) };
    for (store, cause) in [(small, "delete some from"), (crowded, "nearly full")] {
        let mut part = Part::new(&store, shape(1, 10, 10)).unwrap();
        let error = (0..11).find_map(|_| part.add(&[0.0; 100]).err()).unwrap();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let left: Vec<_> = fs::read_dir(cache.path().join(SNAPSHOTS)).unwrap().map(|it| it.unwrap().file_name()).collect();
    assert_eq!(left, [".gitignore"]);
}

#[test]
fn names_lose_only_whole_folders() {
    let names = |paths: &[&str]| without_common_folder(paths.iter().map(|&path| path.into()).collect());
    assert_eq!(names(&["/d/val/cat/1.jpg", "/d/val/car/1.jpg"]), ["cat/1.jpg", "car/1.jpg"]);
    assert_eq!(names(&["/d/é1.jpg"]), ["é1.jpg"]);
    assert_eq!(names(&["a.jpg", "/b.jpg"]), ["a.jpg", "/b.jpg"]);
}
