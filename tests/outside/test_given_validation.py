"""`Run(val=)` and the callbacks that need only a folder, against the same loader in PyTorch."""

import ctypes
import enum
import os
import shutil
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import dawnwatch
import numpy as np
import pytest
import torch
from conftest import run, shared, table, worst_difference
from plain_scripts.common import Net, noisy_images
from real_trainers.photos import Photos, write_photos
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms
from watched import QUIET, assert_rows, printed, script

VAL = noisy_images(21, 2)


class Files(Dataset):
    def __init__(self, photos, prepare):
        self.paths = sorted(photos.glob("val/*/*.png"))
        self.prepare = prepare

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = self.prepare(cv2.resize(cv2.imread(str(self.paths[index])), (40, 24)))
        return {"image": torch.from_numpy(image).permute(2, 0, 1).float(), "label": int(self.paths[index].parent.name)}


def sixteen_bits(image):
    return (image.astype(np.uint16) * 256 + np.arange(image.size).reshape(image.shape) % 251) / 65535


def thirteen_channels(image):
    return np.concatenate([np.roll(image, shift, 0) for shift in range(5)], 2)[..., :13] / 255


def predictions(folder, name=""):
    return table(folder / f"eval{name}/predictions-1.tsv")


@pytest.mark.parametrize(
    ("channels", "prepare"),
    [(3, lambda image: image / 255), (3, sixteen_bits), (13, thirteen_channels), (1, lambda image: image[..., :1] / 9)],
    ids=["bgr", "16-bit", "13 channels", "grey"],
)
def test_any_input_is_right_on_both_engines(tmp_path, photos, channels, prepare):
    model, data = Net(channels=channels).eval(), Files(photos, prepare)
    with dawnwatch.Run(tmp_path, model, val=DataLoader(data, 3, shuffle=True), flags=["--save_predictions"]) as current:
        current.save(1)
    images = torch.stack([sample["image"] for sample in map(data.__getitem__, range(len(data)))])
    flags = ["--model_dir", tmp_path, "--save_predictions"]
    run("evaluator", *flags, "--eval_name=torch", "--engine=pytorch")
    run("evaluator", *flags, "--eval_name=flip", "--tta=flip")
    with torch.no_grad():
        plain, flipped = model(images), model(images.flip(3))
    for name, logits in [("", plain), ("_torch", plain), ("_flip", (plain + flipped) / 2)]:
        assert worst_difference(predictions(tmp_path, name), logits) < 1e-4
    assert [row["image"] for row in predictions(tmp_path)] == [f"{path.parent.name}/{path.name}" for path in data.paths]
    assert dawnwatch.results(tmp_path)[0]["image_size"] == (24, 40)


def test_an_exporter_that_fails_prints_nothing(tmp_path, capfd):
    # The first exporter cannot pool 12 pixels to 5.
    with dawnwatch.Run(tmp_path, Net(), val=VAL):
        pass
    ctypes.CDLL(None).fflush(None)
    assert not capfd.readouterr().out


def snapshot_of(folder, val):
    return dawnwatch.Run(folder, Net(), val=val)._given.record["snapshot"]


def test_every_form_of_one_set_shares_its_snapshot_and_no_random_number_is_drawn(tmp_path):
    loader = DataLoader(
        VAL, 4, shuffle=True, generator=torch.Generator().manual_seed(1), num_workers=1, persistent_workers=True
    )
    samples = [{"pixel_values": image.numpy(), "labels": int(label)} for image, label in VAL]
    one_hot = ((images, torch.nn.functional.one_hot(labels, 4).float()) for images, labels in DataLoader(VAL, 5))
    model = Net()
    states = torch.get_rng_state(), loader.generator.get_state()
    first = dawnwatch.Run(tmp_path, model, val=loader)._given.record["snapshot"]
    assert all(map(torch.equal, states, (torch.get_rng_state(), loader.generator.get_state()))) and not loader._iterator
    assert {snapshot_of(tmp_path, val) for val in (VAL, samples, iter(VAL), one_hot, list(DataLoader(VAL, 3)))} == {
        first
    }
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("val", "cause"),
    [
        ("data/val", "val_dir"),
        ([], "no images"),
        ([torch.zeros(3, 8, 8)], "(images, labels)"),
        ([(torch.zeros(3, 8, 8), "cat")], "as a number"),
        ([(torch.zeros(3, 8, 8), 0), (torch.zeros(3, 8, 9), 1)], "8 and of 8x9"),
        ([(torch.zeros(3, 8, 8, dtype=torch.uint8), 0)], "just what it is called with"),
    ],
)
def test_a_set_that_cannot_serve_fails_before_the_first_epoch(tmp_path, val, cause):
    with pytest.raises((TypeError, ValueError)) as raised, dawnwatch.Run(tmp_path, Net(), val=val):
        pass
    assert cause in str(raised.value)


