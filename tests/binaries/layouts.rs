//! Labels in tables, and validation images that have none. `tests/outside` has the shards that real tools write.

use crate::support::*;

const CLASSES: [&str; 3] = ["ant", "bee", "cat"];
const SCORE_LAST: &str = "evaluator --device cpu --checkpoint run/model.ckpt-18.safetensors";

/// Copies one part of `data/` into a flat folder. Returns each new name without its extension, and its class.
fn flatten(scratch: &Scratch, part: &str, folder: &str) -> Vec<(String, usize)> {
    let mut images = Vec::new();
    for (class, name) in CLASSES.into_iter().enumerate() {
        for file in scratch.names(&format!("data/{part}/{name}"), "") {
            let flat = format!("{}{file}", 7 - class);
            scratch.write(&format!("{folder}/{flat}"), scratch.bytes(&format!("data/{part}/{name}/{file}")));
            images.push((flat.replace(".png", ""), class));
        }
    }
    images
}

fn lines(images: &[(String, usize)], line: impl Fn(&str, usize) -> String) -> String {
    images.iter().rev().map(|(id, class)| line(id, *class) + "\n").collect()
}

fn csv(images: &[(String, usize)]) -> String {
    "id,label\n".to_owned() + &lines(images, |id, class| format!("{id},{}", CLASSES[class]))
}

fn link_training_folders(scratch: &Scratch, root: &str) {
    std::fs::create_dir_all(scratch.path(root)).unwrap();
    std::os::unix::fs::symlink(scratch.path("data/train"), scratch.path(&format!("{root}/train"))).unwrap();
}

/// Writes the images of `data/` again in each layout, and returns the folders.
fn write_layouts(scratch: &Scratch) -> Vec<&'static str> {
    scratch.write("kaggle/train.csv", csv(&flatten(scratch, "train", "kaggle/train/train")));
    scratch.write("kaggle/valid.csv", csv(&flatten(scratch, "val", "kaggle/valid")));
    scratch.write("kaggle/sample_submission.csv", csv(&flatten(scratch, "val", "kaggle/test")));

    link_training_folders(scratch, "tiny");
    let images = flatten(scratch, "val", "tiny/val/images");
    let with_box = |id: &str, class: usize| format!("{id}.png\t{}\t0\t3\t9\t11", CLASSES[class]);
    scratch.write("tiny/val/val_annotations.txt", lines(&images, with_box));
    flatten(scratch, "val", "tiny/test/images");

    link_training_folders(scratch, "caffe");
    scratch
        .write("caffe/val.txt", lines(&flatten(scratch, "val", "caffe/val"), |id, class| format!("{id}.png {class}")));

    let mut one_table = "name;is_valid;species\n".to_owned();
    for (part, folder) in [("train", "train"), ("val", "validation")] {
        let json = |id: &str, class: usize| format!(r#"{{"file_name": "{id}.png", "label": "{}"}}"#, CLASSES[class]);
        scratch.write(
            &format!("hub/{folder}/metadata.jsonl"),
            lines(&flatten(scratch, part, &format!("hub/{folder}")), json),
        );
        let marked = |id: &str, class: usize| format!("{id}.PNG;{};{}", part == "val", CLASSES[class]);
        one_table += &lines(&flatten(scratch, part, "marked/images"), marked);
    }
    scratch.write("marked/labels.csv", one_table);

    for part in ["train", "val"] {
        let mut table = "path,label\n".to_owned();
        for class in CLASSES {
            for file in scratch.names(&format!("data/{part}/{class}"), "") {
                scratch.write(&format!("listed/{class}/{file}"), scratch.bytes(&format!("data/{part}/{class}/{file}")));
                table += &format!("{class}/{file},{class}\n");
            }
        }
        scratch.write(&format!("listed/{part}.csv"), table);
    }
    vec!["kaggle", "tiny", "caffe", "hub", "marked", "listed"]
}

#[test]
fn each_layout_gives_the_weights_and_scores_of_class_folders() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    let expected = scratch.run(&format!("{SCORE_LAST} --data_dir data")).ends(0).output();
    let layouts = write_layouts(&scratch);
    for data in layouts.iter().chain(&["kaggle/valid", "tiny/val", "tiny/val/images", "caffe/val", "marked/images"]) {
        let mut scoring = scratch.run(&format!("{SCORE_LAST} --data_dir {data}"));
        assert_eq!(scoring.ends(0).output(), expected, "{data}");
        assert!(!scoring.log().contains("training images"), "{}", scoring.log());
    }
    for data in layouts {
        let run = format!("{data}-run");
        let mut trainer = scratch.run(&format!("{TRAIN} --mode train_and_eval --data_dir {data} --model_dir {run}"));
        trainer.ends(0).says("48 training and 21 validation images, 3 classes");
        assert!(scratch.weights(&run, 18) == scratch.weights("run", 18), "{data}");
        assert_eq!(scratch.json(&format!("{run}/eval/scores/18.json"))["per_class"], scratch.score(18)["per_class"]);
    }
}

