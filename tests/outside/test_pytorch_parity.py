"""Our checkpoints, logits and SGD steps against PyTorch's."""

import json

import networks
import numpy as np
import pytest
import torch
import torchvision
from conftest import run, shared, table, top5
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision import datasets, transforms

IMAGES, CLASSES = 16, 4
IMAGENET = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def photographs(folder, size):
    """The same few photographs for training and validation, at a size that needs no resampling."""
    for index, path in enumerate(sorted(shared("imagenet-sample/val").glob("*/*"))[:IMAGES]):
        for part in ("train", "val"):
            target = folder / part / f"class{index % CLASSES}" / f"{index}.png"
            target.parent.mkdir(parents=True, exist_ok=True)
            Image.open(path).convert("RGB").resize((size, size)).save(target)
    return folder


def batch(folder, *steps):
    images, labels = zip(*datasets.ImageFolder(folder / "val", transforms.Compose(steps)), strict=True)
    return torch.stack(images), torch.tensor(labels)


def standardised(image):
    return (image - image.mean()) / image.std(unbiased=False)


def loaded(model, path):
    network = networks.build(model, CLASSES)
    network.load_state_dict(load_file(path), strict=True)
    return network


@pytest.mark.parametrize("model", ["resnet18", "resnet50"])
def test_torchvision_loads_a_checkpoint_strictly_and_gives_its_logits(tmp_path, model):
    data = photographs(tmp_path / "data", 128)
    flags = [
        "--model",
        model,
        "--image_size",
        112,
        "--train_steps",
        12,
        "--train_batch_size",
        8,
        "--base_learning_rate",
        0.05,
    ]
    run("trainer", "--mode=train_and_eval", "--data_dir", data, "--model_dir", tmp_path, "--save_predictions", *flags)
    images, labels = batch(data, transforms.CenterCrop(112), transforms.ToTensor(), IMAGENET)
    with torch.no_grad():
        logits = loaded(model, tmp_path / "model.ckpt-12.safetensors").eval()(images)
    assert logits.std(0).min() > 0.01, "the network should tell images apart"
    for row, expected in zip(table(tmp_path / "eval/predictions-12.tsv"), logits.numpy(), strict=True):
        classes, ours = top5(row)
        assert np.abs(ours - expected[classes]).max() < 1e-3
    score = json.loads((tmp_path / "eval/scores/12.json").read_text())
    assert score["top1_correct"] == (logits.argmax(1) == labels).sum()
    assert score["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("model", "size", "nesterov", "smoothing"), [("resnet20", 30, False, 0.0), ("resnet18", 64, True, 0.1)]
)
def test_sgd_steps_match(tmp_path, model, size, nesterov, smoothing):
    # An epoch is one batch, and the warm-up's first rate is zero, so checkpoint 1 holds the first weights.
    data = photographs(tmp_path / "data", size)
    flags = [
        "--model",
        model,
        "--image_size",
        size,
        "--train_epochs",
        5,
        "--train_batch_size",
        IMAGES,
        "--augmentation=none",
    ]
    flags += ["--base_learning_rate=0.08", "--lr_schedule=1:2,0.5:4", "--weight_decay=0.05", f"--nesterov={nesterov}"]
    run("trainer", "--data_dir", data, "--model_dir", tmp_path, "--label_smoothing", smoothing, *flags)

    network = loaded(model, tmp_path / "model.ckpt-1.safetensors").double()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_running_stats()
    first = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    norms = [p for name, p in network.named_parameters() if p.ndim == 1 and name != "fc.bias"]
    others = [p for name, p in network.named_parameters() if p.ndim > 1 or name == "fc.bias"]
    groups = [{"params": norms}, {"params": others, "weight_decay": 0.05}]
    optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=nesterov)
    images, labels = batch(data, transforms.ToTensor(), standardised)
    for rate in (0, 0.005, 0.01, 0.01, 0.005):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images.double()), labels, label_smoothing=smoothing).backward()
        optimizer.step()

    ours = load_file(tmp_path / "model.ckpt-5.safetensors")
    for name, expected in network.state_dict().items():
        error, movement = ((tensor - expected).double().norm() for tensor in (ours[name], first[name]))
        # The reference is in f64, and can move by less than f32 can hold.
        assert error <= 0.01 * movement + torch.finfo(torch.float32).eps * expected.double().norm(), name


