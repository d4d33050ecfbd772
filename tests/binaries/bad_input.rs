//! Mistakes are named, with their remedy, before anything is written.

use crate::support::*;

#[test]
fn a_bad_command_writes_nothing() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("empty")).unwrap();
    scratch.write("flat/a.png", scratch.bytes("data/val/ant/16.png"));
    scratch.write("one/ant/a.png", scratch.bytes("data/val/ant/16.png"));
    scratch.write("two.txt", "ant\nbee\n");
    scratch.write("typo.toml", "train_epoch = 3\n");
    for (flags, status, words) in [
        ("--data_dir nowhere", 1, "nowhere does not exist; check --data_dir"),
        ("--data_dir empty", 1, "is empty. Give a folder"),
        ("--data_dir flat", 1, "no class folders"),
        ("--data_dir one --val_split 0", 1, "two or more"),
        ("--data_dir two.txt", 1, "is a file"),
        ("--classes two.txt", 1, "cat is not among the classes"),
        ("--classes missing.txt", 1, "missing.txt"),
        ("--num_label_classes 10", 1, "has 3 classes"),
        ("--train_batch_size 64", 1, "more than the 48 training images"),
        ("--phases 0:8,5:12", 1, "would never begin"),
        ("--phases 0:8x12", 2, "only squares"),
        ("--phases 1:8", 2, "must begin at epoch 0"),
        ("--phases 8,12", 2, "0:16,2:24,4:32"),
        ("--model vgg", 2, "resnet20"),
        ("--train_epochs -1", 2, "above 0"),
        ("--train_epoch 3", 2, "--train_epochs"),
        ("--seed", 2, "--seed needs a value"),
        ("--config typo.toml", 2, "did you mean `train_epochs`"),
        ("--save_checkpoints_steps 1 --save_checkpoints_secs 1", 2, "cannot be used with"),
        ("--model_dir two.txt", 1, "two.txt"),
    ] {
        scratch.run(&format!("{TRAIN} {flags}")).ends(status).says(words);
        assert!(!scratch.has("run"), "{flags}");
    }
    scratch.run("trainer --recipe cifar10-resnet56").ends(2).says("--data_dir");
    scratch.run("evaluator").ends(2).says("--model_dir");
    assert!(!scratch.has("runs"));
}

#[test]
fn help_shows_only_the_modes_flags() {
    let scratch = Scratch::new();
    let shows = |command: &str| {
        let help = scratch.run(command).ends(0).output();
        ["--momentum", "--eval_timeout", "Example:"].map(|words| help.contains(words))
    };
    assert_eq!(shows("trainer --help"), [true, false, true]);
    assert_eq!(shows("evaluator -h"), [false, true, true]);
    assert_eq!(shows("trainer --mode eval --help"), [false, true, true]);
    assert_eq!(shows("evaluator --help --mode=train_and_eval"), [true, true, true]);
}

#[test]
fn a_download_with_the_wrong_checksum_is_refused() {
    let mirror = serve(vec![("/cifar-10-binary.tar.gz", b"abc".into())]);
    let scratch = Scratch::new();
    scratch.run(&format!("trainer --dataset cifar10 --dataset_mirror {mirror}")).ends(1).says("MD5");
    assert!(scratch.names("cache/datasets", "").is_empty() && !scratch.has("runs"));
}

#[test]
fn each_binary_tells_its_version() {
    for (name, path) in [("trainer", env!("CARGO_BIN_EXE_trainer")), ("evaluator", env!("CARGO_BIN_EXE_evaluator"))] {
        let expected = format!("{name} {}\n", env!("CARGO_PKG_VERSION"));
        let output = std::process::Command::new(path).arg("--version").output().unwrap();
        assert!(output.status.success());
        assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    }
}
