//! Image folders as people keep them.

use image::ImageFormat;

use crate::support::*;

#[test]
fn litter_names_formats_and_links_change_no_score() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    for litter in [".DS_Store", "ant/._16.png", "ant/Thumbs.db", ".ipynb_checkpoints/a.png", "bee/notes.txt"] {
        scratch.write(&format!("data/val/{litter}"), "litter");
    }
    for (index, name, format) in [(16, "16.JPEG", ImageFormat::WebP), (17, "17 é", ImageFormat::Bmp)] {
        scratch.remove(&format!("data/val/ant/{index}.png"));
        picture(0, index).save_with_format(scratch.path(&format!("data/val/ant/{name}")), format).unwrap();
    }
    scratch.rename("data/val/cat", "elsewhere");
    std::os::unix::fs::symlink(scratch.path("elsewhere"), scratch.path("data/val/cat")).unwrap();
    scratch.rename("data/val", "data/Validation");
    scratch.run(&format!("{EVALUATE} --eval_name messy")).ends(0);
    assert_eq!(scratch.json("run/eval_messy/scores/18.json")["loss"], scratch.score(18)["loss"]);
}

#[test]
fn a_missing_validation_class_shifts_no_label() {
    let scratch = Scratch::trained();
    scratch.remove("data/val/ant");
    scratch.run(EVALUATE).ends(0);
    assert_eq!(scratch.score(18)["per_class"]["images"], serde_json::json!([0, 7, 7]));
}

#[test]
fn a_bad_validation_image_is_named_or_counted() {
    let scratch = Scratch::trained();
    scratch.write("data/val/bee/phone.jpg", b"\0\0\0\x18ftypheic\0\0\0\0");
    scratch.run(EVALUATE).ends(1).says("bee/phone.jpg: HEIC is not supported").says("--skip_bad_images");
    assert!(scratch.epochs().is_empty());
    scratch.run(&format!("{EVALUATE} --skip_bad_images")).ends(0);
    assert!(scratch.score(18)["images"] == 21 && scratch.score(18)["bad_images"] == 1);
}

#[test]
fn bad_training_images_are_skipped_up_to_a_share() {
    let scratch = Scratch::new();
    scratch.write("data/train/bee/3.png", "");
    scratch.run(TRAIN).ends(0).says("bee/3.png: the file is empty");
    scratch.write("data/train/bee/4.png", "");
    scratch.run(&format!("{TRAIN} --model_dir second")).ends(1).says("the limit is 1%");
}

#[test]
fn a_bare_folder_is_split_alike_by_trainer_and_evaluator() {
    let scratch = Scratch::new();
    scratch.rename("data/train", "bare");
    scratch
        .run(&format!("{TRAIN} --data_dir bare --val_split 25% --train_batch_size 6"))
        .ends(0)
        .says("36 training and 12");
    scratch.run(EVALUATE).ends(0);
    assert_eq!(scratch.score(18)["per_class"]["images"], serde_json::json!([4, 4, 4]));
    scratch.remove("bare/ant/0.png");
    scratch.run(&format!("{EVALUATE} --eval_name later")).ends(1).says("has changed since training");
}

#[test]
fn numeric_classes_get_a_warning_and_a_list_orders_them() {
    let scratch = Scratch::new();
    for (name, number) in [("ant", 1), ("bee", 2), ("cat", 10)] {
        for part in ["train", "val"] {
            scratch.rename(&format!("data/{part}/{name}"), &format!("data/{part}/{number}"));
        }
    }
    scratch.run(TRAIN).ends(0).says("10 gets its label before 2");
    scratch.write("classes.csv", "\u{feff}Class\r\n1\r\n2\r\n\r\n10\r\n");
    scratch.run(&format!("{TRAIN} --model_dir listed --classes classes.csv")).ends(0);
    assert_eq!(scratch.json("listed/run.json")["classes"], serde_json::json!(["1", "2", "10"]));
}
