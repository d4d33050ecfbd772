"""Tests of the real binaries against PyTorch, Pillow and published data. One that lacks its data is skipped."""

import csv
import os
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
from measuring import binary


def run(name, *flags, status=0):
    finished = subprocess.run([binary(name), "--device=cpu", *map(str, flags)], capture_output=True, text=True)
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


def unpacked(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    with tarfile.open(shared(f"{name}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / name


@pytest.fixture(scope="session")
def cifar(tmp_path_factory):
    return unpacked("cifar10-jpeg", tmp_path_factory)


@pytest.fixture(scope="session")
def fashion_mnist():
    path = Path("/usr/share/datasets/fashion-mnist")
    if not path.exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    return path
