//! `--mode report`, `--target` and `--slices`. `tests/outside` opens the outputs in the real programs.

use serde_json::{Value, json};

use crate::support::*;

const REPORT: &str = "evaluator --mode report";

fn report(scratch: &Scratch, flags: &str, status: i32) -> Value {
    serde_json::from_str(&scratch.run(&format!("{REPORT} {flags} --format json")).ends(status).output()).unwrap()
}

fn with_tables() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("slow.tsv", format!("{HEADER}1\t1.0\t90\t99\n2\t2.0\t95\t99.5\n3\t3.0\t94.5\t99.9\n"));
    scratch.write("quick.csv", "\u{feff}My run;;\r\nHours;Epoch;Top1Accuracy\r\n\r\n0,25;1;93,99\r\n0,5;2;94\r\n");
    scratch.write("never.tsv", format!("{HEADER}1\t0.1\t50\t80\n"));
    scratch
}

#[test]
fn runs_that_differ_only_in_their_seed_share_a_row() {
    let scratch = Scratch::new();
    for (run, flags) in [("a", "--seed 1"), ("b", "--seed 2"), ("c", "--seed 3"), ("other", "--seed 4 --momentum 0.5")]
    {
        scratch.run(&format!("{TRAIN} --model_dir {run} --train_steps 2 --phases 0:8 {flags}")).ends(0);
        scratch.run(&format!("{EVALUATE} --model_dir {run}")).ends(0);
    }
    let flags = "a other b c a --target top5=99";
    let runs = report(&scratch, flags, 0);
    let mut hours = [0, 2, 3].map(|index| runs[index]["target"]["hours"].as_f64().unwrap());
    hours.sort_by(f64::total_cmp);
    let seeds = &runs[0]["seeds"];
    assert_eq!(seeds["hours"], json!({"median": hours[1], "range": [hours[0], hours[2]]}));
    assert_eq!([&seeds["paths"], &seeds["reached"]], [&json!(["a", "b", "c"]), &json!(3)]);
    assert!(runs[1]["seeds"].is_null() && runs[4]["seeds"].is_null() && runs[3]["seeds"] == *seeds);

    let text = scratch.run(&format!("{REPORT} {flags}")).ends(0).output();
    let row = text.lines().find(|line| line.ends_with("a, b, c")).expect(&text);
    assert!(
        row.contains(&format!("{:.6} ({:.6} to {:.6})", hours[1], hours[0], hours[2])) && row.contains("3 of 3"),
        "{text}"
    );
    scratch.run(&format!("{REPORT} {flags} --output page.html")).ends(0);
    assert!(scratch.text("page.html").contains("<td>3 of 3</td>"));

    scratch.run(&format!("{EVALUATE} --model_dir c --tta flip --rescore")).ends(0);
    assert_eq!(report(&scratch, flags, 0)[0]["seeds"]["paths"], json!(["a", "b"]));
}

#[test]
fn runs_are_ranked_by_their_time_to_the_target() {
    let scratch = with_tables();
    let runs = report(&scratch, "never.tsv slow.tsv --target top1=94 quick.csv --cost_per_hour 3", 5);
    let facts = |run: &Value| {
        json!([
            run["path"],
            run["rank"],
            run["rows"],
            run["best"]["top1"],
            run["target"]["hours"],
            run["target"]["cost"]
        ])
    };
    let expected = json!([
        ["never.tsv", 3, 1, 50.0, null, null],
        ["slow.tsv", 2, 3, 95.0, 2.0, 6.0],
        ["quick.csv", 1, 2, 94.0, 0.5, 1.5]
    ]);
    assert_eq!(Value::from_iter(runs.as_array().unwrap().iter().map(facts)), expected);

    let text =
        scratch.run(&format!("{REPORT} slow.tsv quick.csv --target 94 --num_eval_images 10000")).ends(0).output();
    assert!(
        text.contains("top-1 95.00% (94.56–95.41)") && text.contains("reached at epoch 2, 0.500000 hours (30m 00s)"),
        "{text}"
    );
    assert!(text.lines().any(|line| line.starts_with("1 ") && line.ends_with("quick.csv")), "{text}");
}

#[test]
fn bad_paths_and_flags_are_named() {
    let scratch = with_tables();
    for (flags, status, words) in [
        ("", 2, "nothing to report"),
        ("absent.tsv", 1, "absent.tsv"),
        ("data", 1, "no results.tsv"),
        ("quick.csv --target top5=93", 1, "no top-5 column"),
        ("slow.tsv --target top1=0.94", 2, "percentages"),
        ("slow.tsv --format xlsx", 2, "--output"),
        ("slow.tsv --format onnx", 2, "dawnwatch export"),
        ("slow.tsv --output ./slow.tsv", 2, "one of the files"),
        ("quick.csv --format dawnbench --author A", 2, "--author_email, --hardware"),
    ] {
        scratch.run(&format!("{REPORT} {flags}")).ends(status).says(words);
    }
    assert!(scratch.run(&format!("{REPORT} absent.tsv slow.tsv")).ends(1).output().contains("slow.tsv"));
    scratch.run("evaluator run").ends(2).says("--model_dir");
}