#[test]
fn training_images_are_never_scored_for_validation_images_without_labels() {
    let scratch = Scratch::trained();
    scratch.write("theirs/epoch_1.safetensors", crate::other_trainers::plain());
    flatten(&scratch, "val", "flat/val");
    flatten(&scratch, "val", "wrapped/Validation/images");
    flatten(&scratch, "val", "test/test");
    flatten(&scratch, "val", "loose/ILSVRC2012_img_val");
    scratch.write("empty/val/.keep", "");
    scratch.write("hollow/val/ant/.keep", "");
    scratch.write("packed/val.tar", "not unpacked");
    scratch.write("absent/val.csv", "file,label\nelsewhere.png,ant\n");
    scratch.write("blank/val.csv", lines(&flatten(&scratch, "val", "blank/val"), |id, _| format!("{id}.png,-1")));
    scratch.write("typo/val.csv", csv(&flatten(&scratch, "val", "typo/val")) + "9999,ant\n");
    std::fs::create_dir(scratch.path("unmounted")).unwrap();
    std::os::unix::fs::symlink("nowhere", scratch.path("unmounted/val")).unwrap();
    for (data, cause) in [
        ("flat", "flat/val holds images but no class folders"),
        ("wrapped", "Validation/images holds images but no class folders"),
        ("test", "test/test holds images but no class folders"),
        ("loose", "img_val holds images but no class folders"),
        ("empty", "empty/val holds no images"),
        ("hollow", "hollow/val holds no images"),
        ("packed", "val.tar is an archive"),
        ("absent", "val.csv names images that are not there"),
        ("blank", "val.csv have no labels"),
        ("typo", "line 23 names the image `9999`"),
        ("unmounted", "unmounted/val is a link to nothing"),
    ] {
        link_training_folders(&scratch, data);
        for mode in [
            SCORE_LAST,
            EVALUATE,
            "evaluator --device cpu --checkpoint theirs/epoch_1.safetensors",
            "evaluator --device cpu --model_dir theirs --once",
        ] {
            // Test images without labels are passed over for another trainer, whose scores are then unconfirmed.
            if data == "test" && mode.contains("theirs") {
                continue;
            }
            let mut evaluator = scratch.run(&format!("{mode} --data_dir {data}"));
            assert_eq!(evaluator.ends(1).says(cause).output().replace(HEADER, ""), "", "{mode} on {data}");
        }
        let train = format!(
            "{TRAIN} --mode train_and_eval --phases 0:8 --train_steps 1 --data_dir {data} --model_dir {data}-run"
        );
        scratch.run(&train).ends(0).says(cause).says("42 training and 6 validation images");
        assert_eq!(scratch.json(&format!("{data}-run/eval/scores/1.json"))["images"], 6);
    }
}

#[test]
fn another_part_is_scored_only_with_a_warning() {
    let scratch = Scratch::trained();
    link_training_folders(&scratch, "only");
    scratch.run(&format!("{SCORE_LAST} --data_dir only")).ends(0).says("so the training images are scored");
    flatten(&scratch, "val", "only/val");
    scratch.rename("data/val", "only/test");
    scratch
        .run(&format!("{SCORE_LAST} --data_dir only"))
        .ends(0)
        .says("only/test is used in place of the validation images");
    link_training_folders(&scratch, "leaky");
    scratch.write("leaky/val.csv", "file,label\ntrain/ant/0.png,ant\ntrain/bee/0.png,bee\n");
    scratch
        .run(&format!("{SCORE_LAST} --data_dir leaky"))
        .ends(0)
        .says("2 of the validation images in leaky/val.csv are also");
}

#[test]
fn a_run_that_held_images_out_keeps_them_when_labels_arrive() {
    let scratch = Scratch::new();
    let images = flatten(&scratch, "val", "flat");
    scratch.remove("data/val");
    scratch.rename("flat", "data/val");
    scratch.run(TRAIN).ends(0).says("42 training and 6");
    scratch.write("data/val.csv", csv(&images));
    scratch.run(&format!("{TRAIN} --train_epochs 4 --mode train_and_eval")).ends(0).says("resuming from step 15");
    assert_eq!(scratch.score(20)["images"], 6);
    scratch.run(&format!("{TRAIN} --model_dir new")).ends(0).says("48 training and 21");
}

#[test]
fn one_table_is_split_as_its_class_folders_would_be() {
    let scratch = Scratch::new();
    let mut images = Vec::new();
    for (class, name) in CLASSES.into_iter().enumerate() {
        for index in 0..16 {
            let bytes = scratch.bytes(&format!("data/train/{name}/{index}.png"));
            scratch.write(&format!("bare/{name}/{class}-{index}.png"), &bytes);
            scratch.write(&format!("flat/{class}-{index}.png"), &bytes);
            images.push((format!("{class}-{index}"), class));
        }
    }
    scratch.write("flat/labels.csv", csv(&images));
    // A table of something else does not replace class folders.
    scratch.write("bare/quality.csv", "file,label\nant/0-0.png,sharp\nant/0-1.png,blurred\n");
    for data in ["bare", "flat"] {
        scratch.run(&format!("{TRAIN} --mode train_and_eval --data_dir {data} --model_dir {data}-run")).ends(0);
    }
    assert!(scratch.weights("flat-run", 15) == scratch.weights("bare-run", 15));
    let [flat, bare] = ["flat", "bare"].map(|data| scratch.json(&format!("{data}-run/eval/scores/15.json")));
    assert_eq!([&flat["images"], &flat["loss"]], [&6.into(), &bare["loss"]]);
}

