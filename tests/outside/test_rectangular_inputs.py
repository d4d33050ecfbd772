"""Inputs that are not square, and crops that pad, against each library's own transform and PyTorch's logits."""

import argparse
import json
import shutil
import sys
import zipfile

import dawnwatch
import numpy as np
import own_networks
import pytest
import timm
import torch
import transformers
from conftest import predict, run, table, worst_difference
from PIL import Image
from torch_side import NORMALIZE, RESNET, lively, transformed
from torchvision.transforms import CenterCrop, Compose, Resize, ToTensor

# Height and width. Pillow 13 rounds differently where the height shrinks by over twice as much as the width.
SHAPES = [(50, 85), (41, 97), (47, 80), (33, 120), (20, 31), (32, 64), (150, 140), (27, 90)]
MOMENTS = {"mean": [0.3, 0.5, 0.7], "std": [0.25, 0.3, 0.2]}
EXACT = 1e-4


def write_noise(folder, shapes):
    """Noise, in which a crop that is one pixel off changes every value."""
    random = np.random.default_rng(0)
    for index, shape in enumerate(shapes):
        (folder / f"val/{index % 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8)).save(folder / f"val/{index % 4}/{index}.png")
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_noise(tmp_path_factory.mktemp("noise"), SHAPES)


def resnet(images):
    torch.manual_seed(0)
    network = lively(timm.create_model("resnet18", num_classes=4, channels=(8, 8, 16, 16)), images)
    assert network(images).std(0).max() > 0.01, "the network should tell images apart"
    return network


def assert_logits(folder, data, images, *flags, record=None):
    """Of a ResNet in a checkpoint with this record, when PyTorch gives it `images`."""
    network = resnet(images)
    torch.save({"state_dict": network.state_dict(), **(record or {})}, folder / "model.pth")
    rows = predict(folder, folder / "model.pth", "--data_dir", data, *flags)
    assert worst_difference(rows, network(images)) < EXACT
    return network


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "share"), [((32, 64), 0.9), ((45, 38), 1.0), ((33, 55), 1.1), ((40, 40), 1.15)])
def test_timms_crop_modes(tmp_path, data, mode, size, share):
    keys = {"input_size": (3, *size), "crop_pct": share, "crop_mode": mode, "interpolation": "bicubic", **MOMENTS}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": keys}))
    assert_logits(tmp_path, data, transformed(data, timm.data.create_transform(**keys)), RESNET)


def timm_record(**arguments):
    args = argparse.Namespace(model="resnet18", interpolation="bilinear", **MOMENTS, **arguments)
    return {"arch": "resnet18", "epoch": 0, "version": 2, "args": args}


def test_a_timm_run_has_its_size_in_the_scores_the_reports_and_the_exports(tmp_path, data):
    arguments = {"input_size": [3, 32, 64], "crop_pct": 1.15}
    images = transformed(data, timm.data.create_transform(**arguments, **MOMENTS))
    network = assert_logits(tmp_path, data, images, record=timm_record(**arguments))
    folder = tmp_path / "run"
    folder.mkdir()
    checkpoint = shutil.copy(tmp_path / "model.pth", folder / "checkpoint-0.pth.tar")
    flags = ["--model_dir", folder, "--data_dir", data, "--once", "--settle_secs=0", "--save_predictions"]
    run("evaluator", *flags)
    assert worst_difference(table(folder / "eval/predictions-1.tsv"), network(images)) < EXACT
    assert [row["image_size"] for row in dawnwatch.results(folder)] == [(32, 64)]
    run("evaluator", "--mode=report", folder, "--output", tmp_path / "report.xlsx")
    with zipfile.ZipFile(tmp_path / "report.xlsx") as workbook:
        assert b">32x64<" in workbook.read("xl/sharedStrings.xml")
    for name in ("export.onnx", "export.tflite"):
        run("evaluator", "--mode=export", "--checkpoint", checkpoint, "--output", tmp_path / name)
        assert worst_difference(predict(tmp_path, tmp_path / name, "--data_dir", data), network(images)) < EXACT


def test_a_crop_that_cannot_be_followed_is_refused_unless_a_flag_replaces_it(tmp_path, data):
    images = transformed(data, timm.data.create_transform(32, crop_pct=0.5, **MOMENTS))
    assert_logits(tmp_path, data, images, "--crop_pct=0.5", record=timm_record(img_size=32, crop_pct=0.01))
    log = run("evaluator", "--checkpoint", tmp_path / "model.pth", "--data_dir", data, status=1).stderr
    assert "`crop_pct` is 0.01" in log and "--crop_pct" in log


def test_torchvisions_crop_may_be_larger_than_its_resize(tmp_path, data):
    args = argparse.Namespace(model="resnet18", val_resize_size=33, val_crop_size=52, interpolation="bilinear")
    images = transformed(data, Resize(33), CenterCrop(52), ToTensor(), NORMALIZE)
    assert_logits(tmp_path, data, images, record={"epoch": 0, "args": args})


@pytest.mark.parametrize("resize", [37, (39, 70), (32, 64)])
def test_lightnings_hyperparameters(tmp_path, data, resize):
    moments = {"mean": NORMALIZE.mean, "std": NORMALIZE.std}
    names = {"image_size": (32, 64), "resize": resize, "interpolation": "bilinear", **moments}
    images = transformed(data, Resize(resize), CenterCrop((32, 64)), ToTensor(), NORMALIZE)
    assert_logits(
        tmp_path, data, images, RESNET, record={"pytorch-lightning_version": "2.5.0", "hyper_parameters": names}
    )


def sides(height, width):
    return {"height": height, "width": width}


