"""`dawnwatch audit`, `--average` and `dawnwatch export` after scripts that know nothing of them, on photographs."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from conftest import shared, table
from PIL import Image, ImageOps
from real_trainers.photos import Photos, write_photos
from safetensors.torch import load_file
from test_exports import in_onnx_runtime
from torch.optim.swa_utils import AveragedModel
from torchvision import datasets, transforms
from trained_runs import Trainer, Way
from watched import assert_rows, environment, printed, script, watch

RUN = "dawnwatch-runs/with_photographs-1"
COPIES = {
    "bee/same.jpg": ("bee/3.jpg", "identical"),
    "cat/lossy.jpg": ("cat/4.jpg", "re-encoded"),
    "dog/mirrored.png": ("dog/5.jpg", "flipped"),
}


def dawnwatch(folder, *words):
    finished = subprocess.run(["dawnwatch", *words], cwd=folder, env=environment(), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout + finished.stderr


def plant_faults(data, mislabelled=("train/eel/7.jpg", "val/eel/7.jpg")):
    train, val = data / "train", data / "val"
    shutil.copy(train / "bee/3.jpg", val / "bee/same.jpg")
    Image.open(train / "cat/4.jpg").save(val / "cat/lossy.jpg", quality=40)
    ImageOps.mirror(Image.open(train / "dog/5.jpg")).save(val / "dog/mirrored.png")
    for part, name in zip((train, val), mislabelled, strict=True):
        (data / name).rename(part / "fox/wrong.jpg")


def clearest_image(workshop, split):
    """The workshop's network gets only 60% right, so it can tell a wrong label only on an image that it knows."""
    network, labels, leads = workshop.network().eval(), workshop.labels(split), 0
    for weights in workshop.weights(0, Way().moments):
        network.load_state_dict(weights)
        logits = network(workshop.inputs(split, Way())).detach()
        leads += logits[range(len(labels)), labels] - logits[:, Photos.classes.index("fox")]
    return workshop.files[split][leads.argmax()].relative_to(workshop.folder / "all")


def assert_found(run, most_ahead=0):
    """Every image of a class is a crop of one of two photographs, so many others are copies too."""
    for part in ("training", "validation"):
        rows = [row for row in table(run / "audit/labels.tsv") if row["part"] == part][: most_ahead + 1]
        assert ("fox/wrong.jpg", "fox") in [(row["image"], row["label"]) for row in rows], rows
    duplicates = {row["image"]: (row["training_image"], row["kind"]) for row in table(run / "audit/duplicates.tsv")}
    assert {name: duplicates.get(name) for name in COPIES} == COPIES
    assert [name for name, (_, kind) in duplicates.items() if kind == "identical"] == ["bee/same.jpg"]


@pytest.fixture
def data(tmp_path):
    write_photos(
        Photos("data", train=30, val=10, shorter_side=(40, 50)), shared("imagenet-sample/val"), tmp_path / "data"
    )
    plant_faults(tmp_path / "data")
    return tmp_path / "data"


