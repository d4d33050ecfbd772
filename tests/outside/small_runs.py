"""A tiny data set and network for `dawnwatch.Run`, with the trainer's own validation."""

import dawnwatch
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

CLASSES = ["blue", "green", "red"]
PLAIN = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])


def write_colours(folder):
    """Returns a `val` folder of noisy images, each mostly of its class's colour."""
    noise = np.random.default_rng(0)
    for label, name in enumerate(CLASSES):
        (folder / "val" / name).mkdir(parents=True)
        for index in range(4):
            pixels = noise.integers(0, 60 + 25 * index, (8, 8, 3)) + 110 * (np.arange(3) == 2 - label)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / "val" / name / f"{index}.png")
    return folder / "val"


class Colours(nn.Module):
    """It knows the classes from the start, so that no other order of the labels scores better."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)
        self.head.weight.data += 8 * torch.eye(3).flip(0)

    def forward(self, images):
        return self.head(images.mean((2, 3)))


def tensors(val, transform=PLAIN):
    pairs = datasets.ImageFolder(val, transform)
    return torch.stack([image for image, _ in pairs]), torch.tensor(pairs.targets)


def numbers(logits, labels):
    return 100 * (logits.argmax(1) == labels).double().mean().item(), nn.functional.cross_entropy(logits, labels).item()


def validate(model, val, transform=PLAIN):
    """The top-1 and the loss."""
    images, labels = tensors(val, transform)
    with torch.no_grad():
        return numbers(model(images), labels)


def train(model, optimizer, val):
    images, labels = tensors(val)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()


def new_run(folder, model, val, transform=PLAIN, **options):
    # A checkpoint that cannot be scored would otherwise be given time to become whole.
    return dawnwatch.Run(folder, model, val_dir=val, transform=transform, **{"flags": ["--settle_secs=0"]} | options)


def assert_rows(folder, expected):
    """`expected` has each epoch's top-1 and loss."""
    rows = {row["epoch"]: (row["top1"], row["loss"]) for row in dawnwatch.results(folder)}
    assert rows == {epoch: pytest.approx(pair, abs=2e-4, rel=2e-4) for epoch, pair in expected.items()}
