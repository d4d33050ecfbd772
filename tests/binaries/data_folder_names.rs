//! Folders whose names suggest another part in the data than they have.

use crate::support::*;

const THEIRS: &str = "evaluator --device cpu --checkpoint epoch_1.safetensors --network torchvision:resnet18 \
                      --image_size 12 --crop_pct 1 --interpolation bilinear --mean 0.5 --std 0.25";

/// With another trainer's checkpoint, and what it scores on `data/`, with its loss.
fn scored() -> (Scratch, String) {
    let scratch = Scratch::new();
    scratch.write("epoch_1.safetensors", crate::other_trainers::plain());
    let expected = score(&scratch, "data");
    (scratch, expected)
}

fn score(scratch: &Scratch, data: &str) -> String {
    let mut evaluator = scratch.run(&format!("{THEIRS} --data_dir {data} --save_predictions --output_dir out"));
    evaluator.ends(0);
    let rows = scratch.text("out/predictions.tsv");
    let mut without_names: Vec<_> = rows.lines().map(|row| row.split_once('\t').unwrap().1).collect();
    without_names.sort_unstable();
    scratch.remove("out");
    without_names.join("\n")
}

/// Copies the images of a part of `data/` to where `place` says, by their class's number and their name.
fn copy(scratch: &Scratch, part: &str, mut place: impl FnMut(usize, &str) -> String) {
    for (class, name) in ["ant", "bee", "cat"].into_iter().enumerate() {
        for file in scratch.names(&format!("data/{part}/{name}"), "") {
            scratch.write(&place(class, &file), scratch.bytes(&format!("data/{part}/{name}/{file}")));
        }
    }
}

#[test]
fn a_class_may_be_called_train_or_test_or_val() {
    let (scratch, expected) = scored();
    for (root, classes) in [
        ("a", ["bus", "car", "train"]),
        ("b", ["bus", "test", "train"]),
        ("c", ["export", "scores", "val"]),
        ("d", ["bus", "car", "train/steam"]),
    ] {
        copy(&scratch, "val", |class, file| format!("{root}/val/{}/{file}", classes[class]));
        assert_eq!(score(&scratch, &format!("{root}/val")), expected, "{classes:?}");
        assert_eq!(score(&scratch, root), expected, "{classes:?}");
    }
    let mut table = "path,label\n".to_owned();
    copy(&scratch, "val", |class, file| {
        let path = format!("{}/{file}", ["bus", "car", "train"][class]);
        table += &format!("{path},{class}\n");
        format!("e/val/images/{path}")
    });
    scratch.write("e/val/labels.csv", table);
    assert_eq!(score(&scratch, "e/val"), expected);

    scratch.rename("a/val", "vehicles");
    let train = format!("{TRAIN} --data_dir vehicles --phases 0:8 --train_steps 1");
    scratch.run(&train).ends(0).says("18 training and 3 validation images, 3 classes");
}

#[test]
fn kaggles_test_images_are_passed_over() {
    let (scratch, expected) = scored();
    let mut tables = ["id,label\n", "id,label\n"].map(String::from);
    for (part, table) in ["train", "val"].into_iter().zip(&mut tables) {
        copy(&scratch, part, |class, file| {
            *table += &format!("{class}-{file},{class}\n");
            format!("kaggle/train_images/{class}-{file}")
        });
    }
    copy(&scratch, "val", |class, file| format!("kaggle/test_images/{class}{file}"));
    scratch.write("kaggle/train.csv", tables.concat());
    let mut unsplit = scratch.run(&format!("{THEIRS} --data_dir kaggle"));
    assert_ne!(unsplit.wait(), Some(1), "{}", unsplit.log());
    unsplit.says("the test images are left out");
    scratch.write("kaggle/val.csv", &tables[1]);
    assert_eq!(score(&scratch, "kaggle"), expected);
}

#[test]
fn what_an_evaluator_left_among_the_data_is_neither_a_class_nor_a_part() {
    let (scratch, expected) = scored();
    scratch.run(&format!("{TRAIN} --mode train_and_eval --save_predictions")).ends(0);
    let leave = |folder: &str, evaluation: &str| {
        scratch.write(&format!("{folder}/{evaluation}/scores/18.json"), scratch.bytes("run/eval/scores/18.json"));
        let predictions = scratch.bytes("run/eval/predictions-18.tsv");
        scratch.write(&format!("{folder}/{evaluation}/predictions-18.tsv"), predictions);
        scratch.write(&format!("{folder}/{evaluation}.network/graph.onnx"), "");
        for export in ["export/best", "export.kept-20260131-093000/best"] {
            scratch.write(&format!("{folder}/{export}/config.json"), scratch.bytes("run/export/best/config.json"));
        }
    };
    copy(&scratch, "val", |class, file| format!("a/eval/{class}/{file}"));
    copy(&scratch, "train", |class, file| format!("a/eval.kept-20260131-093000/{class}/{file}"));
    leave("a", "eval");
    assert_eq!(score(&scratch, "a"), expected);
    assert_eq!(score(&scratch, "a/eval"), expected);
    copy(&scratch, "val", |class, file| format!("val/{class}/{file}"));
    leave("val", "eval");
    leave("val", "eval_tta");
    assert_eq!(score(&scratch, "val"), expected);
}