#[test]
fn a_submission_has_exactly_its_tasks_columns() {
    let scratch = with_tables();
    let submit = format!(
        "{REPORT} slow.tsv --format dawnbench --author 'A. Lab' --author_email a@example.org --hardware '1 V100' --model_name net --framework own"
    );
    scratch.run(&format!("{submit} --task cifar10 --output ten --cost_per_hour 3.06")).ends(0);
    assert_eq!(
        scratch.text("ten/a-lab_net_1-v100_own.tsv"),
        "epoch\thours\ttop1Accuracy\n1\t1\t90\n2\t2\t95\n3\t3\t94.5\n"
    );
    let entry = scratch.json("ten/a-lab_net_1-v100_own.json");
    assert_eq!(
        json!([entry["version"], entry["authorEmail"], entry["costPerHour"]]),
        json!(["v1.0", "a@example.org", 3.06])
    );
    scratch.run(&format!("{submit} --target top5=93 --output large")).ends(0);
    assert!(scratch.text("large/a-lab_net_1-v100_own.tsv").starts_with(HEADER));
    scratch.run(&submit.replace("slow.tsv", "never.tsv --task imagenet")).ends(5).says("missed");
}

#[test]
fn a_directory_shows_its_state_and_agrees_with_its_table() {
    let scratch = Scratch::trained();
    let state = |expected: Value| {
        let run = &report(&scratch, "run", 0)[0];
        assert_eq!(
            json!([
                run["state"],
                run["checkpoints"]["scored"],
                run["checkpoints"]["pending"],
                run["checkpoints"]["corrupt"]
            ]),
            expected
        );
    };
    state(json!(["finished", 0, 3, 0]));
    scratch.write(&checkpoint(6), "damaged");
    scratch.run(EVALUATE).ends(3);
    state(json!(["finished", 2, 0, 1]));
    let last = scratch.column("run/results.tsv", 2).pop().unwrap();
    let both = report(&scratch, &format!("run run/results.tsv --target top1={last}%"), 0);
    assert_eq!(both[0]["target"]["epoch"], both[1]["target"]["epoch"]);
    assert_eq!(both[0]["classes"][1]["name"], "bee");

    let mut trainer = scratch.start(&format!("{TRAIN} {ENDLESS}"));
    trainer.says("training at");
    state(json!(["running", 2, 0, 1]));
    drop(trainer);
    state(json!(["dead", 2, 0, 1]));
}

#[test]
fn stored_rows_reach_the_target_even_for_an_evaluator_that_prints_none() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    let partial = format!("{EVALUATE} --eval_steps 1 --eval_batch_size 2 --target top1=1");
    assert_eq!(scratch.run(&partial).ends(0).says("is reached at epoch 1").output(), "");
}

#[test]
fn the_target_is_announced_and_can_end_the_run() {
    let scratch = Scratch::new();
    let endless = format!("{TRAIN} --mode train_and_eval --train_epochs 100000");
    scratch
        .run(&format!("{endless} --target top1=30 --stop_at_target"))
        .ends(0)
        .says("is reached at epoch")
        .says("the run ends at step");
    let last = scratch.steps("run").pop().unwrap();
    assert_eq!(scratch.text("run/DONE"), format!("{last}\n"));
    assert_eq!(scratch.json("run/export/final/metrics.json")["step"], last);

    let further = format!("{endless} --train_steps {} --model_dir run", last + 2);
    scratch.run(&further).ends(0).says("resuming");
    assert_eq!(scratch.json("run/export/final/metrics.json")["step"], last + 2);
    scratch
        .run(&format!("{TRAIN} --mode train_and_eval --model_dir short --train_steps 1 --phases 0:8 --target 100"))
        .ends(5)
        .says("missed");
}

#[test]
fn slices_given_later_are_filled_in_and_add_up() {
    let scratch = Scratch::trained();
    scratch.run(EVALUATE).ends(0);
    let rows = ["ant", "bee", "cat"]
        .into_iter()
        .flat_map(|class| (16..23).map(move |index| format!("{class}/{index}.png;{}\n", class == "bee")));
    scratch.write("slices.csv", format!("image;flies\n{}", String::from_iter(rows)));
    let table = scratch.text("run/results.tsv");
    scratch.run(&format!("{EVALUATE} --slices slices.csv")).ends(0);
    let score = scratch.score(12);
    let flies = &scratch.score(12)["slices"][1];
    assert_eq!(
        json!([flies["value"], flies["images"], flies["top1_correct"]]),
        json!(["true", 7, score["per_class"]["top1_correct"][1]])
    );
    assert_eq!(scratch.text("run/results.tsv"), table);
    assert!(scratch.text("run/report.html").contains("By flies"));
    assert!(scratch.run(&format!("{REPORT} run")).ends(0).output().contains("flies = true"));
}

#[test]
fn the_page_is_kept_current_and_a_saved_workbook_is_not_lost() {
    let scratch = Scratch::trained();
    scratch.remove("run/DONE");
    scratch.remove("run/train/journal.jsonl");
    scratch.rename(&checkpoint(18), "held");
    let mut evaluator = scratch.start(EVALUATE);
    wait_until("the page has two rows", || {
        scratch.text("run/report.html").contains("2 scored") && scratch.has("run/results.xlsx")
    });
    evaluator.says("Waiting for it to resume");
    // Long enough for the workbook to follow the page.
    std::thread::sleep(std::time::Duration::from_millis(500));
    scratch.write("run/results.xlsx", "with my notes");
    scratch.rename("held", &checkpoint(18));
    evaluator.ends(0);
    assert!(scratch.text("run/report.html").contains("finished; 3 scored"));
    let kept = scratch.names("run", "kept");
    assert_eq!(Vec::from_iter(kept.iter().map(|name| scratch.text(&format!("run/{name}")))), ["with my notes"]);
}
