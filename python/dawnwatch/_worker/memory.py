"""Keeping a recorded pass from adding to the trainer's peak memory."""

import ctypes
import sys

import torch

WORTH_TRIMMING = 1 << 20
TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed(activation: torch.Tensor) -> None:
    """The small records of a pass land between its freed activations, whose pages glibc would then keep."""
    if TRIM and activation.numel() > WORTH_TRIMMING:
        TRIM(0)
