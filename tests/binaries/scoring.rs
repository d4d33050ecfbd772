//! What the evaluator makes of a finished run.

use crate::support::*;

#[test]
fn each_checkpoint_is_scored_once_at_its_own_size_on_every_image() {
    let scratch = Scratch::trained();
    let output = scratch.run(&format!("{EVALUATE} --eval_batch_size 4")).ends(0).output();
    assert!(output.starts_with(HEADER) && output == scratch.text("run/results.tsv"));
    assert_eq!(scratch.epochs(), ["1", "2", "3"]);
    let scores = || [6, 12, 18].map(|step| scratch.score(step));
    let first = scores();
    assert_eq!(first.each_ref().map(|score| score["image_size"].as_u64().unwrap()), [8, 8, 12]);
    assert!(first.iter().all(|score| score["images"] == 21 && score["per_class"]["images"][2] == 7));

    assert_eq!(scratch.run(EVALUATE).ends(0).output(), output);
    assert_eq!(scores(), first);
}

#[test]
fn predictions_agree_with_the_score() {
    let scratch = Scratch::trained();
    scratch.run(&format!("{EVALUATE} --save_predictions")).ends(0);
    let table = "run/eval/predictions-18.tsv";
    assert!(scratch.text(table).starts_with("image\tlabel\ttop5\ttop5_logits\nant/16.png\t0\t"));
    let pairs = scratch.column(table, 1).into_iter().zip(scratch.column(table, 2));
    assert_eq!(scratch.score(18)["top1_correct"], pairs.filter(|(label, top)| top.starts_with(label)).count());
}

#[test]
fn streaming_and_caching_give_the_same_scores() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    scratch.run(&format!("{EVALUATE} --cache_mb 0 --eval_name streamed")).ends(0);
    assert_eq!(scratch.json("run/eval_streamed/scores/12.json")["loss"], scratch.score(12)["loss"]);
}

#[test]
fn a_named_evaluation_elsewhere_leaves_the_model_directory_alone() {
    let scratch = Scratch::trained();
    let before = scratch.names("run", "");
    scratch.run(&format!("{EVALUATE} --output_dir out --eval_name big --image_size 16")).ends(0);
    assert_eq!(scratch.column("out/results_big.tsv", 0), ["1", "2", "3"]);
    assert_eq!(scratch.json("out/eval_big/scores/6.json")["image_size"], 16);
    assert_eq!(scratch.names("run", ""), before);
}

#[test]
fn a_copied_run_keeps_its_hours() {
    let scratch = Scratch::trained();
    scratch.run("cp -r run copy").ends(0);
    scratch.write("copy/START", format!("\u{feff} {}\r\n\r\n", scratch.text("run/START").trim().replace('.', ",")));
    scratch.run(EVALUATE).ends(0);
    scratch.run(&format!("{EVALUATE} --model_dir copy")).ends(0);
    assert_eq!(scratch.text("copy/results.tsv"), scratch.text("run/results.tsv"));
}

#[test]
fn other_data_or_preprocessing_is_never_mixed_into_old_rows() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    let table = scratch.text("run/results.tsv");
    scratch.run(&format!("{EVALUATE} --image_size 16")).ends(1).says("--eval_name");
    scratch.write("reordered.txt", "bee\nant\ncat\n");
    scratch.run(&format!("{EVALUATE} --classes reordered.txt --eval_name other")).ends(1).says("keep that order");
    scratch.remove("data/val/bee/20.png");
    scratch.run(EVALUATE).ends(1).says("other validation images");
    assert_eq!(scratch.text("run/results.tsv"), table);
}

#[test]
fn skipped_checkpoints_are_filled_in_by_a_plain_run() {
    for flag in ["--latest_only", "--throttle_secs 1000"] {
        let scratch = Scratch::trained();
        scratch.run(&format!("{EVALUATE} {flag}")).ends(0).says("2 skipped");
        assert_eq!(scratch.epochs(), ["3"]);
        scratch.remove(&checkpoint(6));
        scratch.run(EVALUATE).ends(0);
        assert_eq!((scratch.epochs(), &scratch.score(6)["status"]), (vec!["2".into(), "3".into()], &"skipped".into()));
    }
}

#[test]
fn a_partial_score_is_marked_and_later_completed() {
    let scratch = Scratch::trained();
    scratch.run(&format!("{EVALUATE} --eval_steps 2 --eval_batch_size 3")).ends(0);
    assert!(
        scratch.score(18)["partial"] == true
            && scratch.score(18)["per_class"]["images"] == serde_json::json!([2, 2, 2])
    );
    assert_eq!((scratch.epochs().len(), scratch.column("run/results.partial.tsv", 0).len()), (0, 3));
    scratch.run(EVALUATE).ends(0);
    assert!(scratch.epochs().len() == 3 && !scratch.has("run/results.partial.tsv"));
}
