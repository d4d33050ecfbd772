"""For scripts that know nothing of dawnwatch. Each prints its own validations, in lines that `watched.py` reads."""

import multiprocessing
import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

CLASSES = 4


def report(epoch, correct, images, table=""):
    # In one write, since a callback's evaluator prints its rows from another thread.
    print(f"\nvalidated [{table}] {epoch} {100 * float(correct) / images}\n", end="", flush=True)


def run_each(run):
    """Each name on the command line, in a process of its own."""
    for name in sys.argv[1:]:
        child = multiprocessing.get_context("fork").Process(target=run, args=(name,))
        child.start()
        child.join()
        assert child.exitcode == 0, name


def noisy_images(count, seed, shape=(3, 12, 12), classes=CLASSES):
    """Each class is a pattern under so much noise that the accuracy moves from epoch to epoch."""
    patterns = torch.randn(classes, *shape, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=generator)
    images = patterns[labels] * 0.25 + torch.randn(count, *shape, generator=generator)
    return TensorDataset((images * 32).round().clamp(-127, 128) / 32, labels)


class Net(nn.Module):
    def __init__(self, outputs=CLASSES, channels=3):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, 8, 3),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(5),
            nn.Flatten(),
            nn.Dropout(0.1),
        )
        self.head = nn.Linear(200, outputs)

    def forward(self, images):
        return self.head(self.body(images))
