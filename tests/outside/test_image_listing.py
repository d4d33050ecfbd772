"""A messy folder gives the images, labels and order of each trainer's own loader."""

import json
import os
from pathlib import Path

import datasets
import pytest
import timm
import torchvision
from conftest import predict, run, table, worst_difference
from PIL import Image
from safetensors.torch import save_file
from tiny_resnet import EXACT, PLAIN, SIDE, STATED, noise, resnet, save, tensor

FLAT = [
    *["ant/2.png", "ant/10.PNG", "ant/B.jpeg", "ant/a.bmp", "ant/a.gif", "ant/.hidden.png", "ant/no extension"],
    *["Bee/1.webp", "Bee/2.tif", "Bee/3.jfif", "Bee/4.png", "Bee/5.ppm", "c10/1.png", "c2/1.png", "c2 b/1.png"],
    *["e\u0301/1.png", "f/1.png", ".ipynb_checkpoints/2-checkpoint.png", "__MACOSX/1.png"],
]
NESTED = ["ant/.ipynb_checkpoints/2-checkpoint.png", "ant/red/1.png", "ant/red/f/1.png", "ant/red b/1.png", "stray.png"]


def write(folder, names):
    """Whatever its extension, each file holds a PNG, which every decoder reads alike."""
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise(seed).save(folder / name, "PNG")
    return folder


def messy(folder, names, links=()):
    validation = write(folder / "data/val", names)
    elsewhere = write(folder / "elsewhere", ["7.png"])
    (validation / "ant/notes.txt").write_text("notes")
    (validation / "ant/link.png").symlink_to(elsewhere / "7.png")
    for link in links:
        (validation / link).symlink_to(elsewhere)
    return validation


def inputs_of(samples):
    return tensor(Image.open(path).convert("RGB") for path, _ in samples)


def assert_listed(rows, validation, samples):
    expected = [(os.path.relpath(path, validation), int(label)) for path, label in samples]
    assert [(row["image"], int(row["label"])) for row in rows] == expected


def assert_scored(folder, validation, samples, classes, trainer, *flags, **arguments):
    network = resnet(inputs_of(samples), classes)
    stated = [] if trainer == "timm" else [*STATED, PLAIN]
    rows = predict(folder, save(network, folder, trainer, **arguments), *stated, *flags)
    assert_listed(rows, validation, samples)
    assert worst_difference(rows, network(inputs_of(samples))) < EXACT


@pytest.mark.parametrize(
    "names",
    [FLAT + NESTED, ["ant/red/1.png", "ant/black/1.png", "bee/wild/1.png", "bee/red/1.png"]],
    ids=["messy", "nested"],
)
def test_timm(tmp_path, names):
    validation = messy(tmp_path, names, ["g", "f/h"]) if len(names) > 4 else write(tmp_path / "data/val", names)
    (validation / "empty").mkdir()
    reader = timm.data.create_dataset("", str(validation.parent), "validation").reader
    classes = len(reader.class_to_idx)
    assert_scored(tmp_path, validation, reader.samples, classes, "timm", data_dir=str(validation.parent))


def test_timm_with_a_class_map_or_a_list(tmp_path):
    validation, listed = messy(tmp_path, FLAT + NESTED), tmp_path / "map.txt"
    listed.write_text("red\nf\nant\n")
    reader = timm.data.create_dataset("", str(validation), class_map=str(listed)).reader
    assert_scored(tmp_path, validation, reader.samples, 3, "timm", data_dir=str(validation), class_map=str(listed))
    # --classes orders the classes. It neither changes the loader nor drops a folder.
    flags = ["--data_dir", validation, "--classes", listed]
    assert "not among the classes" in run("evaluator", "--checkpoint", tmp_path / "model.pth", *flags, status=1).stderr
    validation = write(tmp_path / "other/val", ["red/1.png", "red/2.bmp", "f/1.png", "f/ant/1.png"])
    samples = timm.data.create_dataset("", str(validation), class_map=str(listed)).reader.samples
    assert_scored(tmp_path, validation, samples, 3, "timm", "--data_dir", validation, "--classes", listed)


def test_torchvision(tmp_path):
    validation = messy(tmp_path, FLAT + NESTED, ["g", "f/h"])
    folder = torchvision.datasets.ImageFolder(validation)
    # ImageFolder would have stopped at each of these, so they came after the training.
    (validation / ".empty").mkdir()
    (validation / "ant/._2.png").write_bytes(b"\0\5\x16\7")
    assert_scored(tmp_path, validation, folder.samples, len(folder.classes), "torchvision", "--data_dir", validation)


def test_an_unknown_trainers_hidden_class_is_named_and_can_be_listed(tmp_path):
    validation = write(tmp_path / "val", ["ant/1.png", "bee/1.png", ".ipynb_checkpoints/1.png"])
    folder = torchvision.datasets.ImageFolder(validation)
    (tmp_path / "classes.txt").write_text("\n".join(folder.classes))
    flags = ["--data_dir", validation, "--classes", tmp_path / "classes.txt"]
    assert_scored(tmp_path, validation, folder.samples, 3, None, *flags)
    log = run("evaluator", "--checkpoint", tmp_path / "model.pth", *STATED, PLAIN, *flags[:2], status=1).stderr
    assert ".ipynb_checkpoints is hidden" in log


def test_keras(tmp_path):
    import keras
    from keras.src.utils.dataset_utils import index_directory
    from keras.src.utils.image_dataset_utils import ALLOWLIST_FORMATS

    validation = messy(tmp_path, FLAT + NESTED, ["g", "f/h"])
    (validation / "empty").mkdir()
    # What image_dataset_from_directory calls, before it needs TensorFlow or Grain.
    paths, labels, classes = index_directory(str(validation), "inferred", ALLOWLIST_FORMATS, shuffle=False)
    layers = [keras.Input((SIDE, SIDE, 3)), keras.layers.Flatten(), keras.layers.Dense(len(classes))]
    keras.Sequential(layers).save(tmp_path / "model.keras")
    rows = predict(tmp_path, tmp_path / "model.keras", "--data_dir", validation, *STATED)
    assert_listed(rows, validation, zip(paths, labels, strict=True))


@pytest.mark.parametrize(
    "names",
    [FLAT, ["ant/red/1.png", "ant/black/1.png", "bee/wild/1.png", "bee/red/1.png"]],
    ids=["messy", "nested"],
)
def test_hugging_face(tmp_path, names):
    validation = messy(tmp_path, names, ["f/h"]) if names is FLAT else write(tmp_path / "data/val", names)
    write(tmp_path / "data/train", [Path(names[0]).parent.with_name("cat") / "1.png"])
    files = {"train": f"{tmp_path}/data/train/**", "validation": f"{validation}/**"}
    data = datasets.load_dataset("imagefolder", data_files=files, cache_dir=tmp_path / "cache")["validation"]
    samples = [(row["image"]["path"], row["label"]) for row in data.cast_column("image", datasets.Image(decode=False))]
    checkpoint = tmp_path / "run/checkpoint-1"
    checkpoint.mkdir(parents=True)
    network = resnet(inputs_of(samples), data.features["label"].num_classes)
    save_file(network.state_dict(), checkpoint / "model.safetensors")
    (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": 1, "epoch": 1.0, "log_history": []}))
    flags = ["--model_dir", checkpoint.parent, "--data_dir", validation.parent, "--once", "--settle_secs=0"]
    run("evaluator", *flags, "--save_predictions", *STATED, PLAIN)
    assert_listed(table(checkpoint.parent / "eval/predictions-1.tsv"), validation, samples)
