"""A model directory that TensorFlow wrote, against TensorFlow's own results."""

import json
import os
import shutil

import numpy as np
import pytest
from conftest import predict, run, table, top5, unpacked

FAST = ["--mode", "eval", "--use_fast_lr", "--train_batch_size", 1024]
PARTS = (".index", ".data-00000-of-00001")


@pytest.fixture(scope="module")
def tf(tmp_path_factory):
    return unpacked("tf-resnet18-run", tmp_path_factory)


def evaluate(tf, output, *flags, model_dir=None, status=0):
    places = ["--model_dir", model_dir or tf / "model_dir", "--data_dir", tf / "data", "--output_dir", output]
    return run("evaluator", *FAST, *places, *flags, status=status).stderr


def linked(tf, folder, steps):
    folder.mkdir()
    for step in steps:
        for part in PARTS:
            os.link(tf / f"model_dir/model.ckpt-1251{part}", folder / f"model.ckpt-{step}{part}")
    return folder


def test_rows_and_logits_are_tensorflows(tf, tmp_path):
    evaluate(tf, tmp_path, "--once", "--save_predictions")
    expected = [row for row in table(tf / "expected-accuracy.tsv") if row["trained_at"] == row["scored_at"]]
    columns = ("hours", "top1Accuracy", "top5Accuracy")
    rows = table(tmp_path / "results.tsv")
    assert [[row[c] for c in columns] for row in rows] == [[row[c] for c in columns] for row in expected]
    assert [row["epoch"] for row in rows] == ["1", "18", "19.0016", "42.004"]
    for row in expected:
        theirs = [
            r for r in table(tf / "expected-logits.tsv") if (r["step"], r["size"]) == (row["step"], row["scored_at"])
        ]
        pairs = zip(map(top5, table(tmp_path / f"eval/predictions-{row['step']}.tsv")), theirs, strict=True)
        errors = [np.abs(ours - np.array(r["logits"].split(","), float)[classes]) for (classes, ours), r in pairs]
        print(f"step {row['step']}, {row['scored_at']} px: mean logit difference {np.mean(errors):.3f}")
        assert np.mean(errors) < 0.11


def test_the_scripts_command_line_ends_by_itself_and_can_have_its_boundary(tf, tmp_path):
    tpu = ["--tpu=grpc://unused", "--use_tpu=False", "--num_cores", 8, "--notranspose_input", "--precision=bfloat16"]
    log = evaluate(tf, tmp_path, *tpu, "--iterations_per_loop=1251", "--eval_batch_size=1024", "--phase_boundary=next")
    assert log.count("--use_tpu") == 1 and "warning" not in log
    assert [float(row["top1Accuracy"]) for row in table(tmp_path / "results.tsv")] == pytest.approx(
        [100, 62, 100, 100], abs=4
    )


def test_the_scripts_command_line_trains_too(tf, tmp_path):
    (tmp_path / "data").mkdir()
    for shard in (tf / "data").iterdir():
        for name in (shard.name, shard.name.replace("validation", "train")):
            os.link(shard, tmp_path / "data" / name)
    flags = ["--data_dir", tmp_path / "data", "--model_dir", tmp_path / "run", "--nouse_tpu", "--resnet_depth=18"]
    flags += ["--train_batch_size=4", "--train_steps=2", "--iterations_per_loop=1", "--num_train_images=50"]
    flags += ["--use_fast_lr", "--data_dir_small", tmp_path / "data", "--data_format=channels_last"]
    run("trainer", "--mode=train", *flags)
    assert run("trainer", "--mode=eval", *flags).stdout.count("\n") == 3


def test_phases_end_where_its_trainer_ended_them(tf, tmp_path):
    steps = {0: 128, 22520: 128, 22521: 224, 51296: 224, 51297: 288}
    evaluate(tf, tmp_path, "--eval_steps=1", "--eval_batch_size=2", model_dir=linked(tf, tmp_path / "run", steps))
    assert {
        step: json.loads((tmp_path / f"eval/scores/{step}.json").read_text())["image_size"] for step in steps
    } == steps


def test_a_plain_copy_gets_no_hours(tf, tmp_path):
    shutil.copytree(tf / "model_dir", tmp_path / "copy", copy_function=shutil.copy)
    log = evaluate(tf, tmp_path, "--once", "--eval_steps=1", "--eval_batch_size=2", model_dir=tmp_path / "copy")
    assert [row["hours"] for row in table(tmp_path / "results.partial.tsv")] == [""] * 4 and "plain copy" in log


def test_half_written_and_damaged_bundles_get_no_row(tf, tmp_path):
    folder = linked(tf, tmp_path / "run", [1, 2, 3, 4])

    def rewrite(name, change):
        content = (folder / name).read_bytes()
        (folder / name).unlink()
        (folder / name).write_bytes(change(content))

    rewrite(f"model.ckpt-1{PARTS[0]}", lambda content: content[:3000])
    rewrite(f"model.ckpt-2{PARTS[1]}", lambda content: bytes([content[0] ^ 1]) + content[1:])
    (folder / f"model.ckpt-3{PARTS[1]}").unlink()
    log = evaluate(tf, tmp_path, "--once", "--settle_secs=0", model_dir=folder, status=3)
    assert "index is cut short" in log and "fails its checksum" in log and "00001 is missing" in log
    assert len(table(tmp_path / "results.tsv")) == 1


def test_one_bundle_is_scored_and_fine_tuned(tf, tmp_path, photos):
    bundle = tf / "model_dir/model.ckpt-1251"
    rows = predict(tmp_path, bundle, "--data_dir", tf / "data", "--image_size=128")
    assert [top5(row)[0][0] for row in rows] == [int(row["label"]) for row in rows]
    flags = ["--data_dir", photos / "val", "--image_size=32", "--train_steps=2", "--model_dir", tmp_path / "run"]
    assert run("trainer", "--mode=train_and_eval", "--init_checkpoint", bundle, *flags).stdout.count("\n") >= 2