def test_a_watched_script_gets_pytorchs_average_an_export_and_an_audit(tmp_path, data):
    output, log = watch(tmp_path, "--average", *script("with_photographs", "usual"))
    run = tmp_path / RUN
    steps = [transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    pairs = list(datasets.ImageFolder(data / "val", transforms.Compose(steps)))[1:]
    images, labels = torch.stack([image for image, _ in pairs]), np.array([label for _, label in pairs])
    saved = [torch.load(tmp_path / f"whole-{epoch}.pt", weights_only=False) for epoch in range(1, 7)]
    (report,) = json.loads(dawnwatch(tmp_path, "report", RUN, "--format=json"))
    tables = {"": printed(output)[""], "average": {}}
    for epoch, point in enumerate(report["average"]["points"], 1):
        mean = AveragedModel(saved[0], use_buffers=True)
        for network in saved[max(0, epoch - 3) : epoch]:
            mean.update_parameters(network)
        expected = mean.eval()(images).detach().numpy()
        assert np.abs(np.load(run / point["logits"])["logits"] - expected).max() < 1e-3, log
        tables["average"][epoch] = 100 * (expected.argmax(1) == labels).mean()
    assert len(tables["average"]) == 6
    assert_rows(run, tables)

    winner = report["average"]["best"] if report["average"]["is_better"] else report["best"]
    expected = np.load(run / winner["logits"])["logits"]
    config = json.loads((run / "export/best/config.json").read_text())
    assert config["classes"] == list(Photos.classes) and "Resize(size=(32, 32)" in config["transform"]
    assert ("mean_of" in config) == report["average"]["is_better"]
    saved[0].load_state_dict(load_file(run / "export/best/model.safetensors"))
    assert np.abs(saved[0](images).detach().numpy() - expected).max() < 1e-3
    dawnwatch(tmp_path, "export", RUN, "--output=asked.onnx")
    for path in (run / "export/best/model.onnx", tmp_path / "asked.onnx"):
        assert np.abs(in_onnx_runtime(path, images) - expected).max() < 1e-3

    dawnwatch(tmp_path, "export", RUN, "--eval_name=average")
    (of_mean,) = run.glob("export_average/average-*/config.json")
    assert json.loads(of_mean.read_text())["classes"] == list(Photos.classes)

    assert "1 is identical to a training image" in dawnwatch(tmp_path, "audit", RUN)
    assert_found(run)


def test_a_script_that_normalises_after_its_loader(tmp_path, data):
    watch(tmp_path, *script("with_photographs", "bytes"))
    run = tmp_path / RUN
    assert not (run / "export").exists()
    assert "at random" not in dawnwatch(tmp_path, "audit", RUN)
    assert [row["image"] for row in table(run / "audit/labels.tsv")[:5]].count("fox/wrong.jpg") == 2
    assert table(run / "audit/duplicates.tsv")[0] | {"score": 1} == {
        "image": "bee/same.jpg",
        "training_image": "bee/3.jpg",
        "kind": "identical",
        "score": 1,
    }
    dawnwatch(tmp_path, "export", RUN, "--output=exported")
    config = json.loads((tmp_path / "exported/config.json").read_text())
    scale, offset = (np.array(it.split(","), float) for it in re.findall(r"\[(.*?)\]", config["transform"])[-2:])
    assert np.allclose([scale, offset], [np.full(3, 1 / 255 / 0.3), np.array([-0.4, -0.5, -0.6]) / 0.3], 1e-3)
    # In a run that has taken an hour, the evaluator can afford to look by itself.
    for path in run.glob("eval/scores/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"wall_hours": 1.0}))
    assert "1 of the 63 validation images is among the training" in dawnwatch(tmp_path, "eval", RUN, "--once")


@pytest.mark.parametrize(
    ("style", "said"),
    [
        ("weighted", "/3.jpg"),
        ("switch", "/3.jpg"),
        ("permuted", ""),
        ("drawn", "draws its images at random"),
        ("sampler", "own sampler"),
        ("mode", "one data set for both parts"),
    ],
)
def test_no_image_is_paired_with_itself_or_under_a_wrong_name(tmp_path, data, style, said):
    watch(tmp_path, "--model_dir=run", *script("with_own_sets", style))
    summary, duplicates = dawnwatch(tmp_path, "audit", "run"), tmp_path / "run/audit/duplicates.tsv"
    if " " in said:
        assert said in summary and not duplicates.exists()
        return
    (name,) = [row["training_image"] for row in table(duplicates) if row["kind"] == "identical"]
    assert name.endswith(said) if said else name.isdigit()
    assert "at random" not in summary

    if style == "switch":
        (data / "train/bee/3.jpg").unlink()
        dawnwatch(tmp_path, "audit", "run")
        assert "identical" not in duplicates.read_text()
        shutil.rmtree(data / "train")
        assert "no longer where" in dawnwatch(tmp_path, "audit", "run")
        assert len(list(duplicates.parent.glob("*.kept-*"))) == 2


def test_a_loop_of_ones_own_has_its_training_images_beside_the_others(tmp_path, workshop):
    data = shutil.copytree(workshop.folder / "all", tmp_path / "data")
    trainer = Trainer(images=tuple(range(300)))
    workshop.save(trainer, tmp_path / "run", records=())
    plant_faults(data, [clearest_image(workshop, split) for split in ("train", "val")])
    dawnwatch(tmp_path, "eval", "run", "--once", "--data_dir=data/val", *Way().flags())
    # It needs none of those flags again, wherever it is started.
    dawnwatch(tmp_path / "run", "audit", ".")
    assert_found(tmp_path / "run", most_ahead=5)
    dawnwatch(tmp_path / "run", "export", ".", "--output=../model.onnx")
    again = dawnwatch(tmp_path, "eval", "--checkpoint=model.onnx", "--data_dir=data")
    assert f"\t{max(float(row['top1Accuracy']) for row in table(tmp_path / 'run/results.tsv')):.2f}\t" in again
