//! The `dawnwatch` command.

use crate::support::*;

#[test]
fn each_mode_is_a_first_word_and_the_folder_needs_no_flag() {
    let scratch = Scratch::new();
    let flags = TRAIN.replace("trainer ", "").replace("--model_dir run", "");
    let table = scratch.run(&format!("dawnwatch train_and_eval run {flags}")).ends(0).output();
    assert_eq!(table, scratch.text("run/results.tsv"));
    for same in
        ["dawnwatch eval run", "dawnwatch eval --device cpu run", "dawnwatch evaluator --model_dir run", EVALUATE]
    {
        assert_eq!(scratch.run(same).ends(0).output(), table, "{same}");
    }
    let report = scratch.run("evaluator --mode report run").ends(0).output();
    assert_eq!(scratch.run("dawnwatch report run").ends(0).output(), report);
    scratch.run("dawnwatch export run --output model.onnx").ends(0);
    assert!(scratch.bytes("model.onnx") == scratch.bytes("run/export/best/model.onnx"));
    let benchmark =
        "dawnwatch benchmark --use_synthetic_data --device cpu --train_steps 4 --train_batch_size 2 --output_dir bench";
    scratch.run(benchmark).ends(0).says("the summaries are in");
}

#[test]
fn mistakes_are_named() {
    let scratch = Scratch::empty();
    for (line, words) in [
        ("dawnwatch", "dawnwatch eval runs/mine"),
        ("dawnwatch evl run", "a similar subcommand exists: 'eval'"),
        ("dawnwatch train run photos", "give the images with --data_dir"),
        ("dawnwatch eval run --model_dir other", "'[MODEL_DIR]' cannot be used with '--model_dir <DIR>'"),
        ("dawnwatch eval run --checkpoint best.pt", "cannot be used with '--checkpoint <FILE>'"),
        ("dawnwatch eval run --mode train", "unexpected argument '--mode'"),
        ("dawnwatch train --train_epochs -1", "negative number"),
        ("dawnwatch eval --datadir photos", "--data_dir"),
        ("dawnwatch train --resnet_depth 50", "CHANGELOG.md"),
        ("dawnwatch eval run --noonce", "CHANGELOG.md"),
        ("dawnwatch eval run --network resnet50", "timm:NAME"),
        ("dawnwatch eval s3://key:hush@runs/a", "no credentials"),
        ("dawnwatch eval run s3://key:hush@runs/a", "no credentials"),
    ] {
        scratch.run(line).ends(2).says(words);
    }
    scratch.write("photos/cat/1.png", "");
    scratch.run("dawnwatch eval run photos --once").ends(1).says("If it holds the images, give it as --data_dir");
    assert!(scratch.run("dawnwatch eval -h").ends(0).output().contains("dawnwatch eval [OPTIONS] [MODEL_DIR]"));
    assert!(scratch.run("dawnwatch --version").ends(0).output().starts_with("dawnwatch "));
}

#[test]
fn bash_completes_a_modes_own_flags_and_their_values() {
    let scratch = Scratch::empty();
    scratch.write("completions", scratch.run("dawnwatch completions bash").ends(0).output());
    let complete = |before: &str, word: &str| {
        let words = format!("COMP_WORDS=(dawnwatch {before} {word}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))");
        let call = format!("_dawnwatch dawnwatch {word} {}", before.rsplit(' ').next().unwrap());
        scratch.run(&format!("bash -c '. ./completions; {words}; {call}; echo ${{COMPREPLY[@]}}'")).ends(0).output()
    };
    assert_eq!(complete("", "ev"), "eval\n");
    assert_eq!(complete("eval", "--netw"), "--network\n");
    assert_eq!(complete("train", "--netw"), "\n");
    assert_eq!(complete("eval --engine", "py"), "pytorch\n");
    for shell in ["zsh", "fish", "powershell"] {
        assert!(scratch.run(&format!("dawnwatch completions {shell}")).ends(0).output().contains("eval_timeout"));
    }
}
