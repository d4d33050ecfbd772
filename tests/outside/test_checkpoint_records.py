"""What checkpoints and the files beside them record is followed, or refused by name."""

import argparse
import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import timm
import timm.scheduler
import torch
import transformers
from conftest import predict, run, table, worst_difference
from labelled_photos import LABELS, NAMES, STATED, fitted_resnet, named_as_birds
from PIL import Image
from test_recorded_runs import narrow_resnet, save_as_timm, score
from torch_side import AS_INPUTS, MOMENTS, NORMALIZE, inputs, lively, transformed
from torchvision import transforms

BY_NAME = {name: label for label, name in enumerate(NAMES)}


@pytest.fixture
def network(photos):
    return fitted_resnet(photos)


@pytest.fixture(scope="module")
def birds(photos, tmp_path_factory):
    return named_as_birds(photos, tmp_path_factory.mktemp("birds"))


def test_numbers_of_numpy_and_pytorch_are_read_wherever_a_loop_puts_them(tmp_path, photos, network):
    records = [
        {"epoch": np.int64(1), "val_acc": np.float64(1)},
        {"epoch": np.uint8(2), "val_acc": np.float32(100)},
        {"epoch": np.array(3), "val_acc": np.array(1, dtype=">f2")},
        {"epoch": torch.tensor(4), "val_acc": torch.tensor([100.0], dtype=torch.float64)},
        {"epoch": np.array([5], dtype=np.int32), "metrics": {"val_acc": np.mean([True])}},
        {"epoch": np.float32(6), "metrics": {"train": {"acc": 0.5}, "val": {"acc": torch.tensor(100)}}},
        {"epoch": 7, "val_metrics": {"accuracy": np.array(1.0)}, "predictions": np.zeros(2_000_000, np.uint8)},
    ]
    for index, record in enumerate(records):
        protocol = {2: 4, 4: 5}.get(index, 2)
        torch.save(
            record | {"model": network.state_dict()}, tmp_path / f"last_{'abcdefg'[index]}.pt", pickle_protocol=protocol
        )
    run("evaluator", "--model_dir", tmp_path, "--data_dir", photos, *STATED, "--once")
    assert [row["epoch"] for row in table(tmp_path / "results.tsv")] == list("1234567")
    assert [score(tmp_path, epoch).get("trainer_top1") for epoch in range(1, 8)] == [100] * 7


@pytest.mark.parametrize(
    "record",
    [
        {"class_to_idx": BY_NAME, "classes": sorted(NAMES)},
        {"class_to_idx": dict(zip(np.array(NAMES), np.arange(4), strict=True))},
        {"idx_to_class": dict(enumerate(NAMES))},
        {"classes": np.array(NAMES)},
        {"class_names": np.array(NAMES, dtype=object)},
        {"config": {"label2id": {name: str(label) for name, label in BY_NAME.items()}}},
        {"args": argparse.Namespace(id2label=dict(enumerate(NAMES)))},
    ],
)
def test_labels_follow_the_classes_in_the_checkpoint(tmp_path, birds, network, record):
    torch.save(record | {"state_dict": network.state_dict()}, tmp_path / "net.pt")
    rows = predict(tmp_path, tmp_path / "net.pt", "--data_dir", birds, *STATED)
    assert [int(row["label"]) for row in rows] == [BY_NAME[row["image"].split("/")[0]] for row in rows]
    assert all(row["top5"].startswith(row["label"]) for row in rows)


def test_classes_that_share_a_label_are_refused(tmp_path, birds, network):
    torch.save({"class_to_idx": BY_NAME | {"kite": 2}, "state_dict": network.state_dict()}, tmp_path / "net.pt")
    log = run("evaluator", "--checkpoint", tmp_path / "net.pt", "--data_dir", birds, *STATED, status=1).stderr
    assert "`class_to_idx` gives several classes the label 2" in log


