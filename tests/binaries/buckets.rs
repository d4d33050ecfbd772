//! Model directories and data in a bucket, on a real S3 server.

use rustix::process::Signal;

use crate::s3_server::{KEY_ID, S3Server, SECRET};
use crate::support::*;

#[test]
fn addresses_that_cannot_work_are_refused_unshown() {
    let scratch = Scratch::new();
    assert!(
        !scratch
            .run(&format!("{TRAIN} --model_dir s3://key:hush@runs/a"))
            .ends(2)
            .says("no credentials")
            .log()
            .contains("hush")
    );
    scratch.run(&format!("{TRAIN} --model_dir az://runs/a")).ends(1).says("az:// addresses are not supported");
    scratch.run(&format!("{EVALUATE} --model_dir s3://")).ends(1).says("names no bucket");
    scratch.run(&format!("{TRAIN} --model_dir s3:/runs/a")).ends(2).says("two slashes");
    scratch.run(&format!("{TRAIN} --classes s3://runs/classes.txt")).ends(1).says("a local file");
    let keys = "env AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test";
    scratch
        .run(&format!("{keys} AWS_ENDPOINT_URL_S3=127.0.0.1:9 {EVALUATE} --model_dir s3://runs/a"))
        .ends(1)
        .says("http://HOST:PORT");
    let misplaced =
        format!(r#"env GOOGLE_APPLICATION_CREDENTIALS='{{"private_key": "hush"}}' {EVALUATE} --model_dir gs://runs/a"#);
    assert!(!scratch.run(&misplaced).ends(1).says("takes a file's path").log().contains("hush"));
    assert_eq!(scratch.names("", ":"), [""; 0]);
}

#[test]
#[ignore = "needs SeaweedFS's weed"]
fn a_bucket_gives_a_local_runs_rows_through_a_restart_and_past_a_page() {
    let mut server = S3Server::new();
    let local = Scratch::new();
    let [here, there] = [(); 2].map(|()| Scratch::new());
    // A listing's first page, of the data and of the run alike, then holds nothing of use.
    for index in 0..1010 {
        picture(0, index).save(local.path(&format!("data/train/ant/more-{index}.png"))).unwrap();
        server.put(&format!("run/filler-{index}"), b"x");
    }
    server.upload(&local, "data");
    let train = format!("{TRAIN} --phases 0:8 --train_steps 40 --save_checkpoints_steps 2 --keep_checkpoint_max 3");
    local.run(&format!("{train} --mode train_and_eval")).ends(0);

    let env = server.env();
    let bucket = "--model_dir s3://runs/run";
    let mut evaluator = there.start(&format!("{env} {EVALUATE} {bucket} --poll_interval 0.2"));
    let mut trainer = here.start(&format!("{env} {train} {bucket} --data_dir s3://runs/data"));
    trainer.says("saved model.ckpt-4.").signal(Signal::STOP);
    evaluator.says("(step 2,");
    server.kill();
    trainer.signal(Signal::CONT);
    trainer.says("Trying again");
    evaluator.says("Trying again");
    server.start();
    trainer.ends(0).says("answers again").says("copying 1079 files");
    // Of the training images it needs only one a class.
    evaluator.ends(0).says("20 checkpoints scored").says("copying 24 files");

    for name in [
        "results.tsv",
        "model.ckpt-40.safetensors",
        "export/final/model.safetensors",
        "run.json",
        "train/journal.jsonl",
    ] {
        server.download(&format!("run/{name}"), &local);
    }
    assert_eq!(local.accuracies("fetched/run/results.tsv"), local.accuracies("run/results.tsv"));
    assert_eq!(evaluator.output(), local.text("fetched/run/results.tsv"));
    assert!(local.weights("fetched/run", 40) == local.weights("run", 40));
    assert!(local.tensors("fetched/run/export/final/model.safetensors") == local.weights("run", 40));
    assert_eq!(local.text("fetched/run/train/journal.jsonl").matches("saved").count(), 20);
    let written = [trainer.log(), evaluator.log(), local.text("fetched/run/run.json")].concat();
    assert!(written.contains("s3://runs/data") && !written.contains(SECRET) && !written.contains(KEY_ID));
}

#[test]
#[ignore = "needs SeaweedFS's weed"]
fn every_mode_takes_a_bucket_and_large_files_go_in_parts() {
    let server = S3Server::new();
    let scratch = Scratch::new();
    let run = |line: &str| scratch.run(&format!("{} {line}", server.env()));
    // Its checkpoints have 45 MB.
    let large = format!("{TRAIN} --model resnet18 --phases 0:32 --train_steps");
    scratch.run(&format!("{large} 2")).ends(0);
    run(&format!("{large} 1 --model_dir s3://runs/run")).ends(0);
    run(&format!("{large} 2 --model_dir s3://runs/run")).ends(0).says("resuming from step 1");
    server.download("run/model.ckpt-2.safetensors", &scratch);
    assert!(scratch.weights("fetched/run", 2) == scratch.weights("run", 2));

    let table = run(&format!("{TRAIN} --mode train_and_eval --model_dir s3://runs/small/")).ends(0).output();
    assert_eq!((table.lines().count(), &table), (4, &server.text("small/results.tsv")));
    server.put("small/results.tsv", b"sorted");
    run(&format!("{EVALUATE} --model_dir s3://runs/small")).ends(0).says("is kept as");
    assert_eq!(server.text("small/results.tsv"), table);
    run(&format!("{EVALUATE} --model_dir s3://runs/small --output_dir copy")).ends(0);
    assert_eq!(scratch.text("copy/results.tsv"), table);
    let google = format!("{} {EVALUATE} --model_dir gs://runs/small --output_dir google", server.google_env());
    assert_eq!(scratch.run(&google).ends(0).output(), table);
    assert!(
        run("evaluator --mode report s3://runs/small s3://runs/small/results.tsv")
            .ends(0)
            .output()
            .contains("finished; 3 scored")
    );
    run("evaluator --mode export --model_dir s3://runs/small --output s3://runs/out/model.onnx").ends(0);
    assert!(server.get("out/model.onnx").unwrap() == scratch.bytes("copy/export/best/model.onnx"));
    let last = table.lines().last().unwrap().split('\t').nth(2).unwrap();
    assert!(run("evaluator --device cpu --checkpoint s3://runs/small/export/final").ends(0).output().contains(last));

    scratch.write("score.sh", r#"test -s "$1" && echo '{"images": 4, "top1_correct": 1, "top5_correct": 4}'"#);
    run(&format!("{EVALUATE} --model_dir s3://runs/small --eval_name own --eval_command 'sh score.sh'")).ends(0);
    server.put("theirs/checkpoint-5/inner/weights", b"1");
    scratch.write("folder.sh", scratch.text("score.sh").replace("$1", "$1/inner/weights"));
    let theirs = "--model_dir s3://runs/theirs --steps_per_epoch 5 --image_size 8 --once --eval_command 'sh folder.sh'";
    run(&format!("AWS_ACCESS_KEY_ID='{KEY_ID}\n' {EVALUATE} {theirs}")).ends(0).says("1 checkpoint scored");
    let benchmark = "trainer --mode benchmark --use_synthetic_data --device cpu --train_steps 4 --train_batch_size 2 --output_dir s3://runs/bench";
    run(benchmark).ends(0);
    run(&format!("{benchmark} --baseline s3://runs/bench --max_regression 99.9%"))
        .says("the summaries are in s3://runs/bench");

    for (wrong, cause) in
        [("AWS_SECRET_ACCESS_KEY=wrong-secret", "SignatureDoesNotMatch"), ("AWS_ACCESS_KEY_ID=wrong-key", "403")]
    {
        let log = run(&format!("{wrong} {TRAIN} --model_dir s3://runs/other"))
            .ends(1)
            .says(cause)
            .says("AWS_ACCESS_KEY_ID")
            .log();
        assert!(!["wrong-", KEY_ID, SECRET].iter().any(|secret| log.contains(secret)), "{log}");
    }
    // Unsigned requests may only read.
    let log = run(&format!("AWS_SKIP_SIGNATURE=true {EVALUATE} --model_dir s3://runs/small"))
        .ends(1)
        .says("--output_dir")
        .log();
    assert!(!log.contains("Trying again"), "{log}");
    run(&format!("{EVALUATE} --model_dir s3://absent/run")).ends(1).says("NoSuchBucket");
    run(&format!("{TRAIN} --data_dir s3://runs/absent")).ends(1).says("holds nothing");
}

#[test]
#[ignore = "needs SeaweedFS's weed"]
fn leases_keep_out_a_second_writer_and_let_evaluators_share() {
    let server = S3Server::new();
    let scratch = Scratch::new();
    let start = |line: &str| scratch.start(&format!("{} {line} --model_dir s3://runs/run", server.env()));
    let train = format!("{TRAIN} --phases 0:8 --train_epochs 100000 --save_checkpoints_steps 1");
    let mut first = start(&format!("{train} {ENDLESS} --save_checkpoints_steps 100000"));
    first.says("training at");
    start(&train).ends(1).says(&format!("another trainer (process {}", first.id()));
    drop(first);
    // The holder was on this host, so its death is known at once.
    assert!(!start(&format!("{train} --train_steps 24")).ends(0).log().contains("waiting"));
    start(&format!("{EVALUATE} --output_dir one")).ends(0);

    let shared = format!("{EVALUATE} --shared --claim_secs 2 --threads 1");
    // One after the other, since an evaluator that starts beside others may get no checkpoint.
    let mut killed = start(&shared);
    killed.says("(step ").signal(Signal::KILL);
    let mut paused = start(&shared);
    paused.says("(step ").signal(Signal::STOP);
    for mut steady in [start(&shared), start(&shared)] {
        assert_eq!(steady.ends(0).output(), scratch.text("one/results.tsv"));
    }
    paused.signal(Signal::CONT);
    paused.ends(0);
    assert_eq!(server.text("run/results.tsv"), scratch.text("one/results.tsv"));
    assert!(server.get("run/export/best/model.onnx").unwrap() == scratch.bytes("one/export/best/model.onnx"));

    // A new run in the same place.
    for step in 1..=24 {
        server.delete(&checkpoint(step));
    }
    start(&format!("{train} --train_steps 2")).ends(0).says("starting a run");
    start(&shared).ends(0).says("the earlier run's scores are kept").says("2 checkpoints scored");
    assert_eq!((server.text("run/results.tsv").lines().count(), server.get("run/eval/scores/24.json")), (3, None));
}
