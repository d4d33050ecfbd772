//! `dawnwatch audit`, on faults that are planted in generated images. `tests/outside` has photographs.

use image::imageops::{self, FilterType};
use image::{GrayImage, RgbImage};
use rand::{RngExt, SeedableRng};

use crate::support::*;

const CLASSES: [&str; 3] = ["=ant", "bee", "<cat>"];
const LEARN: &str = "trainer --mode train_and_eval --data_dir data --model_dir run --train_batch_size 16 --phases 0:24 \
                     --train_epochs 8 --base_learning_rate 0.02 --batch_norm_decay 0.5 --device cpu --threads 2";

/// Blotches in the colour of its class.
fn scene(class: usize, seed: u64) -> RgbImage {
    let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(seed);
    let coarse = GrayImage::from_fn(14, 14, |_, _| [random.random_range(0..160)].into());
    let grey = imageops::resize(&coarse, 40, 40, FilterType::Triangle);
    RgbImage::from_fn(40, 40, |x, y| {
        [0, 1, 2].map(|channel| grey[(x, y)][0] + if channel == class { 90 } else { 0 }).into()
    })
}

fn add(scratch: &Scratch, part: &str, class: usize, name: &str, image: &RgbImage) {
    scratch.write(&format!("data/{part}/{}/.keep", CLASSES[class]), "");
    image.save(scratch.path(&format!("data/{part}/{}/{name}", CLASSES[class]))).unwrap();
}

fn with_faults() -> Scratch {
    let scratch = Scratch::empty();
    for (class, index) in (0..3).flat_map(|class| (0..44).map(move |index| (class, index))) {
        let part = if index < 32 { "train" } else { "val" };
        add(&scratch, part, class, &format!("{index}.png"), &scene(class, 100 * class as u64 + index));
    }
    add(&scratch, "train", 1, "wrong.png", &scene(0, 1000));
    add(&scratch, "val", 0, "wrong.png", &scene(2, 1001));
    add(&scratch, "val", 1, "same.png", &scene(1, 100));
    add(&scratch, "val", 1, "same.bmp", &scene(1, 101));
    add(&scratch, "val", 1, "lossy.jpg", &scene(1, 102));
    add(&scratch, "val", 2, "mirrored.png", &imageops::flip_horizontal(&scene(2, 203)));
    add(&scratch, "val", 2, "cut.png", &imageops::crop_imm(&scene(2, 204), 3, 1, 37, 37).to_image());
    scratch
}

fn rows(scratch: &Scratch, table: &str) -> Vec<String> {
    let without_score = |line: &str| line.rsplit_once('\t').unwrap().0.replace('\t', " ");
    scratch.text(table).lines().map(without_score).collect()
}

#[test]
fn planted_faults_come_first_and_nothing_else_changes() {
    let scratch = with_faults();
    scratch.run(LEARN).ends(0);
    let table = scratch.text("run/results.tsv");
    let output = scratch.run("dawnwatch audit run").ends(0).output();
    assert!(output.contains("2 are identical to a training image, and 3 more may be"), "{output}");
    let mut labels = rows(&scratch, "run/audit/labels.tsv");
    assert_eq!(labels.len(), 1 + 97 + 42);
    labels[1..3].sort();
    let expected =
        ["part image label suggested", "training bee/wrong.png bee '=ant", "validation ./=ant/wrong.png '=ant <cat>"];
    assert_eq!(labels[..3], expected);
    let mut duplicates = rows(&scratch, "run/audit/duplicates.tsv");
    duplicates.retain(|row| !row.ends_with("similar"));
    duplicates.sort();
    assert_eq!(
        duplicates,
        [
            "<cat>/cut.png <cat>/4.png cropped",
            "<cat>/mirrored.png <cat>/3.png flipped",
            "bee/lossy.jpg bee/2.png re-encoded",
            "bee/same.bmp bee/1.png identical",
            "bee/same.png bee/0.png identical",
            "image training_image kind",
        ]
    );
    // The wrong label is the only mistake.
    assert!(
        output.contains("97.62% with every image, 97.50% without the identical ones, 97.30% without all 5"),
        "{output}"
    );
    let page = scratch.text("run/_dawnwatch/audit.html");
    assert!(page.contains("&#60;cat&#62;/cut.png") && !page.contains("<cat>") && page.matches("<img").count() >= 13);
    assert_eq!((scratch.text("run/results.tsv"), scratch.text("run/audit/.gitignore")), (table, "*\n".into()));

    let (before, noted) = (scratch.text("run/audit/labels.tsv"), scratch.text("run/audit/labels.tsv") + "checked\n");
    scratch.write("run/audit/labels.tsv", &noted);
    scratch.run("dawnwatch audit run --threads 1").ends(0).says("is kept as");
    let kept = scratch.names("run/audit", "kept");
    assert_eq!((kept.len(), scratch.text(&format!("run/audit/{}", kept[0]))), (1, noted));
    assert_eq!(rows(&scratch, "run/audit/labels.tsv").len(), before.lines().count());

    // Hugging Face's Trainer uploads its folder, but for what the ignore file at the top names.
    assert!(!scratch.has("run/.gitignore"));
    scratch.write("run/training_args.bin", "");
    scratch.write("run/.gitignore", "mine");
    for _ in 0..2 {
        scratch.run("dawnwatch audit run").ends(0);
    }
    assert_eq!(scratch.text("run/.gitignore"), "mine\n# dawnwatch\n/audit/\n");

    // Without the training images, the checkpoints or any data, the stored logits are left.
    for (gone, cause) in [("data/train", "training images cannot be had"), ("data", "does not exist")] {
        scratch.remove(gone);
        let output = scratch.run("dawnwatch audit run").ends(0).output();
        assert!(output.contains("Only the validation labels") && output.contains(cause), "{output}");
        assert_eq!(rows(&scratch, "run/audit/labels.tsv")[1], expected[2]);
        assert!(!scratch.has("run/audit/duplicates.tsv"));
    }
}

#[test]
fn identical_files_are_reported_unasked_once_that_is_cheap_beside_the_run() {
    let scratch = with_faults();
    scratch.run(&format!("{LEARN} --mode train --train_epochs 1")).ends(0);
    scratch.run("dawnwatch audit run").ends(1).says("To score it: dawnwatch eval run");
    let start: f64 = scratch.text("run/START").trim().parse().unwrap();
    scratch.write("run/START", (start - 3600.0).to_string());
    let warning = "1 of the 42 validation images is among the training images";
    scratch.run(EVALUATE).ends(0).says(warning);
    assert!(
        scratch.run("dawnwatch report run").output().contains(warning)
            && scratch.text("run/report.html").contains(warning)
    );
    assert!(!scratch.run(EVALUATE).ends(0).log().contains(warning));
}