SCHEDULES = ["cosine", "tanh", "poly", "step", "multistep", "plateau", "constant", "wsd", "rsqrt", "none"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("warmup_prefix", [False, True])
@pytest.mark.parametrize("sched", SCHEDULES)
def test_a_timm_run_ends_where_its_scheduler_does(tmp_path, photos, network, sched, warmup_prefix):
    plan = {"sched": sched, "epochs": 7, "warmup_epochs": 1, "cooldown_epochs": 2, "warmup_prefix": warmup_prefix}
    plan |= {"lr_cycle_limit": 3, "lr_cycle_mul": 1.5 if warmup_prefix else 1.0, "decay_epochs": 2}
    args = argparse.Namespace(model="resnet18.tv_in1k", img_size=64, **plan)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    _, epochs = timm.scheduler.create_scheduler_v2(optimizer, **timm.scheduler.scheduler_kwargs(args))
    saver = timm.utils.CheckpointSaver(network, optimizer, args, checkpoint_dir=str(tmp_path))
    for index in (epochs - 2, epochs - 1):
        saver.save_checkpoint(index)
    run("evaluator", "--model_dir", tmp_path, "--data_dir", photos, "--once")
    assert [score(tmp_path, epoch).get("ends_run", False) for epoch in (epochs - 1, epochs)] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "cause", "remedy"),
    [
        ({"naflex_loader": True}, "--naflex-loader", None),
        ({"input_img_mode": "YCbCr"}, "--input-img-mode YCbCr", None),
        ({"dataset": "wds/", "val_num_samples": 4, "distributed": True}, "--val-num-samples", None),
        ({"tta": 2}, "--tta 2", ["--tta=none"]),
        ({"interpolation": "hamming"}, "`hamming`", ["--interpolation=bilinear"]),
        ({"mean": [124.0, 116.0, 104.0]}, "mean [124.0", MOMENTS),
        ({"crop_pct": 0.001}, "`crop_pct` is 0.001", ["--crop_pct=0.875"]),
    ],
)
def test_what_timm_does_and_we_cannot_is_refused_by_name(tmp_path, photos, network, arguments, cause, remedy):
    save_as_timm(tmp_path, network, model="resnet18.tv_in1k", **arguments)
    flags = ["--model_dir", tmp_path, "--data_dir", photos]
    log = run("evaluator", *flags, status=1).stderr
    assert cause in log and (remedy[0].split("=")[0] if remedy else "dawnwatch run") in log
    assert not (tmp_path / "results.tsv").exists()
    if remedy:
        run("evaluator", *flags, *remedy)
        assert table(tmp_path / "results.tsv")[0]["top1Accuracy"] == "100.00"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flags", ["--dataset=Birds --val-num-samples=2 --input-img-mode=RGB", "--val-split="])
def test_timms_own_script(tmp_path, photos, monkeypatch, flags):
    """Any name without a prefix is a folder, which is read whole. Without a split, its metric is the training loss."""
    script = Path(os.environ.get("DAWNWATCH_TRAINERS", "DAWNWATCH_TRAINERS")) / "timm/train.py"
    if not script.exists():
        pytest.skip(f"{script} is missing")
    for split in ("train", "val"):
        shutil.copytree(photos / "val", tmp_path / "data" / split)
    usual = "--model=resnet18 --num-classes=4 --img-size=32 -b4 -j0 --epochs=1 --device=cpu --experiment=run --output=."
    narrow = ["--model-kwargs", "channels=(8,8,16,16)"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "data", *usual.split(), *flags.split(), *narrow])
    # It asks for persistent workers, which cannot be had without any.
    create_loader = timm.data.create_loader
    monkeypatch.setattr(timm.data, "create_loader", lambda *a, **k: create_loader(*a, **k, persistent_workers=False))
    runpy.run_path(str(script), run_name="__main__")
    run("evaluator", "--model_dir=run", "--once")
    theirs = np.genfromtxt("run/summary.csv", delimiter=",", names=True)
    ours = score(tmp_path / "run", 1)
    if flags == "--val-split=":
        assert "trainer_top1" not in ours
    else:
        assert (ours["images"], ours["trainer_top1"]) == (8, theirs["eval_top1"])
        assert ours["loss"] == pytest.approx(theirs["eval_loss"], abs=1e-3)


@pytest.mark.parametrize("config", [{"mean": [0.1, 0.2, 0.3]}, {"mean": 127, "label_names": list("3210")}])
def test_a_stray_configuration_does_not_outrank_timms_arguments(tmp_path, photos, network, config):
    save_as_timm(tmp_path, network, model="resnet18.tv_in1k")
    (tmp_path / "config.json").write_text(json.dumps(config))
    run("evaluator", "--model_dir", tmp_path, "--data_dir", photos)
    loss = torch.nn.functional.cross_entropy(network(inputs(photos)), LABELS).item()
    assert score(tmp_path, 1)["loss"] == pytest.approx(loss, abs=1e-3)


def save_as_torchvision(folder, network, **arguments):
    args = argparse.Namespace(model="resnet18", val_crop_size=64, val_resize_size=73, epochs=1, **arguments)
    torch.save({"model": network.state_dict(), "epoch": 0, "args": args}, folder / "model_0.pth")
    return folder / "model_0.pth"


