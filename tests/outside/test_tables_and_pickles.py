"""Polars' Parquet, a column for each class, and CIFAR's pickles, against the libraries that write and read them."""

import io
import pickle
import struct

import numpy as np
import pandas
import polars
import pytest
import torchvision
from conftest import predict, run, worst_difference
from tiny_resnet import EXACT, PLAIN, STATED, noise, resnet, save, tensor

IMAGES = [noise(seed) for seed in range(6)]
# Not in the order of their names.
CLASSES = ["scab", "healthy", "rust"]
LABELS = [0, 0, 1, 1, 2, 2]


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def assert_scored(folder, data, images, labels, classes):
    network = resnet(tensor(images), classes)
    rows = predict(folder, save(network, folder), "--data_dir", data, *STATED, PLAIN)
    assert [int(row["label"]) for row in rows] == list(labels)
    assert worst_difference(rows, network(tensor(images))) < EXACT


def refusal(folder, data):
    return run("evaluator", "--checkpoint", folder / "model.pth", "--data_dir", data, *STATED, PLAIN, status=1).stderr


@pytest.mark.parametrize("options", [{}, {"compression": "lz4"}, {"compression": "gzip"}], ids=str)
def test_polars(tmp_path, options):
    frame = polars.DataFrame({"image": [png(image) for image in IMAGES], "label": LABELS})
    (tmp_path / "data").mkdir()
    frame.write_parquet(tmp_path / "data/val.parquet", **options)
    assert_scored(tmp_path, tmp_path / "data", IMAGES, LABELS, 3)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("dtype", [int, float, bool])
def test_a_column_for_each_class(tmp_path, kind, dtype):
    data = tmp_path / "data"
    (data / "images").mkdir(parents=True)
    for index, image in enumerate(IMAGES):
        image.save(data / f"images/Leaf_{index}.png")
    marks = pandas.DataFrame(np.eye(3)[LABELS], columns=CLASSES)

    def write():
        if kind == "csv":
            marks.astype(dtype).assign(image_id=[f"Leaf_{index}" for index in range(6)]).to_csv(data / "val.csv")
        else:
            marks.astype(dtype).assign(image=[png(image) for image in IMAGES]).to_parquet(data / "val.parquet")

    write()
    assert_scored(tmp_path, data, IMAGES, marks.to_numpy().argmax(1), 3)


class Python2Pickler(pickle._Pickler):
    """CIFAR's own files come from Python 2, whose one type for text and bytes has other opcodes."""

    def save(self, value, save_persistent_id=True):
        if not isinstance(value, str | bytes):
            return super().save(value, save_persistent_id)
        raw = value.encode() if isinstance(value, str) else value
        return self.write(pickle.BINSTRING + struct.pack("<i", len(raw)) + raw)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("name", "protocol", "order"), [("CIFAR10", 2, "C"), ("CIFAR100", 2, "F"), ("CIFAR10", 5, "C")]
)
def test_cifars_pickles(tmp_path, monkeypatch, name, protocol, order):
    kind = getattr(torchvision.datasets, name)
    classes, folder = int(name.removeprefix("CIFAR")), tmp_path / "data" / kind.base_folder
    folder.mkdir(parents=True)

    def dump(value, file):
        with open(folder / file, "wb") as opened:
            (Python2Pickler if protocol == 2 else pickle.Pickler)(opened, protocol).dump(value)

    random = np.random.default_rng(0)
    for file, _ in kind.train_list + kind.test_list:
        labels = random.integers(0, classes, 12).tolist()
        batch = {"labels": labels} if classes == 10 else {"coarse_labels": [0] * 12, "fine_labels": labels}
        batch["data"] = np.asarray(random.integers(0, 256, (12, 3072), np.uint8), order=order)
        dump(batch, file)
    dump({kind.meta["key"]: [f"kind {label}" for label in range(classes)]}, kind.meta["filename"])
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    images, labels = zip(*kind(tmp_path / "data", train=False), strict=True)

    dump({**batch, "batch_label": Touch(tmp_path / "executed")}, file)
    assert_scored(tmp_path, tmp_path / "data", images, labels, classes)
    assert not (tmp_path / "executed").exists()
    flags = ["--data_dir", tmp_path / "data", "--model_dir", tmp_path / "run", "--train_steps=1", "--model=resnet20"]
    log = run("trainer", *flags, "--train_batch_size=2").stderr
    assert f"{12 * len(kind.train_list)} training and 12 validation images, {classes} classes" in log
    assert "kind 9" in (tmp_path / "run/run.json").read_text()
    (folder / file).write_bytes((folder / file).read_bytes()[:9000])
    assert f"{file} as CIFAR-{classes} (download it again): its pickle is cut short" in refusal(tmp_path, folder)
