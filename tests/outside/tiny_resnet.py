"""A ResNet that dawnwatch runs without Python, saved as each trainer saves it."""

import argparse

import numpy as np
import timm
import torch
from PIL import Image
from torch_side import lively

SIDE = 32
# All that a run could otherwise only be assumed to do.
STATED = [f"--image_size={SIDE}", "--crop_pct=squash", "--interpolation=bilinear", "--mean=0", "--std=1"]
# The same for square images, as timm's arguments.
AS_STATED = {"img_size": SIDE, "crop_pct": 1.0, "interpolation": "bilinear", "mean": [0.0] * 3, "std": [1.0] * 3}
PLAIN = "--network=torchvision:resnet18"
EXACT = 1e-4


def noise(seed, shape=(SIDE, SIDE)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8))


def tensor(images):
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2) / 255


def resnet(inputs, classes):
    torch.manual_seed(0)
    network = lively(timm.create_model("resnet18", num_classes=classes, channels=(8, 8, 16, 16)), inputs)
    assert network(inputs).std(0).max() > 0.01, "the network should tell images apart"
    return network


def save(network, folder, trainer=None, **arguments):
    """Returns the checkpoint's path."""
    args = argparse.Namespace(model="resnet18", **AS_STATED | arguments)
    record = {
        None: {},
        "timm": {"arch": "resnet18", "epoch": 0, "version": 2, "args": args},
        "torchvision": {"epoch": 0, "args": argparse.Namespace(model="resnet18", val_crop_size=SIDE)},
    }[trainer]
    torch.save({"state_dict": network.state_dict(), **record}, folder / "model.pth")
    return folder / "model.pth"
