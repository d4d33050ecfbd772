"""Stand-ins for a model's large weights, with which its copy takes next to no memory.

They are zeros in pages that the system has not yet had to supply. Those that get the same range of random values lie
almost on top of each other in one stretch of the formula's sequence, so they stay small once they are filled.
"""

from collections import defaultdict

import numpy as np
import torch

from ._worker.torch_network import usual_range

FEWEST_VALUES = 1 << 16
# Between the starts of two. It keeps them aligned, and their first values different.
SHIFT = 16 * 61


def stand_ins(model: torch.nn.Module) -> dict[int, torch.nn.Parameter]:
    """By the id of the weight that each stands for."""
    groups = defaultdict(list)
    for name, weight in model.named_parameters():
        is_plain = type(weight) is torch.nn.Parameter and weight.layout == torch.strided and weight.is_floating_point()
        if is_plain and weight.numel() >= FEWEST_VALUES:
            groups[usual_range(name, weight)].append(weight)
    made = {}
    for weights in groups.values():
        memory = np.zeros(max(weight.numel() for weight in weights) + SHIFT * len(weights), np.float32)
        for number, weight in enumerate(weights):
            values = torch.from_numpy(memory[SHIFT * number :][: weight.numel()].reshape(weight.shape))
            made[id(weight)] = torch.nn.Parameter(values, weight.requires_grad)
            vars(made[id(weight)])["noise_start"] = SHIFT * number
    return made
