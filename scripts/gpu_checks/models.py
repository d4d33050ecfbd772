"""The networks of the GPU check. The evaluator imports this file too, through `--network`."""

import sys
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn
from torchvision.models import mobilenetv3, resnet

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import networks  # noqa: E402

CLASSES = 10


def resnet56() -> nn.Module:
    return networks.build("resnet56", CLASSES, same_padding=False)


def resnet50() -> nn.Module:
    return networks.build("resnet50", CLASSES)


def mobilenet_v3() -> Any:
    return torchvision.models.mobilenet_v3_large(num_classes=CLASSES)


def vit_small() -> Any:
    return torchvision.models.VisionTransformer(224, 16, 12, 6, 384, 1536, num_classes=CLASSES)


def short_resnet() -> Any:
    """Each kind of layer that ResNet-50 has."""
    return resnet.ResNet(resnet.Bottleneck, [2, 1, 1, 1], num_classes=CLASSES)


class TinyResNet(nn.Module):
    """A stem and one block, under torchvision's names."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 4, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(4)
        self.layer1 = nn.Sequential(resnet.BasicBlock(4, 4))
        self.fc = nn.Linear(4, CLASSES)

    def forward(self, images: torch.Tensor) -> Any:
        features = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu(), 3, 2, 1)
        return self.fc(self.layer1(features).mean((2, 3)))


def tiny_mobilenet() -> Any:
    """One block, with its depthwise convolution, squeeze-and-excitation and residual."""
    block = mobilenetv3.InvertedResidualConfig(8, 3, 16, 8, True, "HS", 1, 1, 1.0)
    return mobilenetv3.MobileNetV3([block], last_channel=16, num_classes=CLASSES)


def tiny_vit() -> Any:
    return torchvision.models.VisionTransformer(16, 8, 1, 2, 16, 32, num_classes=CLASSES)


def with_weights(name: str, size: int) -> nn.Module:
    """Random, but as in a trained network the logits are of ordinary size, and rounding does not grow with depth."""
    torch.manual_seed(0)
    network: nn.Module = globals()[name]()
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = None
                # Most values then lie where the nonlinearity is smooth.
                nn.init.uniform_(layer.weight, 0.4, 0.6)
                nn.init.uniform_(layer.bias, 0.2, 0.8)
        network(nn.functional.interpolate(torch.randn(8, 1, 8, 8), size, mode="bilinear").expand(-1, 3, -1, -1))
    return network.eval()
