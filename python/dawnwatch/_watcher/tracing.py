"""Which batch and which calls a tensor comes from, and what the script does with it.

A model's output is not always what the script's accuracy rests on: it may average views, mask classes or shift the
labels. So the script's own ranking, loss and comparison are noted.
"""

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .labels import MOST_CLASSES, as_labels, as_marks
from .passes import Batch, Call, Use
from .tensors import Array, as_array, plain

# With the axis that each takes by default, and the place of that argument.
RANKINGS = {"argmax": (None, 1), "max": (None, 1), "topk": (-1, 2), "argsort": (-1, 1), "sort": (-1, 1)}
LOSSES = {"cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
LOSSES |= {"multilabel_soft_margin_loss"}
THRESHOLDS = {"gt", "__gt__", "ge", "__ge__"}
COMPARISONS = {"eq", "__eq__", "ne", "__ne__"}
EXPORTS = {"numpy", "tolist", "__array__", "cpu"}
IN_PLACE = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv")}


class Origin(NamedTuple):
    batch: Batch
    calls: frozenset[Call]


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            yield from tensors_in(value)


def storage_of(tensor: torch.Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        try:
            return tensor.untyped_storage()
        except RuntimeError:
            # A sparse tensor has none, and nor has one inside `vmap`.
            return None


def rows_of(tensor: torch.Tensor, count: int) -> torch.Tensor | None:
    """As `[count, scores]`, if it is a row of floats for each image."""
    tensor = plain(tensor)
    extents = [extent for extent in tensor.shape if extent != 1]
    is_in_rows = len(extents) <= 1 if count == 1 else tensor.shape[:1] == (count,) and len(extents) <= 2
    fits = is_in_rows and tensor.is_floating_point() and 0 < tensor.numel() <= count * MOST_CLASSES
    return tensor.reshape(count, -1) if fits else None


def scores_of(tensor: torch.Tensor, count: int) -> Array | None:
    rows = rows_of(tensor, count)
    return None if rows is None else as_array(rows)


def undecided_scores(tensor: torch.Tensor, count: int) -> Array | None:
    """Decisions, as after a threshold, are no scores."""
    scores = scores_of(tensor, count)
    return None if scores is None or as_marks(scores, count) is not None else scores


class Tracer:
    def __init__(self) -> None:
        # By storage, which a tensor shares with its views and with any subclass that it is cast to.
        self.origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()

    def mark(self, tensor: torch.Tensor, origin: Origin | None) -> None:
        if (storage := storage_of(tensor)) is None:
            return
        if origin:
            self.origins[storage] = origin
        else:
            self.origins.pop(storage, None)

    def origin(self, tensor: Any) -> Origin | None:
        storage = storage_of(tensor) if isinstance(tensor, torch.Tensor) else None
        return None if storage is None else self.origins.get(storage)

    def origin_of_all(self, values: Any) -> Origin | None:
        """`None` if they come from no batch, or from several."""
        origins = [origin for tensor in tensors_in(values) if (origin := self.origin(tensor))]
        if not origins or any(origin.batch is not origins[0].batch for origin in origins):
            return None
        return Origin(origins[0].batch, frozenset().union(*(origin.calls for origin in origins)))

    def note(self, name: str, arguments: Any, keywords: dict[str, Any], result: Any) -> Batch | None:
        """Returns the batch, if the operation was on what a model made of one."""
        given = [*arguments, *keywords.values()]
        if name == "to" or name.endswith(("_as", "_like")):
            # The others give only a type, a device or a shape.
            given = given[:1]
        is_in_place = name in IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        results = list(tensors_in(arguments[:1] if is_in_place else result if isinstance(result, tuple) else [result]))
        if not results and name not in EXPORTS:
            return None
        origin = self.origin_of_all(given[1:] if name == "copy_" else given)
        if origin and origin.batch.readings is not None:
            origin = None
        if origin and origin.calls and (use := self.use(name, given, keywords, result, origin)):
            origin.batch.uses.append(use)
        for tensor in results:
            if is_in_place or (origin and not self.origin(tensor)):
                self.mark(tensor, origin)
        return origin.batch if origin and origin.calls else None

    def use(self, name: str, given: list[Any], keywords: dict[str, Any], result: Any, origin: Origin) -> Use | None:
        count, first = origin.batch.size, self.origin(given[0])
        origin.batch.operations.add(name)
        if name in COMPARISONS:
            return self.comparison(given, count)
        if first and first.calls and name in RANKINGS:
            return ranking(name, given, keywords, result, first)
        if first and first.calls and name in LOSSES and (scores := scores_of(given[0], count)) is not None:
            target = keywords["target"] if "target" in keywords else given[1]
            if (of_target := self.origin(target)) and of_target.calls:
                return None
            targets = as_array(target)
            return Use("loss", first.calls, scores, None, as_labels(targets, count), name, as_marks(targets, count))
        if first and first.calls and name in THRESHOLDS and len(given) > 1:
            scores = undecided_scores(given[0], count)
            if levels := set(threshold(scores, given[1])):
                origin.batch.thresholds |= levels
                return Use("export", first.calls, scores)
        if name in EXPORTS:
            scores = undecided_scores(given[0], count)
            return None if scores is None else Use("export", origin.calls, scores)
        modules = [call.module for call in origin.calls]
        if len(modules) > len(set(map(id, modules))) and isinstance(result, torch.Tensor):
            scores = undecided_scores(result, count)
            return None if scores is None else Use("combine", origin.calls, scores)
        return None

    def comparison(self, given: list[Any], count: int) -> Use | None:
        """Of predictions with labels. The first may be the top k, against which the second are repeated."""
        pair = [(value, self.origin(value)) for value in given[:2] if isinstance(value, torch.Tensor)]
        made = [(tensor, origin) for tensor, origin in pair if origin and origin.calls]
        others = [tensor for tensor, origin in pair if not (origin and origin.calls) and plain(tensor).numel() >= count]
        if len(made) != 1 or len(others) != 1:
            return None
        (tensor, origin), target = made[0], others[0]
        predicted, labels = torch.broadcast_tensors(plain(tensor), plain(target))
        if predicted.dim() == 2 and predicted.numel() > count:
            axis = next((axis for axis in (0, 1) if labels.stride(axis) == 0), None)
            if axis is None:
                return None
            predicted, labels = predicted.select(axis, 0), labels.select(axis, 0)
        if predicted.numel() != count:
            return None
        chosen, truth = (as_labels(as_array(values).reshape(count), count) for values in (predicted, labels))
        return None if chosen is None or truth is None else Use("compare", origin.calls, None, chosen, truth)


def threshold(scores: Array | None, level: Any) -> Iterator[float]:
    """As a probability. Zero is left out: for logits it is the usual one, and libraries also test a range with it."""
    if scores is None or scores.shape[1] < 2:
        return
    is_small = isinstance(level, torch.Tensor) and plain(level).shape in ((), (1,), scores.shape[1:])
    are_probabilities = scores.min() >= 0 and scores.max() <= 1
    for each in plain(level).flatten().tolist() if is_small else [level]:
        if isinstance(each, int | float) and 0 < abs(each) < 30 and (each < 1 or not are_probabilities):
            yield float(each) if are_probabilities else 1 / (1 + math.exp(-each))


def ranking(name: str, given: list[Any], keywords: dict[str, Any], result: Any, origin: Origin) -> Use | None:
    count, (default_axis, place) = origin.batch.size, RANKINGS[name]
    by_place = given[place : len(given) - len(keywords)]
    axis = keywords.get("dim", keywords.get("axis", by_place[0] if by_place else default_axis))
    indices = result[1] if isinstance(result, tuple) else result
    scores = scores_of(given[0], count)
    if scores is None or scores.shape[1] < 2 or plain(indices).is_floating_point():
        return None
    shape = plain(given[0]).shape
    is_over_classes = count == 1 if axis is None else isinstance(axis, int) and axis % len(shape) > 0
    if not (is_over_classes or len(shape) == 1) or (axis is not None and shape[axis] != scores.shape[1]):
        return None
    order = as_array(indices).reshape(count, -1)
    # A sort may rise or fall, and a `topk` may take the smallest.
    ends = [order[:, 0], order[:, -1]]
    best = max(ends, key=lambda chosen: int((scores[range(count), chosen] == scores.max(1)).sum()))
    return Use("rank", origin.calls, scores, best)
