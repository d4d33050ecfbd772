"""Noting a pass's batches, and the calls of models on them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._worker import datasets
from .._worker.call_form import CallForm
from . import labels, models, readings, tensors, tracing
from .models import Model
from .passes import Batch, Call, Pass
from .progress import Progress
from .reporting import Reporter
from .tracing import Origin, Tracer

# Hugging Face's models take these only for their loss.
FOR_THE_LOSS = {"labels", "num_items_in_batch"}


def call_form(usual: CallForm, images: torch.Tensor, arguments: Any, keywords: dict[str, Any]) -> CallForm | None:
    """`None` if the call has more than images and plain options."""
    given = dict(enumerate(arguments)) | {key: value for key, value in keywords.items() if key not in FOR_THE_LOSS}
    place = next((key for key, value in given.items() if value is images), None)
    others = {key: value for key, value in given.items() if key != place}
    if place is None or not all(isinstance(value, bool | int | float | str | None) for value in others.values()):
        return None
    named = tuple((key, value) for key, value in others.items() if isinstance(key, str))
    return usual._replace(place=place, arguments=tuple(map(others.get, range(len(arguments)))), keywords=named)


class Observer:
    def __init__(
        self, progress: Progress, roots: Callable[[], list[torch.nn.Module]], reporter: Callable[[], Reporter]
    ) -> None:
        self.progress = progress
        self.roots = roots
        self.reporter = reporter
        self.tracer = Tracer()
        self.models: Any = WeakIdKeyDictionary()
        # The modules with weights that are being run, and watched inside.
        self.enclosing: list[torch.nn.Module] = []
        # By a loader's serial: the events of one of its batches.
        self.usual_events: dict[int, int] = {}
        self.weighted: Any = WeakIdKeyDictionary()

    def clear(self) -> None:
        self.tracer.origins.clear()
        self.weighted.clear()

    def has_weights(self, module: torch.nn.Module) -> bool:
        if module not in self.weighted:
            self.weighted[module] = models.has_weights(module)
        return bool(self.weighted[module])

    def add_batch(self, source: Pass, content: Any, indices: Any) -> None:
        parts = [leaf for _, leaf in tensors.leaves(content)]
        found = [tensors.plain(part) for part in parts if isinstance(part, torch.Tensor)]
        largest = max(found, key=torch.Tensor.numel, default=None)
        size = len(largest) if largest is not None and largest.dim() else 0
        is_listed = source.loader.is_indexed and isinstance(indices, list | tuple) and len(indices) == size
        is_listed = is_listed and all(hasattr(index, "__index__") for index in indices)
        names = (part for part in parts if isinstance(part, list | tuple) and len(part) == size)
        batch = Batch(
            source,
            size,
            [int(index) % (1 << 63) for index in indices] if is_listed else None,
            next((list(part) for part in names if part and datasets.is_file_name(part[0])), None),
            labels.candidates(content, size) if size else {},
            labels.candidates(content, size, labels.as_marks) if size else {},
            {it.shape[1] for it in labels.candidates(content, size, labels.as_gaps).values()} if size else set(),
        )
        if size and not source.batches and largest is not None and (planes := tensors.as_planes(largest)):
            source.first_image = [tensors.as_floats(planes[0][0]).copy()]
        source.batches.append(batch)
        for tensor in found if size else ():
            self.tracer.mark(tensor, Origin(batch, frozenset()))

    def is_model_call(self, module: torch.nn.Module, arguments: Any, keywords: dict[str, Any]) -> bool:
        """A module that is given a whole batch, as a `LightningModule` may be, does the script's part too."""
        given = [*arguments, *keywords.values()]
        holds_batch = any(
            self.tracer.origin(leaf)
            for value in given
            if isinstance(value, list | tuple | dict)
            for _, leaf in tensors.leaves(value)
        )
        return self.has_weights(module) and (not holds_batch or any(map(self.tracer.origin, given)))

    @contextmanager
    def within(self, module: torch.nn.Module) -> Iterator[None]:
        count = len(self.enclosing)
        self.enclosing += [module] if self.weighted.get(module) else []
        try:
            yield
        finally:
            del self.enclosing[count:]

    def holder_of(self, module: torch.nn.Module) -> torch.nn.Module | None:
        holders = (it for it in [*self.enclosing[::-1], *self.roots()[::-1]] if it is not module)
        return next((it for it in holders if any(layer is module for layer in it.modules())), None)

    def begin_call(
        self, module: torch.nn.Module, arguments: Any, keywords: dict[str, Any]
    ) -> tuple[Batch, Call] | None:
        traced = [value for value in (*arguments, *keywords.values()) if self.tracer.origin(value)]
        origin = self.tracer.origin_of_all(traced)
        if origin is None or origin.batch.readings is not None or not origin.batch.source.batches:
            return None
        batch, source = origin.batch, origin.batch.source
        place = source.batches.index(batch, source.settled)
        self.settle(source, place)
        source.called = place + 1
        source.validated_at = source.validated_at or time.time()

        images = max(traced, key=lambda tensor: tensors.plain(tensor).numel())
        planes, form = tensors.as_planes(images) or (None, None)
        shape = (1, 1, *tensors.plain(images).shape)[-3:] if planes is None else tuple(planes.shape[1:])
        turn = sum(call.module is module for call in batch.calls)
        holder = self.holder_of(module) if origin.calls and batch is source.batches[0] else None
        call = Call(module, holder, self.model_of(module, source), turn, origin.calls, shape)
        call.is_in_training_mode = batch is source.batches[0] and models.is_in_training_mode(module)
        if planes is not None and form and len(planes) == batch.size and not origin.calls:
            call.fingerprints, call.form = tensors.fingerprints(planes), call_form(form, images, arguments, keywords)
            if not batch.calls:
                self.reporter().offer_pixels(batch, call, planes)
        batch.calls.append(call)
        return batch, call

    def model_of(self, module: torch.nn.Module, source: Pass) -> Model:
        if module not in self.models:
            self.models[module] = Model(module)
        model: Model = self.models[module]
        if model.serial not in source.weights:
            source.weights[model.serial] = models.sample(module, [it.tensor for it in self.progress.tracked])
        return model

    def end_call(self, batch: Batch, call: Call, output: Any) -> Pass:
        for path, leaf in tensors.leaves(output):
            if isinstance(leaf, torch.Tensor):
                self.tracer.mark(leaf, Origin(batch, call.parents | {call}))
                if (scores := tracing.scores_of(leaf, batch.size)) is not None and tensors.plain(leaf).dim():
                    call.outputs[path] = scores
        batch.events += 1
        return batch.source

    def settle(self, source: Pass, count: int) -> None:
        """The script has gone on from so many of the pass's batches."""
        for batch in source.batches[source.settled : count]:
            readings.settle(batch, self.progress.widths)
            if batch.events and not (source.is_exhausted() and batch is source.batches[-1] and batch.size == 1):
                self.usual_events[source.loader.serial] = batch.events
        source.settled = max(source.settled, count)

    def is_done_with(self, source: Pass) -> bool:
        """Whether the last batch has had all that the one before had. Many loops never ask for another."""
        usual = self.usual_events.get(source.loader.serial)
        return usual is not None and source.is_exhausted() and source.batches[-1].events >= usual
