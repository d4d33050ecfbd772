"""Finding the labels in a batch."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .tensors import Array, Path, as_array, leaves

LABEL_KEY = re.compile(r"(labels?|targets?|y|class(es)?|cls|category|gt)(_?(ids?|idx|index))?", re.IGNORECASE)
MOST_CLASSES = 100_000


class Unpairable(ValueError):
    """Its text completes "a validation pass gets no row, because ..."."""


def as_labels(values: Array, count: int) -> Array | None:
    """From whole numbers, or from rows that each name one class."""
    if values.dtype.kind not in "biuf" or values.ndim > 2:
        return None
    if values.size == count:
        is_whole = values.dtype.kind != "f" or bool(np.all(values == np.round(values)))
        return values.reshape(count).astype(np.int64) if is_whole else None
    is_one_hot = values.ndim == 2 and len(values) == count and np.allclose(values.sum(1), 1, atol=1e-2)
    return values.argmax(1) if is_one_hot and values.min() >= 0 and np.all(values.max(1) > 0.5) else None


def as_marks(values: Array, count: int) -> Array | None:
    """From rows of 0 and 1, which give an image any number of classes."""
    is_in_rows = values.dtype.kind in "biuf" and values.ndim == 2 and len(values) == count and values.shape[1] > 1
    return values != 0 if is_in_rows and np.all((values == 0) | (values == 1)) else None


def as_gaps(values: Array, count: int) -> Array | None:
    """From rows of 0 and 1, in which NaN or one other number stands for a label that is not known."""
    if values.dtype.kind not in "iuf" or values.ndim != 2 or len(values) != count or values.shape[1] < 2:
        return None
    gaps: Array = (values != 0) & (values != 1)
    others = np.unique(values[gaps])
    return gaps if len(others) == 1 and not 0 < others[0] < 255 and np.any(values == 0) else None


def as_lists(marks: Array) -> list[list[int]]:
    return [np.flatnonzero(row).tolist() for row in marks]


def candidates(batch: Any, count: int, read: Callable[[Array, int], Array | None] = as_labels) -> dict[Path, Array]:
    """The parts of a batch that may be its labels."""
    found = {}
    for path, leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor):
            if leaf.dim() > 2 or leaf.numel() > count * MOST_CLASSES or leaf.layout != torch.strided:
                continue
            leaf = as_array(leaf)
        if (labels := read(np.asarray(leaf), count)) is not None:
            found[path] = labels
    return found


def is_called_label(path: Path) -> bool:
    return bool(path and LABEL_KEY.fullmatch(str(path[-1])))


def choose(batches: list[dict[Path, Array]], classes: int, indices: list[int] | None) -> Array:
    """The labels of a pass in which the script was not seen to use any."""
    common = [path for path in batches[0] if all(path in batch for batch in batches)]
    columns = {path: np.concatenate([batch[path] for batch in batches]) for path in common}
    named = [labels for path, labels in columns.items() if is_called_label(path)]
    fitting = [
        labels
        for labels in named or columns.values()
        if labels.min() >= 0 and labels.max() < classes and (named or labels.tolist() != indices)
    ]
    # A test set without labels often has a constant in their place.
    if not fitting or fitting[0].min() == fitting[0].max():
        raise Unpairable(f"its batches have no labels from 0 to {classes - 1}, one for each image")
    if any(not np.array_equal(labels, fitting[0]) for labels in fitting):
        raise Unpairable("several parts of its batches could be the labels")
    return fitting[0]
