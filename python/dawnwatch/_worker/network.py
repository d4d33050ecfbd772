"""What the rest of the worker needs of a network, whichever framework built it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Floats = NDArray[np.float32]
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass
class Slot:
    """A tensor that each checkpoint supplies."""

    # A checkpoint may have it under any of these.
    names: list[str]
    shape: list[int]
    # The middle and the half width of random values that keep the network's activations in a usual range.
    usual_range: tuple[float, float]
    # Only for a tensor that shares its memory with others: where it starts in that.
    noise_start: int | None = None

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass
class Facts:
    """What the evaluator needs besides the slots."""

    # Names that a checkpoint may also have.
    unbound: list[str] = field(default_factory=list)
    # The name, length and CRC-32 of each table of whole numbers. The graph holds these as constants.
    integers: list[tuple[str, int, int]] = field(default_factory=list)
    # timm's preprocessing for this architecture, with the keys of its `pretrained_cfg`.
    timm_defaults: dict[str, Any] | None = None
    # The only height and width that it takes.
    image_size: tuple[int, int] | None = None


class Values(Protocol):
    """Those of all the slots, one after another."""

    def __getitem__(self, part: slice, /) -> Floats:
        """`part` lies within one slot."""


class Network(Protocol):
    slots: list[Slot]
    facts: Facts
    device: str
    # As `Slot.usual_range`, for pixels.
    pixel_range: tuple[float, float]
    # Of the pixels that it is given. They are RGB, unless they are a snapshot's.
    channels: int

    def load(self, values: Values) -> None: ...

    def arrange(self, pixels: Floats) -> Floats:
        """From `[images, height, width, channels]` to the network's own input."""

    def run(self, pixels: Floats) -> Floats: ...

    def ending(self, pixels: Floats) -> str:
        """What computes its output: `sigmoid`, `softmax`, a `layer`, or something `other`."""

    def calibrate(self, pixels: Floats) -> None:
        """Fits the usual ranges of normalising layers' statistics to the weights that are loaded."""

    def as_module(self) -> "torch.nn.Module":
        """From arranged pixels to logits."""


def split(values: Values, slots: list[Slot]) -> Iterator[Floats]:
    for slot, end in zip(slots, accumulate(slot.count for slot in slots), strict=True):
        yield values[end - slot.count : end].reshape(slot.shape)


def markers(slots: list[Slot]) -> Floats:
    """Values that number the slots, so that each can be recognised in a file that a framework saves."""
    return np.repeat(np.arange(1, len(slots) + 1, dtype=np.float32), [slot.count for slot in slots])


def marked_slot(slots: list[Slot], stored: NDArray[Any]) -> Slot | None:
    index = int(stored.flat[0]) - 1 if stored.size and stored.dtype.kind == "f" else -1
    return slots[index] if 0 <= index < len(slots) and slots[index].shape == list(stored.shape) else None


def kernel_range(fan_in: int) -> tuple[float, float]:
    return 0.0, math.sqrt(4.5 / max(fan_in, 1))


def in_grey(pixels: Floats) -> Floats:
    return (pixels @ LUMA)[..., None]
