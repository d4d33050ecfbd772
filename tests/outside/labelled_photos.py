"""A small network that is right on each of the `photos`, and the flags that say all about it."""

import functools
import shutil

import torch
from test_recorded_runs import narrow_resnet
from torch_side import AS_INPUTS, inputs

STATED = [*AS_INPUTS, "--network=torchvision:resnet18"]
LABELS = torch.arange(8) // 2
# In label order, which is not theirs as text.
NAMES = ["wren", "émeu", "owl", "kite"]


@functools.cache
def fitted_resnet(photos):
    network = narrow_resnet(photos)
    features = network.forward_head(network.forward_features(inputs(photos)), pre_logits=True)
    solution = torch.linalg.pinv(torch.cat([features, torch.ones(8, 1)], 1)) @ (4.0 * torch.eye(4)[LABELS])
    network.fc.weight.copy_(solution[:-1].T)
    network.fc.bias.copy_(solution[-1])
    return network


def named_as_birds(photos, folder):
    for label, name in enumerate(NAMES):
        shutil.copytree(photos / f"val/{label}", folder / "val" / name)
    return folder