PROCESSORS = {
    "ViT": {"size": sides(32, 64)},
    "DeiT": {"size": sides(39, 67), "crop_size": sides(32, 64)},
    "Bit": {"size": {"shortest_edge": 47}, "crop_size": sides(32, 44)},
    "Levit": {"size": {"shortest_edge": 42}, "crop_size": sides(45, 33)},
    "PoolFormer": {"size": sides(32, 64), "crop_size": sides(32, 64), "crop_pct": 0.9},
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_hugging_faces_processors(tmp_path, data, name):
    getattr(transformers, f"{name}ImageProcessor")(**PROCESSORS[name]).save_pretrained(tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    images = transformed(data, lambda image: processor(image, return_tensors="pt").pixel_values[0])
    assert_logits(tmp_path, data, images, RESNET)


TRANSFORMS = {
    "squashed": Compose([Resize((32, 64)), ToTensor()]),
    "by the shorter side": Compose([Resize(37), CenterCrop((32, 64)), ToTensor()]),
    "squashed and cropped": Compose([Resize((39, 59)), CenterCrop((32, 64)), ToTensor(), NORMALIZE]),
    "of one shape": Compose([Resize(29), ToTensor()]),
    "timm": timm.data.create_transform((3, 32, 64), crop_pct=0.9),
    "timm with a border": timm.data.create_transform((3, 45, 38), crop_pct=0.9, crop_mode="border", **MOMENTS),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_run_repeats_the_transform(tmp_path, data, name):
    data = write_noise(tmp_path / "data", [(30, 49), (60, 98)] * 2) if name == "of one shape" else data
    images = transformed(data, TRANSFORMS[name])
    model, folder = lively(own_networks.Own(), images), tmp_path / "run"
    options = {"val_dir": data / "val", "transform": TRANSFORMS[name], "flags": ["--save_predictions"]}
    with dawnwatch.Run(folder, model, **options) as current:
        current.save(epoch=1)
    assert worst_difference(table(folder / "eval/predictions-1.tsv"), model(images)) < EXACT
    assert dawnwatch.results(folder)[0]["image_size"] == images.shape[2:]


def test_a_run_resumes_at_the_size_that_it_grew_to(tmp_path, data):
    model = lively(own_networks.Own(), transformed(data, TRANSFORMS["squashed"]))
    options = {"val_dir": data / "val", "transform": TRANSFORMS["squashed"], "image_size": (16, 32)}
    with dawnwatch.Run(tmp_path, model, **options) as current:
        current.resume()
        current.save(epoch=1)
        current.save(epoch=2, image_size=(24, 48))
    with dawnwatch.Run(tmp_path, model, **options) as current:
        current.save(epoch=current.resume() + 1)
    assert [row["image_size"] for row in dawnwatch.results(tmp_path)] == [(16, 32), (24, 48), (24, 48)]
    assert {path.name.split("-")[-1] for path in tmp_path.rglob("graph-*")} == {"16x32px.onnx", "24x48px.onnx"}


SQUASHED = ["--crop_pct=squash", "--interpolation=bilinear", "--mean=0", "--std=1"]


def test_an_onnx_input_gives_the_size_and_views_are_mirrored_across_it(tmp_path, data):
    images = transformed(data, TRANSFORMS["squashed"])
    network, path = resnet(images), tmp_path / "model.onnx"
    torch.onnx.export(network, (images[:1],), path, dynamo=False)
    rows = predict(tmp_path, path, "--data_dir", data, "--tta=flip", *SQUASHED)
    assert worst_difference(rows, (network(images) + network(images.flip(3))) / 2) < EXACT
    log = run("evaluator", "--checkpoint", path, "--data_dir", data, "--image_size=64x32", *SQUASHED, status=1).stderr
    assert "fixed at 32×64 pixels, but it is to be scored at 64x32" in log


def test_pytorch_scores_at_the_flags_size(tmp_path, data):
    images = transformed(data, TRANSFORMS["squashed"])
    model = lively(own_networks.Own(), images)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    flags = [f"--network={own_networks.__file__}:Own", "--engine=pytorch", "--image_size=32x64", *SQUASHED]
    assert worst_difference(predict(tmp_path, tmp_path / "model.pt", "--data_dir", data, *flags), model(images)) < EXACT


def test_a_keras_input_gives_the_size(tmp_path, data):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(4, 3, 2), keras.layers.Flatten(), keras.layers.Dense(4)]
    model = keras.Sequential([keras.Input((32, 64, 3)), *layers])
    model.save(tmp_path / "model.keras")
    expected = model.predict_on_batch(transformed(data, TRANSFORMS["squashed"]).permute(0, 2, 3, 1))
    assert (
        worst_difference(predict(tmp_path, tmp_path / "model.keras", "--data_dir", data, *SQUASHED), expected) < EXACT
    )


def test_a_command_is_told_each_phases_size(tmp_path):
    for step in (1, 2):
        (tmp_path / f"model.ckpt-{step}.bin").write_text(str(step))
    (tmp_path / "score.py").write_text(
        "import json, sys\n"
        "correct = {'16x32': 10, '48': 20}[sys.argv[2]]\n"
        "print(json.dumps({'images': 100, 'top1_correct': correct, 'top5_correct': 50}))"
    )
    flags = ["--model_dir", tmp_path, "--steps_per_epoch=1", "--phases=0:16x32,1:48", "--once", "--settle_secs=0"]
    run("evaluator", *flags, f"--eval_command={sys.executable} {tmp_path}/score.py {{checkpoint}} {{image_size}}")
    assert [(row["image_size"], row["top1"]) for row in dawnwatch.results(tmp_path)] == [((16, 32), 10), (48, 20)]
