"""Steps and epochs. A step is a backward pass, and an epoch a pass over the loader that feeds those."""

import itertools
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from . import tensors
from .epoch import Epoch
from .loaders import Loader
from .passes import Pass
from .tensors import Array

MOST_NODES, TENSORS_TRACKED = 50_000, 12
# A beginning has fewer than a mark, so that they are still among those if the graph varies.
TENSORS_IN_BEGINNING = 4
MOST_PAUSED = 8
# A tensor that is less alike than this to what it just was has been made anew.
LEAST_COSINE = 0.3
LOSSES = {
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits",
    "BinaryCrossEntropy": "binary_cross_entropy",
}


class Tracked(NamedTuple):
    tensor: torch.Tensor
    first: Array
    latest: Array


class Paused(NamedTuple):
    """A training that the script has left for another model's. It keeps no weights alive."""

    serial: int
    tracked: list[tuple["weakref.ref[torch.Tensor]", Array, Array]]
    steps: int
    epochs: float | None


class Graph:
    """What the autograd graph of a loss shows."""

    def __init__(self, roots: Any) -> None:
        # Those nearest to the loss come first, and are trained whatever else is frozen.
        self.weights: list[torch.Tensor] = []
        self.widths: set[int] = set()
        self.loss = ""
        roots = roots if isinstance(roots, list | tuple) else [roots]
        pending = deque(node for root in roots if (node := getattr(root, "grad_fn", None)))
        seen = set(pending)
        while pending and len(seen) < MOST_NODES:
            node = pending.popleft()
            kind = node.name().partition("Backward")[0]
            if isinstance(weight := getattr(node, "variable", None), torch.nn.Parameter):
                self.weights.append(weight)
            elif kind == "LogSoftmax":
                self.widths.update(node._input_metadata[0].shape[1:2])
            elif kind in LOSSES:
                self.loss = LOSSES[kind]
                self.widths.add(1)
            further = [after for after, _ in node.next_functions if after is not None and after not in seen]
            seen.update(further)
            pending.extend(further)


def is_made_anew(before: Tracked, now: Array, may_be_new_values: bool, may_be_restored: bool) -> bool:
    if np.array_equal(now, before.first):
        return may_be_restored or not np.array_equal(now, before.latest)
    with np.errstate(all="ignore"):
        cosine = now @ before.latest / (np.linalg.norm(now) * np.linalg.norm(before.latest))
    return may_be_new_values and bool(cosine < LEAST_COSINE)


