"""Checkpoints as PyTorch, timm, Lightning and transformers save them."""

import argparse
import copy
import json
import os
import subprocess
import sys
import time

import pytest
import timm
import torch
import torchvision
from conftest import predict, run, table, worst_difference
from measuring import ROOT, binary
from safetensors.torch import save_file
from torch_side import AS_INPUTS, CROP, MOMENTS, RESNET, inputs, lively


@pytest.fixture(scope="module")
def images(photos):
    return inputs(photos)


@pytest.fixture(scope="module")
def network(images):
    return lively(timm.create_model("resnet18", num_classes=4, channels=(8, 16, 24, 32)), images)


def assert_logits(tmp_path, photos, checkpoint, expected, *flags):
    assert expected.std(0).max() > 0.05, "the network should tell images apart"
    rows = predict(tmp_path, checkpoint, "--data_dir", photos, *AS_INPUTS, *flags)
    assert worst_difference(rows, expected) < 1e-3


def prefixed(prefix, network):
    return {prefix + name: tensor for name, tensor in network.state_dict().items()}


class Harmless:
    """Unpickling this would create a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


WAYS = {
    "plain.pt": lambda net, path: torch.save(net.state_dict(), path),
    "older.pth": lambda net, path: torch.save(net.state_dict(), path, _use_new_zipfile_serialization=False),
    "protocol5.bin": lambda net, path: torch.save({"model": prefixed("_orig_mod.", net)}, path, pickle_protocol=5),
    "timm.pth.tar": lambda net, path: torch.save(
        {"epoch": 3, "state_dict": prefixed("module.", net), "args": argparse.Namespace(lr=0.1, tags={"a"})}, path
    ),
    "lightning.ckpt": lambda net, path: torch.save(
        {
            "state_dict": prefixed("model.", net) | {"loss.weight": torch.ones(4)},
            "optimizer_states": [{0: torch.ones(2)}],
        },
        path,
    ),
    "module.pt": lambda net, path: torch.save(torch.nn.DataParallel(net), path),
    "channels_last.pt": lambda net, path: torch.save(
        copy.deepcopy(net).to(memory_format=torch.channels_last).state_dict(keep_vars=True), path
    ),
    "code.pt": lambda net, path: torch.save({"model": net.state_dict(), "x": Harmless(path.with_name("ran"))}, path),
}


@pytest.mark.parametrize("name", WAYS)
def test_each_way_of_saving(tmp_path, photos, images, network, name):
    WAYS[name](network, tmp_path / name)
    assert_logits(tmp_path, photos, tmp_path / name, network(images), RESNET)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_each_type(tmp_path, photos, images, network, dtype, save):
    narrow = copy.deepcopy(network).to(dtype)
    save(narrow.state_dict(), tmp_path / "weights")
    assert_logits(tmp_path, photos, tmp_path / "weights", narrow.float()(images), RESNET)


@pytest.mark.parametrize("name", ["resnet34", "resnext50_32x4d", "wide_resnet50_2"])
def test_each_variant(tmp_path, photos, images, name):
    network = lively(torchvision.models.get_model(name, num_classes=4), images)
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    assert_logits(tmp_path, photos, tmp_path / "weights.pt", network(images), RESNET)


@pytest.mark.parametrize(
    "options", [{"layer_type": "basic"}, {"downsample_in_bottleneck": True, "downsample_in_first_stage": True}]
)
def test_hugging_faces_variants(tmp_path, photos, images, options):
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32, 64], depths=[1, 2, 1], num_labels=4, **options)
    network = lively(ResNetForImageClassification(config), images)
    network.save_pretrained(tmp_path)
    assert_logits(tmp_path, photos, tmp_path, network(images).logits)


@pytest.mark.parametrize("name", ["resnet18d", "seresnet18", "mobilenetv3_small_050"])
def test_a_look_alike_is_refused(tmp_path, photos, name):
    torch.save(timm.create_model(name, num_classes=4).state_dict(), tmp_path / "weights.pt")
    assert "ONNX" in run("evaluator", "--checkpoint", tmp_path / "weights.pt", "--data_dir", photos, status=1).stderr


@pytest.mark.parametrize(
    ("interpolation", "crop_pct", "size"),
    [("bicubic", 0.95, 65), ("lanczos", 1, 48), ("nearest", 0.9, 64), ("bicubic", 0.7, 400)],
)
def test_resizing_is_pillows(tmp_path, photos, network, interpolation, crop_pct, size):
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    flags = ["--data_dir", photos, "--image_size", size, "--interpolation", interpolation, "--crop_pct", crop_pct]
    rows = predict(tmp_path, tmp_path / "weights.pt", *flags, *MOMENTS, RESNET)
    assert worst_difference(rows, network(inputs(photos, size, crop_pct, interpolation))) < 1e-4


def test_ema_weights_are_chosen_and_recorded(tmp_path, photos, images, network):
    average = lively(timm.create_model("resnet18", num_classes=4, channels=(8, 16, 24, 32)), images)
    torch.save(
        {"state_dict": network.state_dict(), "state_dict_ema": average.state_dict()}, tmp_path / "checkpoint-0.pth.tar"
    )
    flags = ["--model_dir", tmp_path, "--data_dir", photos, *AS_INPUTS, RESNET, "--once", "--save_predictions"]
    for name, expected in (("raw", network), ("ema", average)):
        run("evaluator", *flags, "--weights", name, "--eval_name", name)
        assert json.loads((tmp_path / f"eval_{name}/scores/1.json").read_text())["weight_set"] == name
        assert worst_difference(table(tmp_path / f"eval_{name}/predictions-1.tsv"), expected(images)) < 1e-3
    assert "--eval_name" in run("evaluator", *flags, "--weights=ema", "--eval_name=raw", status=1).stderr


def test_hours_come_from_tensorboard_events_even_in_a_copy(tmp_path, photos, network):
    from torch.utils.tensorboard import SummaryWriter

    start = time.time() - 86400
    (tmp_path / "START").write_text(str(start))
    with SummaryWriter(tmp_path / "runs/first") as writer:
        writer.add_image("large", torch.rand(3, 1300, 1300), 1, walltime=start)
        for step in (5, 10, 15):
            writer.add_scalar("loss", 1.0, step, walltime=start + 360 * step)
    for step in (10, 12):
        torch.save(network.state_dict(), tmp_path / f"model.ckpt-{step}.pt")
    run("evaluator", "--model_dir", tmp_path, "--data_dir", photos, "--steps_per_epoch=5", "--once", *AS_INPUTS, RESNET)
    assert [row["hours"] for row in table(tmp_path / "results.tsv")] == ["1.000000", ""]


def test_the_example_trainer_and_scorer_agree_with_the_evaluator(tmp_path, photos):
    (tmp_path / "data").mkdir()
    for part in ("train", "val"):
        os.symlink(photos / "val", tmp_path / "data" / part)
    flags = ["--model_dir", tmp_path / "run", "--steps_per_epoch=2", "--image_size=64", "--eval_timeout=120"]
    stated = ["--data_dir", tmp_path / "data", RESNET, *CROP, *MOMENTS]
    with subprocess.Popen([binary("evaluator"), *flags, *stated]) as evaluator:
        trainer = [
            ROOT / "scripts/example_trainer.py",
            tmp_path / "data",
            tmp_path / "run",
            "--size=64",
            "--batch_size=4",
        ]
        subprocess.run([sys.executable, *trainer, "--epochs=2"], check=True)
    assert evaluator.returncode == 0
    rows = table(tmp_path / "run/results.tsv")
    assert [row["epoch"] for row in rows] == ["1", "2"] and 0 < float(rows[0]["hours"]) < float(rows[1]["hours"])

    scorer = f"'{sys.executable}' '{ROOT}/scripts/example_scorer.py' resnet18 '{photos}/val'"
    run("evaluator", *flags, "--eval_command", scorer, "--eval_name=script")
    assert table(tmp_path / "run/results_script.tsv") == rows
    ours, theirs = (
        json.loads((tmp_path / "run" / name / "scores/4.json").read_text()) for name in ("eval", "eval_script")
    )
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
