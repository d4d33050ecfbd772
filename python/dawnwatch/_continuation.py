"""Whether a script that loads its own checkpoint goes on with the run in its folder. Only its weights can tell."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _files

VALUES_PER_TENSOR = 64
# The script's own checkpoint may be from between two saves. It is then nearer to the last than the one before is.
NEARER = 0.9


class StartingWeights:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.names = [name for name, _ in model.named_parameters()]
        self.at_start = self.of_model()
        self.has_stepped = False
        # The script may load them inside the `with` block.
        self.hook = register_optimizer_step_pre_hook(self.before_step)

    def before_step(self, *_: Any) -> None:
        if not self.has_stepped:
            self.has_stepped = True
            self.at_start = self.of_model()

    def close(self) -> None:
        self.hook.remove()

    def sample(self, weights: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        """`None` for another network's."""
        with suppress(Exception):
            parts = (weights[name].detach().flatten() for name in self.names)
            return torch.cat([part[:: len(part) // VALUES_PER_TENSOR + 1].float().cpu() for part in parts])
        return None

    def of_model(self) -> torch.Tensor | None:
        return self.sample(dict(self.model.named_parameters()))

    def are_from(self, model_dir: Path) -> bool:
        start, now = self.at_start, self.of_model()
        later: list[torch.Tensor] = []
        for step in reversed(_files.steps(model_dir)):
            saved = _files.read_checkpoint(model_dir, step)
            stored = self.sample(saved.get("state_dict", {}))
            # Any script with the same seed has the weights of epoch 0.
            if start is None or stored is None or stored.shape != start.shape or not saved["dawnwatch"]["epoch"]:
                continue
            is_just_loaded = not later and now is not None and torch.equal(now, stored)
            if is_just_loaded or torch.equal(start, stored):
                return True
            if len(later) == 1 and torch.dist(start, later[0]) < NEARER * torch.dist(stored, later[0]):
                return True
            later.append(stored)
        return False
