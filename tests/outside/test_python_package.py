"""`dawnwatch.Run`, its callbacks and Keras's files, against each training's own validation."""

import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import dawnwatch
import own_networks
import pytest
import timm
import torch
import torchvision
from conftest import advised_flags, run, shared, table, worst_difference
from real_trainers.photos import Photos, write_photos
from torch_side import lively, transformed
from torchvision import transforms
from torchvision.transforms import v2

HERE = Path(__file__).parent
PHOTOS = Photos("photos", train=20, val=15)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "photos"
    write_photos(PHOTOS, shared("imagenet-sample/val"), folder)
    return folder


def start(kind, data, folder, **environment):
    command = [sys.executable, HERE / "own_training.py", kind, data, folder]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)


def train_through_a_kill(kind, data, folder):
    """Returns all that was printed, and each epoch's own top-1 and loss."""
    output = ""
    for environment, status in [({"DIE_AFTER": "2"}, -signal.SIGKILL), ({}, 0)]:
        training = start(kind, data, folder, **environment)
        output += training.communicate()[0]
        assert training.returncode == status, output
        assert status == 0 or not (folder / "DONE").exists()
    lines = [line.split()[1:] for line in output.splitlines() if line.startswith("validated ")]
    assert [int(epoch) for epoch, _, _ in lines] == [1, 2, 3], output
    return output, [(float(top1), float(loss)) for _, top1, loss in lines]


def assert_own_numbers(folder, validated):
    rows = dawnwatch.results(folder)
    assert [row["epoch"] for row in rows] == [1, 2, 3]
    assert len({loss for _, loss in validated}) == 3
    for row, (top1, loss) in zip(rows, validated, strict=True):
        # The decoders of JPEG differ a little.
        assert row["top1"] == pytest.approx(top1, abs=101 / PHOTOS.val_images)
        assert row["loss"] == pytest.approx(loss, rel=2e-3)
    assert 0 <= rows[0]["hours"] < rows[1]["hours"] < rows[2]["hours"]


@pytest.mark.parametrize("kind", ["loop", "lightning", "hugging_face"])
def test_rows_are_the_trainings_own_through_a_kill(tmp_path, data, kind):
    output, validated = train_through_a_kill(kind, data, tmp_path / "run")
    assert_own_numbers(tmp_path / "run", validated)
    assert (tmp_path / "run/results.tsv").read_text().splitlines()[-1] in output
    assert "evaluator: warning" not in output and not list(tmp_path.glob("run/*kept*")), output
    assert ("against the trainer's" in output) == (kind != "loop")


def test_keras_files_give_keras_numbers_on_both_routes(tmp_path, data):
    _, validated = train_through_a_kill("keras", data, tmp_path)
    flags = ["--data_dir", data, "--once", "--start_time", int((tmp_path / "whole").stat().st_ctime) - 600]
    # Keras records no preprocessing, and that of `image_dataset_from_directory` is assumed.
    assumed = run("evaluator", "--model_dir", tmp_path / "whole", *flags, status=3)
    assert assumed.stdout == "" and len(table(tmp_path / "whole/results.unconfirmed.tsv")) == 3
    flags += advised_flags(assumed.stderr)
    run("evaluator", "--model_dir", tmp_path / "whole", *flags)
    assert_own_numbers(tmp_path / "whole", validated)
    assert json.loads((tmp_path / "whole/eval/scores/3.json").read_text())["engine"] == "kernels"
    assert "give --network" in run("evaluator", "--model_dir", tmp_path / "weights", *flags, status=1).stderr
    by_code = [f"--network={HERE}/own_keras.py:build", "--engine=pytorch"]
    run("evaluator", "--model_dir", tmp_path / "weights", *flags, *by_code)
    assert_own_numbers(tmp_path / "weights", validated)

    first = min(tmp_path.glob("whole/*.keras"))
    with zipfile.ZipFile(first) as sound, zipfile.ZipFile(tmp_path / "other.keras", "w") as changed:
        changed.writestr("model.weights.h5", sound.read("model.weights.h5"))
        changed.writestr("config.json", sound.read("config.json").replace(b'"keras.layers"', b'"their_layers"', 1))
    (tmp_path / "cut.keras").write_bytes(first.read_bytes()[:-100])
    for name, cause in [("other.keras", "is never run"), ("cut.keras", "cut short")]:
        assert cause in run("evaluator", "--checkpoint", tmp_path / name, "--data_dir", data, status=1).stderr


def test_all_ranks_stop_at_the_target_and_only_the_first_saves(tmp_path, data):
    settings = {"FLAGS": "--target top1=1 --stop_at_target", "EPOCHS": "10000", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start("loop", data, tmp_path / "run", RANK=rank, **settings) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    assert "evaluator:" not in outputs[1]
    assert outputs[0].count("validated") == outputs[1].count("validated") == len(dawnwatch.results(tmp_path / "run"))


HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}
TRANSFORMS = {
    "squashed": transforms.Compose([transforms.Resize((48, 48)), transforms.ToTensor()]),
    "v2": v2.Compose(
        [v2.Resize(50, v2.InterpolationMode.BICUBIC), v2.CenterCrop(45), v2.ToImage(), v2.ToDtype(torch.float32, True)]
    ),
    "preset": torchvision.models.ResNet18_Weights.DEFAULT.transforms(crop_size=40, resize_size=48),
    "timm": timm.data.create_transform(48, crop_pct=0.9, interpolation="bicubic", **HALVES),
    "timm squashed": timm.data.create_transform(48, crop_pct=0.8, crop_mode="squash"),
}


