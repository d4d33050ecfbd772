"""A pass whose images may each have any number of classes."""

import numpy as np

from . import labels
from .labels import Unpairable
from .passes import Batch, Reading
from .readings import SMALLEST, all_scores
from .tensors import Array

# The gap between one and the float below it.
BELOW_ONE = 2.0**-24
MASKED = "some of its labels are masked, as with -1, NaN or a second row of 0 and 1, which our metrics cannot leave out"


def targets(batches: list[Batch], readings: list[Reading]) -> Array | None:
    """A row of marks for each image. `None` unless some image has more or fewer classes than one."""
    width = readings[0].scores.shape[1]
    has_one_class_each = all(reading.labels is not None for reading in readings)
    if not has_one_class_each and any(width in batch.widths_with_gaps for batch in batches):
        raise Unpairable(MASKED)
    paths = [path for path in batches[0].marks if all(path in batch.marks for batch in batches)]
    paths = [path for path in paths if all(batch.marks[path].shape[1] == width for batch in batches)]
    parts = {path: np.concatenate([batch.marks[path] for batch in batches]) for path in paths}
    if all(reading.marks is not None for reading in readings):
        found = [np.concatenate([reading.marks for reading in readings if reading.marks is not None])]
    elif has_one_class_each or readings[0].loss:
        return None
    else:
        named = [path for path in paths if labels.is_called_label(path)]
        # Rows of attributes may come with one class for each image.
        if not named and any(labels.is_called_label(path) and path not in paths for path in batches[0].candidates):
            return None
        found = [parts[path] for path in named or paths]
    # A test set without labels often has zeros in their place.
    found = [marks for marks in found if marks.any() and np.any(marks.sum(1) != 1)]
    if any(not np.array_equal(marks, found[0]) for marks in found):
        raise Unpairable("several parts of its batches could be the labels")
    if not found:
        return None
    if any(part.any() and not part.all() and not np.array_equal(part, found[0]) for part in parts.values()):
        raise Unpairable(MASKED)
    if "softmax" in batches[0].operations and not {"sigmoid", "sigmoid_"} & batches[0].operations:
        raise Unpairable("its images have several classes, and the script takes a softmax over those")
    return found[0]


def logits(readings: list[Reading], loss: str) -> Array:
    """`loss` is the name of the training's, if that is known."""
    if any(reading.output is None and reading.views == 1 and not reading.loss for reading in readings):
        raise Unpairable("the script changes its model's outputs, and what its metrics take cannot be seen")
    scores = all_scores(readings).astype(np.float32, copy=False)
    takes_logits = readings[0].output is not None and (readings[0].loss or loss).endswith(
        ("with_logits", "margin_loss")
    )
    if takes_logits or not (scores.min() >= 0 and scores.max() <= 1):
        return scores
    shares = scores.astype(np.float64)
    odds: Array = np.maximum(shares, SMALLEST) / np.maximum(1 - shares, BELOW_ONE / 2)
    return np.log(odds).astype(np.float32)


def threshold(batches: list[Batch]) -> float | None:
    """The script's own, if it was seen to have just one."""
    seen = set().union(*(batch.thresholds for batch in batches))
    return seen.pop() if len(seen) == 1 else None
