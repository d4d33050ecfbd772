//! Runs that cannot be scored are named for what they are, whether or not the evaluator would wait for more.

use crate::other_trainers::{FOREIGN, TABLE, plain, write_at};
use crate::support::*;

const ULTRALYTICS_ARGS: &str = "task: classify\nmode: train\nimgsz: 224\nexist_ok: false\n";

#[test]
fn the_format_is_named_at_once() {
    for (name, words) in [
        ("global_step10/mp_rank_00_model_states.pt", "theirs/zero_to_fp32.py theirs whole --tag global_step10"),
        (
            "lightning_logs/version_0/checkpoints/epoch=0-step=4.ckpt/checkpoint/zero_pp_rank_0_mp_rank_00_model_states.pt",
            "of DeepSpeed",
        ),
        ("out/checkpoint-500/pytorch_model_fsdp_0/__0_0.distcp", "(.distcp)"),
        ("epoch_0/pytorch_model_fsdp_rank0.bin", "FULL_STATE_DICT"),
    ] {
        let scratch = Scratch::new();
        write_at(&scratch, name, "a share", 0);
        for once in ["", "--once"] {
            scratch.run(&format!("{FOREIGN} {once}")).ends(1).says(words).says("`dawnwatch run`");
        }
    }
}

#[test]
fn ultralytics_is_known_before_its_first_checkpoint() {
    let scratch = Scratch::new();
    scratch.write("theirs/classify/train/args.yaml", ULTRALYTICS_ARGS);
    std::fs::create_dir(scratch.path("theirs/classify/train/weights")).unwrap();
    for flags in ["", "--once", "--model_dir theirs/classify/train"] {
        scratch.run(&format!("{FOREIGN} {flags}")).ends(1).says("a run of Ultralytics").says("`dawnwatch run`");
    }
}

#[test]
fn shards_do_not_hide_what_can_be_read() {
    let scratch = Scratch::new();
    write_at(&scratch, "old/step_5/__0_0.distcp", "a share", 0);
    write_at(&scratch, "new/epoch_1.pt", plain(), 900);
    scratch.run(FOREIGN).ends(0);
    assert_eq!(scratch.column("theirs/new/results.tsv", 0), ["1"]);
}

#[test]
fn an_unusable_trainer_state_is_named() {
    let scratch = Scratch::new();
    let save = |step: u64, state: &str| {
        write_at(&scratch, &format!("checkpoint-{step}/model.safetensors"), plain(), 60 * step);
        write_at(&scratch, &format!("checkpoint-{step}/trainer_state.json"), state, 60 * step);
    };
    for (state, cause) in [("{\"epoch\": 1,\n}", "is not valid JSON"), ("{\"epoch\": null}", "has no `epoch`")] {
        save(5, state);
        scratch.run(FOREIGN).ends(1).says(&format!("checkpoint-5/trainer_state.json {cause}"));
    }
    save(5, r#"{"epoch": 1, "global_step": 5}"#);
    save(10, r#"{"epoch": 2, "glo"#);
    scratch.run(FOREIGN).ends(0).says("checkpoint-10/trainer_state.json is not valid JSON");
    assert_eq!(scratch.column(TABLE, 0), ["1", "2"]);
}
