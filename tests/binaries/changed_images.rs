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
