"""One pass over a loader, and what the script did with each of its batches."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._worker.call_form import CallForm
from .loaders import Loader
from .models import Model
from .tensors import Array, Path

_serials = itertools.count(1)


@dataclass(eq=False)
class Call:
    """Of a module that has weights, on tensors that come from a batch."""

    module: torch.nn.Module
    # If it takes another's output: the model that it is a part of, where that is known.
    holder: torch.nn.Module | None
    model: Model
    # How many calls of that module the batch has had before.
    turn: int
    # The calls that its input comes from.
    parents: frozenset["Call"]
    shape: tuple[int, ...]
    # `None` if its input is not the batch's images, one by one.
    fingerprints: list[int] | None = None
    # `None` if it takes more than those.
    form: CallForm | None = None
    is_in_snapshot: bool = False
    # Only a pass's first batch says so.
    is_in_training_mode: bool = False
    # Those that have a row for each image.
    outputs: dict[Path, Array] = field(default_factory=dict)


class Use(NamedTuple):
    """What the script has done with a tensor that comes from these calls."""

    # `rank`, `loss`, `compare`, `export` or `combine`.
    kind: str
    calls: frozenset[Call]
    scores: Array | None = None
    predicted: Array | None = None
    labels: Array | None = None
    # The function's.
    name: str = ""
    # A loss's targets, if they are rows of 0 and 1.
    marks: Array | None = None


class Reading(NamedTuple):
    """One batch's scores, as the script uses them."""

    # Those of one model come in the order in which they were made.
    calls: list[Call]
    scores: Array
    predicted: Array | None
    labels: Array | None
    # Where the first call's output has them, if they are just that.
    output: Path | None
    # Whether they are known to be scores of classes, and not features.
    are_for_classes: bool
    # The name of the loss that takes them.
    loss: str
    views: int
    marks: Array | None


@dataclass(eq=False)
class Batch:
    source: "Pass"
    size: int
    indices: list[int] | None
    names: list[str] | None
    candidates: dict[Path, Array]
    # Its parts that are rows of 0 and 1.
    marks: dict[Path, Array]
    # The widths of those that would be, but for labels that are not known.
    widths_with_gaps: set[int]
    # The probabilities that the script has compared its scores with.
    thresholds: set[float] = field(default_factory=set)
    # The names of its operations on the models' outputs.
    operations: set[str] = field(default_factory=set)
    calls: list[Call] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    # The calls, and the operations on their results.
    events: int = 0
    # By their calls. They are made once the script has gone on to a later batch.
    readings: dict[Any, Reading] | None = None


class Pass:
    def __init__(self, loader: Loader, iterator: Any, began: float) -> None:
        self.serial = next(_serials)
        self.loader = loader
        self.iterator = weakref.ref(iterator)
        self.began = began
        self.length = loader.batches
        self.drawn = 0
        self.has_stopped = False
        # When it was last drawn from, by a count of all draws.
        self.drawn_at = 0
        self.is_validation = False
        self.first_batch: Callable[[], Any] = lambda: None

        # The rest is only for while it is watched.
        self.batches: list[Batch] = []
        # How many of those have their readings.
        self.settled = 0
        self.called = 0
        self.role: str | None = None
        # The first image as it left the loader, and as it entered a model.
        self.first_image: list[Array] = []
        self.sends_pixels: bool | None = None
        # When the first model was first called.
        self.validated_at = 0.0
        # A sample of each model's weights at its first call, by its serial.
        self.weights: dict[int, Any] = {}

    def is_exhausted(self) -> bool:
        """Loaders often fetch ahead, so its last batches may still be on their way to the model."""
        return self.has_stopped or (self.loader.is_indexed and self.drawn == self.length)

    def is_whole(self) -> bool:
        has_all_images = not self.loader.is_indexed and sum(batch.size for batch in self.batches) == self.loader.images
        return bool(self.batches and self.batches[-1].calls) and (self.is_exhausted() or has_all_images)

    def is_kept(self) -> bool:
        """Whether the script has its batches to go through again, as `itertools.cycle` and `list` do."""
        return self.has_stopped and self.drawn > 2 and self.first_batch() is not None

    def is_alive(self) -> bool:
        return self.iterator() is not None

    def has_been_left(self) -> bool:
        return not self.is_alive() and not self.is_exhausted()
