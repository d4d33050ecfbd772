"""dawnwatch's networks in PyTorch, under the same tensor names."""

from itertools import pairwise

import torch
import torchvision
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, projected: bool, same_padding: bool) -> None:
        super().__init__()
        self.pads_itself = same_padding and stride == 2
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 0 if self.pads_itself else 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        projection = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*projection if projected else [])

    def forward(self, images: Tensor) -> Tensor:
        padded = images
        if self.pads_itself:
            padded = nn.functional.pad(images, (images.shape[3] % 2, 1, images.shape[2] % 2, 1))
        main = self.bn1(self.conv1(padded)).relu_()
        main = self.bn2(self.conv2(main))
        return torch.relu_(main + self.downsample(images))


class CifarResNet(nn.Module):
    """`same_padding` gives dawnwatch's exact numbers; without it PyTorch saves two copies a pass."""

    def __init__(self, depth: int, classes: int, same_padding: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)

        blocks = (depth - 2) // 6

        def stage(inputs: int, width: int) -> nn.Sequential:
            rest = [
                Block(width, width, stride=1, projected=False, same_padding=same_padding) for _ in range(blocks - 1)
            ]
            first = Block(inputs, width, stride=width // inputs, projected=True, same_padding=same_padding)
            return nn.Sequential(first, *rest)

        self.layer1 = stage(16, 16)
        self.layer2 = stage(16, 32)
        self.layer3 = stage(32, 64)
        self.fc = nn.Linear(64, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.bn1(self.conv1(images)).relu_()
        features = self.layer3(self.layer2(self.layer1(features)))
        logits: Tensor = self.fc(features.mean((2, 3)))
        return logits


class ResNet9(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        for number, (inputs, width) in enumerate([(3, 32), (32, 64), (64, 128), (128, 256)], 1):
            self.add_module(f"conv{number}", nn.Conv2d(inputs, width, 3, 1, 1, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(width))
        self.layer1 = nn.Sequential(Block(64, 64, stride=1, projected=False, same_padding=False))
        self.layer3 = nn.Sequential(Block(256, 256, stride=1, projected=False, same_padding=False))
        self.fc = nn.Linear(256, classes)

    def unit(self, number: int, values: Tensor) -> Tensor:
        convolution = self.get_submodule(f"conv{number}")
        batch_norm = self.get_submodule(f"bn{number}")
        values = torch.relu(batch_norm(convolution(values)))
        # The stem whitens, and never learns.
        return values.detach() if number == 1 else nn.functional.max_pool2d(values, 2, ceil_mode=True)

    def forward(self, images: Tensor) -> Tensor:
        features = self.unit(1, images)
        features = self.layer1(self.unit(2, features))
        features = self.unit(3, features)
        features = self.layer3(self.unit(4, features))
        logits: Tensor = self.fc(features.flatten(2).max(2).values)
        return logits


class ConvNet8(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        for number, (inputs, width) in enumerate(pairwise([3, 32, 64, 64, 256, 256, 256, 256]), 1):
            batch_norm = nn.BatchNorm2d(width)
            batch_norm.weight.requires_grad_(False)
            self.add_module(f"conv{number}", nn.Conv2d(inputs, width, 3, 1, 1, bias=False))
            self.add_module(f"bn{number}", batch_norm)
        # The stem whitens, and never learns.
        for name in ("conv1", "bn1"):
            self.get_submodule(name).requires_grad_(False)
        self.fc = nn.Linear(256, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = images
        for number in range(1, 8):
            features = self.get_submodule(f"conv{number}")(features)
            if number % 2 == 0:
                features = nn.functional.max_pool2d(features, 2, ceil_mode=True)
            features = nn.functional.gelu(self.get_submodule(f"bn{number}")(features))
        logits: Tensor = self.fc(features.flatten(2).max(2).values)
        return logits


def build(name: str, classes: int, same_padding: bool = True) -> nn.Module:
    if name == "convnet8":
        return ConvNet8(classes)
    depth = int(name.removeprefix("resnet"))
    if depth == 9:
        return ResNet9(classes)
    if depth in (20, 32, 44, 56, 110):
        return CifarResNet(depth, classes, same_padding)
    network: nn.Module = torchvision.models.get_model(name, num_classes=classes)
    return network