def test_fine_tuning_scales_each_kernels_gradient_by_its_norm(tmp_path):
    torch.manual_seed(0)
    network = torchvision.models.resnet18(num_classes=4).double()
    kernels = [tensor for tensor in network.parameters() if tensor.ndim == 4]
    # From below the limit of one, to as large as those of timm's weights.
    for kernel, scale in zip(kernels, np.geomspace(0.3, 10, len(kernels)), strict=True):
        kernel.data *= scale
    save_file(network.state_dict(), tmp_path / "start.safetensors")
    first = {name: tensor.clone() for name, tensor in network.named_parameters()}
    data = photographs(tmp_path / "data", 64)
    flags = [
        "--image_size=64",
        "--train_epochs=1",
        "--train_batch_size",
        IMAGES,
        "--augmentation=none",
        "--lr_schedule=1:0",
    ]
    flags += ["--init_checkpoint", tmp_path / "start.safetensors", "--weight_decay=0", "--optimizer=relative_sgd"]
    run("trainer", "--data_dir", data, "--model_dir", tmp_path / "run", *flags)

    optimizer = torch.optim.SGD(network.parameters(), lr=0.01 * IMAGES / 128, momentum=0.9)
    images, labels = batch(data, transforms.ToTensor(), IMAGENET)
    torch.nn.functional.cross_entropy(network(images.double()), labels).backward()
    for kernel in kernels:
        kernel.grad *= max(1, kernel.data.square().sum() / len(kernel))
    optimizer.step()
    ours = load_file(tmp_path / "run/model.ckpt-1.safetensors")
    for name, expected in network.named_parameters():
        # One ReLU that rounds the other way changes every earlier gradient by a percent.
        assert (ours[name] - expected).norm() <= 0.05 * (first[name] - expected).norm(), name


@pytest.mark.parametrize(("model", "size"), [("resnet20", 16), ("convnet8", 32)])
def test_bf16_is_at_least_as_near_to_the_exact_gradients_as_autocast(tmp_path, monkeypatch, model, size):
    """The first rate is zero, so the first checkpoint has the first weights, and its velocities are their gradients."""
    monkeypatch.setenv("DAWNWATCH_SIMD", "emulated-bf16")
    data = photographs(tmp_path / "data", size)
    flags = [
        "--model",
        model,
        "--image_size",
        size,
        "--train_steps=1",
        "--train_batch_size",
        IMAGES,
        "--augmentation=none",
    ]
    flags += ["--weight_decay=0", "--lr_schedule=1:2", "--dtype=bf16"]
    run("trainer", "--data_dir", data, "--model_dir", tmp_path, *flags)
    images, labels = batch(data, transforms.ToTensor(), standardised)

    def gradients(is_mixed):
        network = loaded(model, tmp_path / "model.ckpt-1.safetensors")
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            torch.nn.functional.cross_entropy(network(images), labels).backward()
        return {name: tensor.grad for name, tensor in network.named_parameters() if tensor.requires_grad}

    exact = gradients(False)
    ours, theirs = (
        sum((found[name] - exact[name]).square().sum() for name in exact).sqrt()
        for found in (load_file(tmp_path / "train/optimizer-1.safetensors"), gradients(True))
    )
    print(f"{model}: the error in bf16 is {ours / theirs:.2f} of autocast's")
    assert theirs / 100 < ours < theirs


@pytest.mark.parametrize("schedule", ["cosine", "onecycle"])
def test_schedules_match(tmp_path, schedule):
    flags = ["--train_steps=40", "--train_batch_size=2", "--image_size=8", "--log_steps=1", "--base_learning_rate=0.64"]
    run("trainer", "--model_dir", tmp_path, "--lr_schedule", schedule, *flags)
    lines = map(json.loads, (tmp_path / "train/journal.jsonl").read_text().splitlines())
    ours = [line["learning_rate"] for line in lines if line["event"] == "progress"]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    if schedule == "cosine":
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
    else:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=40, cycle_momentum=False)
    expected = []
    for _ in range(40):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert ours == pytest.approx(expected, rel=1e-6)