class Progress:
    def __init__(self) -> None:
        # This process's backward passes. A run's steps count from where it began or resumed.
        self.clock = 0
        self.step_offset = 0
        self.epochs_before: float | None = 0.0
        self.epoch: Epoch | None = None
        # The passes that have begun since the last step.
        self.fresh: list[Pass] = []
        self.is_report_due = True
        self.tracked: list[Tracked] = []
        self.sampled_at = 0
        self.has_validated = False
        self.trained_ids: set[int] = set()
        self.widths: set[int] = set()
        self.loss = ""
        self.serials = itertools.count()
        self.serial = next(self.serials)
        self.paused: deque[Paused] = deque(maxlen=MOST_PAUSED)
        # How many passes have made epochs of this training, in this process.
        self.passes = 0
        # The loaders whose passes are a part of another's epoch, and those that have had one in this epoch.
        self.companions: set[int] = set()
        self.accompanied_by: set[int] = set()

    @property
    def loader(self) -> Loader | None:
        return self.epoch.source.loader if self.epoch else None

    def is_training_loader(self, loader: Loader) -> bool:
        is_remade = self.loader and self.loader.source == loader.source and loader.named_role in (None, "training")
        return loader.is_training or bool(is_remade)

    def count_step(self) -> None:
        self.clock += 1
        if self.epoch:
            self.epoch.count_step()

    def next_source(self) -> Pass | None:
        """The pass that the coming step begins, if it begins one."""
        fresh, self.fresh = self.fresh, []
        current = self.epoch.source if self.epoch else None
        fresh = [it for it in fresh if not it.is_validation and (not current or it.drawn_at > current.drawn_at)]
        goes_on = current and self.epoch and current.drawn > self.epoch.drawn
        is_on_last_batch = goes_on and current and not current.has_stopped and current.is_alive()
        if is_on_last_batch or (self.epoch and self.epoch.has_batches_waiting()):
            fresh = [it for it in fresh if self.is_training_loader(it.loader)]
        if not fresh or (goes_on and current and not current.is_exhausted() and current.is_alive()):
            return None
        latest = max(fresh, key=lambda it: it.drawn_at)
        # A look at one batch leaves a pass behind, and of two loaders that are zipped the longer makes the epoch.
        beside = [it for it in fresh if it is latest or (it.is_alive() and latest.drawn_at - it.drawn_at < len(fresh))]
        return max(beside, key=lambda it: (not it.is_exhausted() or it is latest, it.length or 0, it.drawn_at))

    def prepare_step(self, roots: Any, follows_validation: bool) -> bool:
        """Returns whether it is the first of a training, or the first since another model's."""
        source, previous, serial = self.next_source(), self.epoch, self.serial
        if source or not previous:
            self.choose_training(Graph(roots))
        if source:
            if not self.is_companion(source.loader, follows_validation):
                self.epochs_before = self.epochs() if self.epoch else self.epochs_before
                known_length = previous.source.drawn if previous and previous.source.has_stopped else None
                self.epoch, self.passes = Epoch(source, source.length or known_length), self.passes + 1
                self.accompanied_by.clear()
            source.loader.is_training = True
        return self.serial != serial

    def is_companion(self, loader: Loader, follows_validation: bool) -> bool:
        """Whether its pass belongs to the current epoch, as the second of two chained loaders does."""
        main = self.loader
        if not main or loader is main:
            return False
        if loader.serial in self.accompanied_by and self.epoch and self.epoch.source.has_stopped:
            # It has taken over, so its pass before this one was an epoch too.
            self.companions.remove(loader.serial)
            self.epochs_before = None if self.epochs_before is None else self.epochs_before + 1
            return False
        are_other_images = loader.images != main.images or bool(loader.names and not loader.repeats(main))
        if self.passes == 1 and not follows_validation and main.reference() is not None and are_other_images:
            self.companions.add(loader.serial)
        self.accompanied_by |= self.companions & {loader.serial}
        return loader.serial in self.companions

    def choose_training(self, graph: Graph) -> None:
        """Goes on with the current one, goes back to a paused one, or begins a new one."""
        ids = set(map(id, graph.weights))
        if ids and self.tracked and ids.isdisjoint(id(it.tensor) for it in self.tracked):
            others = [it for it in self.paused if it.serial != self.serial]
            earlier = next((it for it in others if any(id(weight()) in ids for weight, *_ in it.tracked)), None)
            tracked = [(weakref.ref(it.tensor), it.first, tensors.sample(it.tensor)) for it in self.tracked]
            now = Paused(self.serial, tracked, self.clock + self.step_offset, self.epochs())
            self.paused = deque([*(it for it in others if it is not earlier), now], maxlen=MOST_PAUSED)
            if earlier:
                self.go_to(earlier.serial, earlier.steps, earlier.epochs)
                self.tracked = [Tracked(it, *rest) for weight, *rest in earlier.tracked if (it := weight()) is not None]
        if self.track(graph) or not self.clock:
            self.go_to(next(self.serials), 0, 0.0)

    def go_to(self, serial: int, steps: int, epochs: float | None) -> None:
        self.serial, self.step_offset, self.epochs_before = serial, steps - self.clock, epochs
        self.epoch, self.has_validated, self.passes = None, False, 0

    def track(self, graph: Graph) -> bool:
        """Returns whether these are another model's weights, or have been set back to the start."""
        self.trained_ids, self.loss = set(map(id, graph.weights)), graph.loss
        self.widths = graph.widths
        chosen = ([weight for weight in graph.weights if weight.dim() > 1] or graph.weights)[:TENSORS_TRACKED]
        earlier = {id(it.tensor): it for it in self.tracked}
        pairs = [(earlier[id(weight)], weight) for weight in graph.weights if id(weight) in earlier]
        has_same_tensors = bool(pairs)
        if not pairs and [it.tensor.shape for it in self.tracked] == [weight.shape for weight in chosen]:
            pairs = list(zip(self.tracked, chosen, strict=True))
        # A search for a learning rate breaks off, and restores the weights.
        is_search = not self.has_validated and not (self.epoch and self.epoch.source.has_stopped)
        is_comparable = self.sampled_at == self.clock or not has_same_tensors
        anew = [is_made_anew(before, tensors.sample(now), is_comparable, is_search) for before, now in pairs]
        is_new = bool(chosen) and (not pairs or 2 * sum(anew) > len(anew))
        firsts = {} if is_new else {id(now): before.first for before, now in pairs}
        samples = zip(chosen, map(tensors.sample, chosen), strict=True)
        self.tracked = [Tracked(weight, firsts.get(id(weight), values), values) for weight, values in samples]
        return is_new

    def resume(self, position: dict[str, Any]) -> None:
        self.step_offset, self.epochs_before = position["step"] - self.clock, position["epoch"]
        is_within_epoch = self.epochs_before is not None and self.epochs_before % 1
        if self.epoch and is_within_epoch and position["epoch_length"]:
            # Its loader may leave out the batches that were done.
            self.epoch.length = max(self.epoch.length or 0, position["epoch_length"])

    def epochs(self) -> float | None:
        if not self.epoch:
            return None if self.clock + self.step_offset else 0.0
        share = self.epoch.share()
        return None if share is None or self.epochs_before is None else round(self.epochs_before + share, 7)

    def mark(self, is_beginning: bool = False) -> dict[str, Any]:
        self.tracked = [it._replace(latest=tensors.sample(it.tensor)) for it in self.tracked]
        self.sampled_at = self.clock
        sent = self.tracked[: TENSORS_IN_BEGINNING if is_beginning else None]
        return {
            "step": self.clock + self.step_offset,
            "epoch": self.epochs(),
            "epoch_length": self.epoch.length if self.epoch else None,
            "weights": [tensors.as_sent(it.tensor, it.latest) for it in sent],
        }

    def is_trained(self, module: torch.nn.Module) -> bool:
        return any(id(weight) in self.trained_ids for weight in module.parameters())
