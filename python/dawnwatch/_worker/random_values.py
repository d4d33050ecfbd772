"""Weights and pixels from a formula, which the evaluator's `probe.rs` has too. Stored descriptions depend on it."""

import math
from bisect import bisect_right
from itertools import accumulate

import numpy as np

from .network import Floats, Network

TRACING_SEED, PROBE_SEED, PIXEL_SEED = 1, 2, 3


def noise(seed: int, start: int, count: int, usual_range: tuple[float, float]) -> Floats:
    bits = np.arange(start, start + count, dtype=np.uint32) + np.uint32(seed * 0x9E3779B9 % 2**32)
    for multiplier in (0x7FEB352D, 0x846CA68B):
        bits ^= bits >> 16
        bits *= np.uint32(multiplier)
    middle, half_width = map(np.float32, usual_range)
    values: Floats = middle + half_width * ((bits >> 8).astype(np.float32) / np.float32(2**23) - np.float32(1))
    return values


def random_pixels(network: Network, images: int, size: tuple[int, int]) -> Floats:
    shape = images, *size, network.channels
    return noise(PIXEL_SEED, 0, math.prod(shape), network.pixel_range).reshape(shape)


class RandomWeights:
    """`Values` that are only made when they are asked for, so that they take no memory."""

    def __init__(self, network: Network, seed: int) -> None:
        self.slots = network.slots
        self.seed = seed
        self.offsets = [0, *accumulate(slot.count for slot in self.slots)]
        # Where each slot's values start in the formula's sequence.
        self.starts = [
            offset if slot.noise_start is None else slot.noise_start
            for slot, offset in zip(self.slots, self.offsets, strict=False)
        ]

    def __getitem__(self, part: slice) -> Floats:
        index = bisect_right(self.offsets, part.start) - 1
        start = self.starts[index] + part.start - self.offsets[index]
        return noise(self.seed, start, part.stop - part.start, self.slots[index].usual_range)