def test_a_random_transform_is_named(tmp_path, photos, capsys):
    steps = [transforms.Resize((8, 8)), transforms.ToTensor()]
    snapshot_of(tmp_path, datasets.ImageFolder(photos / "val", transforms.Compose(steps)))
    assert "random" not in capsys.readouterr().err
    snapshot_of(
        tmp_path, datasets.ImageFolder(photos / "val", transforms.Compose([transforms.RandomVerticalFlip(), *steps]))
    )
    assert "random, from RandomVerticalFlip" in capsys.readouterr().err


def test_each_size_has_its_snapshot_and_a_copy_serves_another_machine(tmp_path, photos, monkeypatch):
    def at(size):
        return transforms.Compose([transforms.Resize((size, size)), transforms.ToTensor()])

    monkeypatch.setenv("DAWNWATCH_CACHE", str(tmp_path / "cache"))
    data, folder = datasets.ImageFolder(photos / "val", at(12)), tmp_path / "run"
    with dawnwatch.Run(folder, Net(), val=DataLoader(data, 3)) as current:
        current.save(1)
        data.transform = at(16)
        current.save(2)
        current.save(3, val=datasets.ImageFolder(photos / "val", at(20)))
    assert [row["image_size"] for row in dawnwatch.results(folder)] == [12, 16, 20]
    assert (tmp_path / "cache/snapshots/.gitignore").read_text() == "*\n"

    shutil.move(tmp_path / "cache/snapshots", tmp_path / "snapshots")
    flags = ["--model_dir", folder, "--eval_name=elsewhere", "--python=/no/python"]
    assert "Copy that folder" in run("evaluator", *flags, status=1).stderr
    assert "prepared already" in run("evaluator", *flags, "--crop_pct=0.5", status=1).stderr
    run("evaluator", *flags, "--data_dir", tmp_path / "snapshots")
    assert (folder / "results_elsewhere.tsv").read_text() == (folder / "results.tsv").read_text()


def test_a_model_that_does_not_export_is_scored_wherever_its_class_is(tmp_path, monkeypatch):
    class Order(enum.Enum):
        RISING, FALLING = 1, -1

    @dataclass(frozen=True)
    class Settings:
        order: Order
        gain: float = 2.0

    class Output(NamedTuple):
        logits: torch.Tensor

    class Sorts(Net):
        def __init__(self):
            super().__init__()
            self.settings, self.lock, self.loader = Settings(Order.FALLING), threading.Lock(), DataLoader(VAL)
            self.head = torch.nn.utils.parametrizations.weight_norm(self.head)
            self.bend = lambda logits: logits * self.settings.gain + offset

        @torch.no_grad()
        def forward(self, images):
            rows = np.sort(images.numpy(), 3) if self.settings.order is Order.FALLING else images.numpy()
            return Output(self.bend(super().forward(torch.from_numpy(rows))))

    monkeypatch.setenv("DAWNWATCH_CACHE", str(tmp_path / "cache"))
    offset, model = torch.arange(4.0), Sorts().eval()
    with dawnwatch.Run(tmp_path / "run", model, val=VAL, flags=["--save_predictions"]) as current:
        current.save(1)
    assert worst_difference(predictions(tmp_path / "run"), model(VAL.tensors[0]).logits) < 1e-4
    # A run from elsewhere can only name a pickle.
    shutil.rmtree(tmp_path / "cache/pickles")
    assert "and not here" in run("evaluator", "--model_dir", tmp_path / "run", "--eval_name=x", status=1).stderr


def with_callback(folder, *command):
    finished = subprocess.run(
        [*command, "callback"], cwd=folder, env=os.environ | QUIET, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    return finished


def test_lightnings_callback_needs_only_a_folder(tmp_path):
    assert_rows(tmp_path / "run", printed(with_callback(tmp_path, *script("with_lightning")).stdout))


def test_images_that_a_validation_step_changes_give_no_row(tmp_path):
    assert "validation_step does not give" in with_callback(tmp_path, *script("with_lightning", "normalises")).stderr
    assert not Path(tmp_path, "run/results.tsv").exists() or not table(tmp_path / "run/results.tsv")


def test_hugging_faces_callback_needs_only_a_folder(tmp_path):
    write_photos(Photos("data", train=20, val=0), shared("imagenet-sample/val"), tmp_path / "data")
    assert_rows(tmp_path / "run", printed(with_callback(tmp_path, *script("with_hugging_face", "data/train")).stdout))
