"""`dawnwatch run` on real trainers, with no flag and no edit."""

import csv
import json
import re
import sys
from pathlib import Path

import pytest
from conftest import shared, table
from real_trainers.cases import CASES
from real_trainers.photos import Photos, write_photos
from real_trainers.sources import ORIGINS, default_folder, find_script
from watched import SCRIPTS, assert_rows, assert_scored_alike, printed, script, sections, watch

BIN = Path(sys.executable).parent


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched") / "data"
    write_photos(Photos("data", train=20, val=11), shared("imagenet-sample/val"), folder)
    return folder


def only_run(folder):
    (run,) = (folder / "dawnwatch-runs").iterdir()
    return run


def watch_case(name, data, folder):
    case = next(case for case in CASES if case.name == name)
    path = find_script(case.script, default_folder())
    if path is None:
        pytest.skip(f"{default_folder() / case.script} is missing; it is {ORIGINS[case.script]}")
    (folder / "work").mkdir()
    (folder / data.name).symlink_to(data)
    return watch(folder / "work", *case.command(path, data))


@pytest.mark.parametrize("name", ["timm", "timm-ema"])
def test_timm(tmp_path, data, name):
    log = watch_case(name, data, tmp_path)[1]
    tables = {"": {}} | ({"ema": {}} if "ema" in name else {})
    # The last batch's line has the mean over all.
    for suffix, top1 in re.findall(r"Test( \(EMA\))?: \[ *[1-9]\d*/\d+\].*?Acc@1: +\S+ \( *(\S+)\)", log):
        rows = tables["ema" if suffix else ""]
        rows[len(rows) + 1] = float(top1)
    assert_rows(only_run(tmp_path / "work"), tables)
    assert_scored_alike(only_run(tmp_path / "work"))


def test_torchvision(tmp_path, data):
    output = watch_case("torchvision", data, tmp_path)[0]
    top1 = map(float, re.findall(r"Test: +Acc@1 ([\d.]+) Acc@5", output))
    run = only_run(tmp_path / "work")
    assert_rows(run, {"": dict(enumerate(top1, 1))})
    assert_scored_alike(run)
    assert table(next(run.glob("eval_again/predictions-*")))[0]["image"] == "ant/0.jpg"
    assert json.loads((run / "eval/classes.json").read_text())["classes"][:2] == ["ant", "bee"]


@pytest.mark.parametrize("options", [[], ["compiled"]])
def test_lightning(tmp_path, options):
    output, _ = watch(tmp_path, *script("with_lightning", *options))
    assert list(printed(output)[""]) == [0.5, 1, 1.5, 2, 2.5, 3]
    assert_rows(only_run(tmp_path), printed(output))
    assert_scored_alike(only_run(tmp_path))


@pytest.mark.parametrize("options", [[], ["lora"]])
def test_hugging_face(tmp_path, data, options):
    output, _ = watch(tmp_path, *script("with_hugging_face", data / "train", *options))
    assert_rows(only_run(tmp_path), printed(output))
    assert_scored_alike(only_run(tmp_path), *["--engine=pytorch"] * len(options))


def test_accelerate(tmp_path):
    output, _ = watch(tmp_path, BIN / "accelerate", "launch", "--cpu", SCRIPTS / "with_accelerate.py")
    assert_rows(only_run(tmp_path), printed(output))
    assert_scored_alike(only_run(tmp_path), tolerance=0.03)


def test_each_fold_is_a_run(tmp_path, data):
    pytest.importorskip("albumentations")
    output, _ = watch(tmp_path, "--model_dir", "run", *script("with_folds", data / "train"))
    for folder, part in zip([tmp_path / "run", tmp_path / "run/run-2"], sections(output).values(), strict=True):
        assert_rows(folder, printed(part))
        assert_scored_alike(folder)


def test_two_ranks_give_the_top1_of_one_process(tmp_path):
    output, _ = watch(tmp_path, BIN / "torchrun", "--standalone", "--nproc-per-node=2", SCRIPTS / "two_ranks.py", "3")
    assert_rows(only_run(tmp_path), printed(output))
    assert json.loads((only_run(tmp_path) / "eval/scores/3.json").read_text())["images"] == 61
    assert_scored_alike(only_run(tmp_path))


def test_two_ranks_stop_together(tmp_path):
    command = [BIN / "torchrun", "--standalone", "--nproc-per-node=2", SCRIPTS / "two_ranks.py", "50"]
    output, log = watch(tmp_path, "--target=top1=60", "--stop_at_target", *command)
    top1 = list(printed(output)[""].values())
    assert top1[-1] >= 60 > max(top1[:-1]) and "Traceback" not in log
    assert_rows(only_run(tmp_path), printed(output))


def test_fastai(tmp_path, data):
    pytest.importorskip("fastai.vision.all", exc_type=ImportError)
    output, _ = watch(tmp_path, *script("with_fastai", data / "train"))
    assert_rows(only_run(tmp_path), printed(output))
    assert_scored_alike(only_run(tmp_path))


def test_ultralytics(tmp_path, data):
    if not (BIN / "yolo").exists():
        pytest.skip("ultralytics is not installed")
    options = f"model=yolo11n-cls.yaml data={data} epochs=3 imgsz=32 batch=16 workers=0 plots=False project={tmp_path}"
    variables = {"YOLO_CONFIG_DIR": str(tmp_path)}
    watch(tmp_path, BIN / "yolo", "classify", "train", *options.split(), variables=variables)
    with (tmp_path / "train/results.csv").open() as file:
        own = {float(row["epoch"]): 100 * float(row["metrics/accuracy_top1"]) for row in csv.DictReader(file)}
    # It ends by validating its best checkpoint, as another model.
    for path in only_run(tmp_path).glob("results_*.tsv"):
        path.unlink()
    assert_rows(only_run(tmp_path), {"": own})
    assert_scored_alike(only_run(tmp_path))