/// Writes `count` images of each class as `FOLDER/CLASS/N.png`, and returns each `CLASS/N.png` with its class.
fn class_folders(scratch: &Scratch, folder: &str, classes: &[&str], count: usize) -> Vec<(String, usize)> {
    let mut images = Vec::new();
    for (class, name) in classes.iter().enumerate() {
        for index in 0..count {
            let bytes = scratch.bytes(&format!("data/train/{}/{index}.png", CLASSES[class]));
            scratch.write(&format!("{folder}/{name}/{index}.png"), bytes);
            images.push((format!("{name}/{index}.png"), class));
        }
    }
    images
}

#[test]
fn what_lies_around_class_folders_does_not_change_their_classes() {
    let scratch = Scratch::new();
    for (part, count) in [("train", 4), ("val", 2)] {
        class_folders(&scratch, &format!("wrapped/training_data/{part}"), &CLASSES, count);
        class_folders(&scratch, &format!("intel/seg_{part}/seg_{part}"), &CLASSES, count);
    }
    flatten(&scratch, "val", "intel/seg_pred/seg_pred");
    let images = class_folders(&scratch, "credited/images", &CLASSES, 6);
    scratch.write(
        "credited/credits.csv",
        "file,photographer\n".to_owned() + &lines(&images, |name, _| format!("{name},x")),
    );
    class_folders(&scratch, "trains", &["bullet_train", "steam_train"], 6);
    let images = class_folders(&scratch, "listed", &CLASSES, 6);
    scratch.write("listed/val.txt", lines(&images[4..8], |name, class| format!("{name} {class}")));
    let images = class_folders(&scratch, "marked/train", &CLASSES, 6);
    let marked = |name: &str, class: usize| format!("train/{name},{},{}", CLASSES[class], name.contains(['0', '1']));
    scratch.write("marked/train.csv", "path,label,is_valid\n".to_owned() + &lines(&images, marked));
    for (data, counts) in [
        ("wrapped", "12 training and 6 validation images, 3 classes"),
        ("intel", "12 training and 6 validation images, 3 classes"),
        ("credited", "15 training and 3 validation images, 3 classes"),
        ("trains", "10 training and 2 validation images, 2 classes"),
        ("listed", "15 training and 3 validation images, 3 classes"),
        ("marked", "12 training and 6 validation images, 3 classes"),
    ] {
        scratch
            .run(&format!("{TRAIN} --phases 0:8 --train_steps 1 --data_dir {data} --model_dir {data}-run"))
            .ends(0)
            .says(counts);
    }
}

#[test]
fn a_table_never_lends_its_labels_to_other_images_or_classes() {
    let scratch = Scratch::trained();
    let train = flatten(&scratch, "train", "packed/train");
    scratch.write("packed/train.csv", csv(&train));
    scratch.write("packed/val.csv", csv(&train[..5]));
    scratch.run(&format!("{SCORE_LAST} --data_dir packed")).ends(1).says("only among the training images");

    scratch.write("kaggle/train.csv", csv(&flatten(&scratch, "train", "kaggle/train")));
    scratch.write(
        "kaggle/test.csv",
        "id,site\n".to_owned() + &lines(&flatten(&scratch, "val", "kaggle/test"), |id, _| format!("{id},1")),
    );
    scratch
        .run(&format!("{SCORE_LAST} --data_dir kaggle"))
        .ends(1)
        .says("test.csv has no row with one of them and a label");

    let expected = scratch.run(&format!("{SCORE_LAST} --data_dir data/train")).ends(0).output();
    let images = class_folders(&scratch, "caffe", &CLASSES, 16);
    scratch.write("caffe/val.txt", lines(&images, |name, class| format!("{name} {}", (class + 1) % 3)));
    assert_eq!(scratch.run(&format!("{SCORE_LAST} --data_dir caffe")).ends(0).output(), expected);

    link_training_folders(&scratch, "imagenet/ILSVRC/Data/CLS-LOC");
    let images = flatten(&scratch, "val", "imagenet/ILSVRC/Data/CLS-LOC/val");
    let boxes = lines(&images, |id, class| format!("{id},{} 1 2 3 4 ", CLASSES[class]));
    scratch.write("imagenet/LOC_val_solution.csv", "ImageId,PredictionString\n".to_owned() + &boxes);
    let expected = scratch.run(&format!("{SCORE_LAST} --data_dir data")).ends(0).output();
    assert_eq!(scratch.run(&format!("{SCORE_LAST} --data_dir imagenet")).ends(0).output(), expected);
}
