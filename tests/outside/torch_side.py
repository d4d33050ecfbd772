"""Networks and inputs as PyTorch makes them."""

import torch
from torchvision import datasets, transforms

NORMALIZE = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
# The flags that say what `inputs` does, for a checkpoint that does not.
MOMENTS = ["--mean=0.485,0.456,0.406", "--std=0.229,0.224,0.225"]
CROP = ["--crop_pct=0.875", "--interpolation=bilinear"]
AS_INPUTS = ["--image_size=64", *CROP, *MOMENTS]
RESNET = "--network=resnet"


def transformed(folder, *steps):
    return torch.stack([image for image, _ in datasets.ImageFolder(folder / "val", transforms.Compose(steps))])


def prepared(folder, *last_steps):
    return transformed(folder, transforms.Resize(73), transforms.CenterCrop(64), *last_steps)


def inputs(folder, size=64, crop_pct=0.875, interpolation="bilinear"):
    resize = transforms.Resize(int(size / crop_pct), transforms.InterpolationMode(interpolation))
    return transformed(folder, resize, transforms.CenterCrop(size), transforms.ToTensor(), NORMALIZE)


def lively(network, images):
    """Gives a fresh network batch norms that matter, and logits that differ between images."""
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            torch.nn.init.uniform_(layer.weight, 0.2, 0.6)
            torch.nn.init.normal_(layer.bias, 0, 0.2)
        elif isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, 0, 3 / layer.in_features**0.5)
    with torch.no_grad():
        network.train()(images)
    return network.eval().requires_grad_(False)