@pytest.mark.parametrize(
    ("backend", "interpolation"), [("tensor", "bilinear"), ("tensor", "bicubic"), ("pil", "nearest-exact")]
)
def test_torchvisions_backends(tmp_path, photos, backend, interpolation):
    network = narrow_resnet(photos)
    checkpoint = save_as_torchvision(tmp_path, network, backend=backend, interpolation=interpolation)
    resize = transforms.Resize(73, transforms.InterpolationMode(interpolation), antialias=True)
    steps = [resize, transforms.CenterCrop(64)]
    steps.insert(0 if backend == "tensor" else 2, transforms.PILToTensor())
    expected = network(transformed(photos, *steps, transforms.ConvertImageDtype(torch.float), NORMALIZE))
    assert worst_difference(predict(tmp_path, checkpoint, "--data_dir", photos), expected) < 0.05


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"backend": "tensor", "interpolation": "nearest"}, "--backend tensor"),
        ({"interpolation": "box"}, "`box`"),
        ({"interpolation": "bilinear", "cache_dataset": True}, "--cache-dataset"),
    ],
)
def test_what_torchvision_does_and_we_cannot_is_refused_by_name(tmp_path, photos, network, arguments, cause):
    flags = ["--checkpoint", save_as_torchvision(tmp_path, network, **arguments), "--data_dir", photos]
    log = run("evaluator", *flags, status=1).stderr
    assert cause in log
    if "cache_dataset" in arguments:
        assert "\t100.00\t" in run("evaluator", *flags, *log.split("`")[1].split()).stdout


def test_an_ultralytics_checkpoint_is_named(tmp_path, photos, network):
    """With the keys that its trainer leaves in the file when it ends."""
    (tmp_path / "classify/train/weights").mkdir(parents=True)
    record = {"epoch": -1, "best_fitness": None, "model": network, "ema": None, "updates": None, "train_args": {}}
    torch.save(record, tmp_path / "classify/train/weights/best.pt")
    log = run("evaluator", "--model_dir", tmp_path, "--data_dir", photos, "--once", status=1).stderr
    assert "Ultralytics" in log and "dawnwatch run" in log


@pytest.fixture(scope="module")
def transformers_resnet(photos):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=4)
    return lively(transformers.ResNetForImageClassification(config), inputs(photos))


def test_a_processor_of_several_parts_comes_before_an_image_processor(tmp_path, photos, transformers_resnet):
    class Processor(transformers.ProcessorMixin):
        def __init__(self, image_processor):
            super().__init__(image_processor)

    transformers_resnet.save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path)
    Processor(transformers.ViTImageProcessor(size={"height": 48, "width": 48})).save_pretrained(tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    pixels = processor([Image.open(path) for path in sorted(photos.glob("val/*/*"))], return_tensors="pt").pixel_values
    assert pixels.shape[-1] == 48
    rows = predict(tmp_path, tmp_path, "--data_dir", photos)
    assert worst_difference(rows, transformers_resnet(pixels).logits) < 1e-2


def test_datasets_turns_a_photograph_upright_without_any_processor(tmp_path, photos, transformers_resnet):
    turned = Image.Exif()
    turned[0x0112] = 6
    paths = sorted(shutil.copytree(photos, tmp_path / "data").glob("val/*/*"))
    for path in paths:
        Image.open(path).save(path, exif=turned, compress_level=0)
    images = datasets.Dataset.from_dict({"image": list(map(str, paths))}).cast_column("image", datasets.Image())
    prepare = transforms.Compose([transforms.Resize(73), transforms.CenterCrop(64), transforms.ToTensor(), NORMALIZE])
    expected = transformers_resnet(torch.stack([prepare(row["image"]) for row in images])).logits

    folder = tmp_path / "run/checkpoint-4"
    transformers_resnet.save_pretrained(folder)
    transformers.TrainerState(epoch=1, global_step=4, max_steps=4).save_to_json(folder / "trainer_state.json")
    flags = ["--data_dir", tmp_path / "data", *AS_INPUTS]
    assert worst_difference(predict(tmp_path, folder, *flags), expected) < 1e-2
    run("evaluator", "--model_dir", tmp_path / "run", *flags)
    loss = torch.nn.functional.cross_entropy(expected, LABELS).item()
    assert score(tmp_path / "run", 4)["loss"] == pytest.approx(loss, abs=1e-2)
