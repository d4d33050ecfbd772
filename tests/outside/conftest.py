"""Tests of the real binaries against PyTorch, Pillow and published data. One that lacks its data is skipped."""

import csv
import fcntl
import os
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from measuring import ROOT, binary
from PIL import Image

# Each takes minutes. xdist would leave them to the end, since they have few tests, and one worker would then idle.
LONGEST_FILES = {"test_benchmarks", "test_seeded_runs", "test_published_models", "test_public_data", "test_exports"}
LONGEST_FILES |= {"test_watched_trainers", "test_watched_process", "test_watched_loops", "test_trackers", "test_audit"}


def pytest_configure(config):
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """As if the commands and the package were installed in this Python, with a cache of the tests' own."""
    with pytest.MonkeyPatch.context() as patch:
        folders = [binary("dawnwatch").parent, Path(sys.executable).parent, os.environ["PATH"]]
        patch.setenv("PATH", os.pathsep.join(map(str, folders)))
        patch.setenv("PYTHONPATH", str(ROOT / "python"))
        patch.setenv("DAWNWATCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("KERAS_BACKEND", "torch")
        yield


def run(name, *flags, status=0):
    device = [] if {"--mode=report", "--mode=export"} & set(flags) else ["--device=cpu"]
    finished = subprocess.run([binary(name), *device, *map(str, flags)], capture_output=True, text=True)
    assert finished.returncode == status, finished.stderr
    return finished


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def top5(row):
    """The classes and logits of a row of predictions."""
    return [int(c) for c in row["top5"].split(",")], np.array(row["top5_logits"].split(","), dtype=np.float64)


def shared(name):
    path = Path(os.environ.get("DAWNWATCH_TEST_DATA", "DAWNWATCH_TEST_DATA")) / name
    if not path.exists():
        pytest.skip(f"{path} is missing")
    return path


def unpack(name, folder):
    with tarfile.open(shared(f"{name}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / name


def unpacked(name, tmp_path_factory):
    return unpack(name, tmp_path_factory.mktemp(name))


@pytest.fixture(scope="session")
def cifar(tmp_path_factory):
    """Its 60,000 files are unpacked once for all workers, and never written to."""
    own = tmp_path_factory.getbasetemp()
    common = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with open(common / "cifar.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (common / "cifar").exists():
            unpack("cifar10-jpeg", common).rename(common / "cifar")
    return common / "cifar"


@pytest.fixture(scope="session")
def fashion_mnist():
    path = Path("/usr/share/datasets/fashion-mnist")
    if not path.exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    return path


@pytest.fixture(scope="session")
def sample():
    """The flags that name the 200 ImageNet photographs."""
    return ["--data_dir", shared("imagenet-sample"), "--classes", shared("imagenet-sample/classes.txt")]


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Eight of them, in their own sizes and without JPEG's rounding, as val/CLASS/IMAGE in four classes."""
    folder = tmp_path_factory.mktemp("photos")
    for index, path in enumerate(sorted(shared("imagenet-sample/val").glob("*/*"))[:8]):
        (folder / f"val/{index % 4}").mkdir(parents=True, exist_ok=True)
        Image.open(path).convert("RGB").save(folder / f"val/{index % 4}/{index}.png", compress_level=0)
    return folder


def predict(tmp_path, checkpoint, *flags):
    run("evaluator", "--checkpoint", checkpoint, "--save_predictions", "--output_dir", tmp_path, *flags)
    return table(tmp_path / "predictions.tsv")


def withheld(tmp_path, checkpoint, *flags):
    """The predictions and the log of a score that is unconfirmed."""
    finished = run(
        "evaluator", "--checkpoint", checkpoint, "--save_predictions", "--output_dir", tmp_path, *flags, status=3
    )
    assert finished.stdout == ""
    return table(tmp_path / "predictions.tsv"), finished.stderr


def advised_flags(log):
    """The last that the log gives to confirm what it has assumed."""
    return shlex.split(re.findall(r": (--.*)", log)[-1])


def worst_difference(rows, logits):
    """Between our top five and the same classes' expected logits."""
    pairs = zip(map(top5, rows), np.asarray(logits), strict=True)
    return max(np.abs(ours - expected[classes]).max() for (classes, ours), expected in pairs)


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    """Imported here, since it needs this module, and only some tests need its imports."""
    from trained_runs import Workshop

    return Workshop(tmp_path_factory.mktemp("workshop"))
