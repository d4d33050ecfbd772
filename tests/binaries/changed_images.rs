//! Images that are replaced by others of the same name and size.

use image::ImageFormat;

use crate::support::*;

/// The second of 200, which no sample of 64 has.
const REPLACED: &str = "data/val/ant/101.png";

/// Bitmaps of one shape are all of one size.
fn write_bitmap(scratch: &Scratch, name: &str, class: usize, seed: u64) {
    picture(class, seed).save_with_format(scratch.path(name), ImageFormat::Bmp).unwrap();
}

fn with_many_images() -> Scratch {
    let scratch = Scratch::trained();
    for index in 100..279 {
        write_bitmap(&scratch, &format!("data/val/ant/{index}.png"), 0, index);
    }
    scratch
}

#[test]
fn rows_never_join_a_table_whose_images_have_changed() {
    let scratch = with_many_images();
    scratch.run(EVALUATE).ends(0);
    let before = scratch.score(18);
    write_bitmap(&scratch, REPLACED, 1, 0);
    scratch.run(EVALUATE).ends(1).says("on other validation images").says("--rescore");
    scratch.run(&format!("{EVALUATE} --rescore")).ends(0).says("set aside");
    let after = scratch.score(18);
    assert_eq!(after["conditions"]["data"]["fingerprint"], before["conditions"]["data"]["fingerprint"]);
    assert_ne!(after["loss"], before["loss"]);

    // Written anew in another place, they are the same images.
    write_bitmap(&scratch, REPLACED, 1, 0);
    scratch.rename("data", "moved");
    scratch.run(&format!("{EVALUATE} --data_dir moved")).ends(0);
    assert_eq!(scratch.score(18), after);
}

#[test]
fn an_image_that_changes_between_two_checkpoints_ends_the_scoring() {
    let scratch = with_many_images();
    let last = "run/model.ckpt-18.safetensors";
    scratch.rename(last, "last");
    scratch.remove("run/DONE");
    let mut evaluator = scratch.start(&format!("{EVALUATE} --cache_mb 0"));
    scratch.wait_for_status(12, "scored");
    write_bitmap(&scratch, REPLACED, 1, 0);
    scratch.rename("last", last);
    evaluator.ends(1).says("101.png has changed since scoring began");
    assert_eq!(scratch.epochs().len(), 2);
}

fn shelves(scratch: &Scratch) -> Vec<String> {
    let names = scratch.names("cache/prepared", "").into_iter().filter(|name| !name.starts_with('.'));
    names.map(|name| format!("cache/prepared/{name}")).collect()
}

#[test]
fn images_from_the_disk_score_as_those_in_memory_until_one_changes() {
    let scratch = with_many_images();
    for interpolation in ["bilinear", "tf_bilinear"] {
        let evaluate = |cache_mb: u32| {
            let flags = format!("--output_dir out --skip_export --interpolation {interpolation} --cache_mb {cache_mb}");
            scratch.run(&format!("{EVALUATE} {flags}")).ends(0);
            let losses = [6, 12, 18].map(|step| scratch.json(&format!("out/eval/scores/{step}.json"))["loss"].clone());
            std::fs::remove_dir_all(scratch.path("out")).unwrap();
            losses
        };
        let in_memory = evaluate(100);
        assert!(!scratch.has("cache/prepared"));
        assert_eq!(evaluate(0), in_memory);
        let written = shelves(&scratch);
        assert_eq!(written.len(), 2, "one for each size");
        assert_eq!(evaluate(0), in_memory);

        for shelf in &written {
            let mut bytes = scratch.bytes(shelf);
            bytes.iter_mut().skip(100).step_by(5000).for_each(|byte| *byte ^= 0x40);
            scratch.write(shelf, bytes);
        }
        assert_eq!(evaluate(0), in_memory);
        assert_eq!(shelves(&scratch), written);

        write_bitmap(&scratch, REPLACED, 1, interpolation.len() as u64);
        let changed = evaluate(0);
        assert_ne!(changed, in_memory);
        assert_eq!(changed, evaluate(100));
        std::fs::remove_dir_all(scratch.path("cache/prepared")).unwrap();
    }
}

#[test]
fn a_cache_that_cannot_be_written_costs_only_time() {
    let scratch = Scratch::trained();
    scratch.write("cache/prepared", "in the way");
    scratch.run(&format!("{EVALUATE} --cache_mb 0")).ends(0).says("will be repeated");
    assert_eq!(scratch.epochs().len(), 3);
}
