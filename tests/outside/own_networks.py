"""Networks as users write them, for `--network own_networks.py:NAME`."""

import ctypes
import os
from pathlib import Path

import torch
from torch import nn


class Own(nn.Module):
    """With tied weights, a buffer of each kind, and any size of input."""

    def __init__(self, classes=4):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 12, 3, 2), nn.BatchNorm2d(12), nn.SiLU())
        self.first = nn.Conv2d(12, 12, 3, padding=1, groups=3)
        self.second = nn.Conv2d(12, 12, 3, padding=1, groups=3)
        self.second.weight = self.first.weight
        self.register_buffer("order", torch.arange(11, -1, -1))
        self.register_buffer("stage", torch.tensor(0))
        self.register_buffer("gain", torch.ones(12, 1, 1))
        self.head = nn.Linear(12, classes)

    def features(self, images):
        x = self.stem(images)
        return (x + self.second(self.first(x).relu())[:, self.order] * self.gain).mean((2, 3))

    def forward(self, images):
        return self.head(self.features(images))


class ReadsAWeight(Own):
    """The older exporter keeps the number that it saw."""

    def forward(self, images):
        return super().forward(images) * (1 + 5 * float(self.head.bias.detach().abs().sum()))


class SortsInPython(Own):
    def forward(self, images):
        return self.head(torch.tensor([sorted(row) for row in self.features(images).tolist()]))


class Unreliable(Own):
    """Dies or hangs once in a batch of real images, as the file that $MISHAP names says."""

    def forward(self, images):
        mishap = Path(os.environ["MISHAP"])
        if images.any() and mishap.exists():
            kind = mishap.read_text()
            mishap.unlink()
            mishap.with_name("pid").write_text(str(os.getpid()))
            # This sleep holds the interpreter's lock, as hung native code may.
            os._exit(9) if kind == "die" else ctypes.PyDLL(None).sleep(1000)
        print("some noise on standard output")
        return super().forward(images)


class Hungry(Own):
    def forward(self, images):
        if len(images) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return super().forward(images)


def broken():
    return {}["network"]


if __name__ == "__main__":
    raise SystemExit("the main part of a script must not run")