def new_run(folder, photos, model, transform=TRANSFORMS["squashed"], **options):
    return dawnwatch.Run(folder, model, val_dir=photos / "val", transform=transform, **options)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_repeated_and_the_training_is_left_alone(tmp_path, photos, name):
    images = transformed(photos, TRANSFORMS[name])
    model = lively(own_networks.Own(), images)
    expected, random_state = model(images), torch.get_rng_state()
    with new_run(tmp_path, photos, model.train(), TRANSFORMS[name], flags=["--save_predictions"]) as current:
        current.save(epoch=1)
    assert model.training and torch.equal(random_state, torch.get_rng_state())
    assert torch.equal(model.eval()(images), expected)
    assert worst_difference(table(tmp_path / "eval/predictions-1.tsv"), expected) < 1e-3


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ([transforms.RandomResizedCrop(32), transforms.ToTensor()], "RandomResizedCrop"),
        ([transforms.Resize(8), transforms.ToTensor(), v2.Normalize([0.5], [1]), v2.CenterCrop(9)], "may pad"),
        ([transforms.Resize(32), transforms.ToTensor()], "different sizes"),
        ([transforms.CenterCrop(32), transforms.Resize(16), transforms.ToTensor()], "CenterCrop"),
        ([transforms.ToTensor(), transforms.Lambda(lambda x: x * 2)], "Lambda"),
        ([transforms.ToTensor(), transforms.Resize(32, antialias=False)], "without antialiasing"),
        ([transforms.Resize(32), v2.ToImage(), v2.ToDtype(torch.float32)], "ToDtype"),
    ],
)
def test_any_other_transform_is_refused_by_name(tmp_path, photos, steps, named):
    with pytest.raises(ValueError, match=named):
        new_run(tmp_path / "run", photos, own_networks.Own(), transforms.Compose(steps))
    assert not (tmp_path / "run").exists()


def test_sizes_may_grow_and_a_second_start_keeps_the_first(tmp_path, photos):
    model = own_networks.Own()
    with pytest.raises(ZeroDivisionError), new_run(tmp_path, photos, model) as current:
        current.save(epoch=0.5, step=5, image_size=24)
        raise ZeroDivisionError
    assert not (tmp_path / "DONE").exists()
    with new_run(tmp_path, photos, model) as current:
        current.save(epoch=1, step=10, image_size=40)
    assert [(row["epoch"], row["image_size"]) for row in dawnwatch.results(tmp_path)] == [(0.5, 24), (1, 40)]
    first_start = (tmp_path / "START").read_text()

    # With smaller batches, its first step is later than the old run's.
    with new_run(tmp_path, photos, own_networks.Own()) as current:
        current.save(epoch=0.5, step=8)
    assert [row["step"] for row in dawnwatch.results(tmp_path)] == [8]
    assert len(list(tmp_path.glob("checkpoints.kept-*/*.pt"))) == 2 and (tmp_path / "START").read_text() != first_start


def test_resuming_restores_a_whole_epoch_with_its_size_and_tables(tmp_path, photos):
    model = own_networks.Own()
    model.order = torch.arange(12)
    with pytest.raises(ZeroDivisionError), new_run(tmp_path, photos, model) as current:
        current.resume()
        current.save(epoch=1, step=10, image_size=24)
        saved_bias = model.head.bias.detach().clone()
        model.head.bias.data += 1
        current.save(epoch=1.5, step=15)
        raise ZeroDivisionError

    model = own_networks.Own()
    with pytest.raises(ValueError, match="another transform"):
        new_run(tmp_path, photos, model, TRANSFORMS["timm"]).resume()
    with new_run(tmp_path, photos, model) as current:
        assert current.resume() == 1 and torch.equal(model.head.bias, saved_bias)
        current.save(epoch=1.5, step=15)
    assert [(row["epoch"], row["image_size"]) for row in dawnwatch.results(tmp_path)] == [(1, 24), (1.5, 24)]


def test_a_model_without_a_true_graph_is_scored_with_or_without_its_builder(tmp_path, photos, capsys):
    model = own_networks.SortsInPython()
    with new_run(tmp_path / "pickled", photos, model) as current:
        current.save(epoch=1)
    assert "PyTorch itself will score" in capsys.readouterr().err
    with new_run(tmp_path / "built", photos, model, network=f"{own_networks.__file__}:SortsInPython") as current:
        current.save(epoch=1)
    (pickled,), (built,) = dawnwatch.results(tmp_path / "pickled"), dawnwatch.results(tmp_path / "built")
    assert (pickled["top1"], pickled["loss"]) == pytest.approx((built["top1"], built["loss"]))
    with pytest.raises(ValueError, match="absent"):
        dawnwatch.results(tmp_path / "absent")
