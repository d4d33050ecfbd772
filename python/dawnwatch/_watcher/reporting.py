"""Sending a validation pass: its images as they enter the model, and then its logits and its model's weights."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from .._worker import datasets, pickling, scaling
from .._worker.torch_network import unwrapped
from . import models, multi_label, own_files, readings, tensors, trackers
from .channel import Channel, Refused, rank_and_world
from .labels import Unpairable, as_lists
from .passes import Batch, Call, Pass, Reading
from .progress import Progress

MAX_LOGITS = 1 << 28
# Of sets that are as large and have one shape. Random transforms would otherwise fill the disk.
MOST_SNAPSHOTS = 4


def labelled(batch: Batch, call: Call) -> set[int]:
    """A hash of each image with whatever may be its label."""
    parts = [it.tolist() for it in batch.candidates.values()] + [list(map(bytes, it)) for it in batch.marks.values()]
    return set(map(hash, zip(call.fingerprints or (), *parts, strict=False)))


def whole_transform(source: Pass) -> str | None:
    """From an image to the model's input, in words. `None` unless all of it is known."""
    printed, images = datasets.printed_transform(source.loader.dataset), source.first_image
    if not printed or len(images) != 2 or images[0].shape != images[1].shape:
        return None
    after = scaling.between(*(image.transpose(1, 2, 0) for image in images))
    return None if after is None else printed if after.is_none() else f"{printed}\nThen {after}."


class Reporter:
    def __init__(self, channel: Channel, progress: Progress, save: Callable[..., None]) -> None:
        self.channel = channel
        self.progress = progress
        self.save = save
        # Of the passes whose images have been sent: their loaders' serials and their images, each with the shape.
        self.sent_loaders: set[tuple[int, tuple[int, ...]]] = set()
        self.sent_images: dict[tuple[int | None, tuple[int, ...]], set[int]] = {}
        self.snapshots: Counter[tuple[int | None, tuple[int, ...]]] = Counter()
        # The serials of the trainings whose data have been recorded.
        self.recorded: set[int] = set()

    def role(self, source: Pass) -> str:
        if source.role is None:
            is_training = self.progress.is_training_loader(source.loader)
            source.role = "training" if is_training else source.loader.role(self.progress.loader)
        return source.role

    def offer_pixels(self, batch: Batch, call: Call, planes: torch.Tensor) -> None:
        """For each batch's first call."""
        source = batch.source
        if batch is source.batches[0] and len(source.first_image) == 1:
            source.first_image.append(tensors.as_floats(planes[0]).copy())
        if source.sends_pixels is None:
            kind = source.loader.images, call.shape
            is_sent = (source.loader.serial, call.shape) in self.sent_loaders
            is_sent = is_sent or self.sent_images.get(kind, set()).issuperset(labelled(batch, call))
            source.sends_pixels = (
                not is_sent and self.snapshots[kind] < MOST_SNAPSHOTS and self.role(source) != "training"
            )
        if source.sends_pixels:
            fields = {"pass": source.serial, "shape": call.shape, "model_bytes": tensors.bytes_of(call.module)}
            self.channel.tell("pixels", tensors.as_floats(planes), **fields)
            call.is_in_snapshot = True

    def forget(self, source: Pass) -> None:
        if source.sends_pixels:
            self.channel.tell("forget", **{"pass": source.serial})

    def no_row(self, cause: str, is_broken_off: bool = False) -> None:
        self.channel.tell("unpaired", cause=cause, is_broken_off=is_broken_off)

    def send(self, source: Pass, living: list[int]) -> None:
        """Raises `Unpairable` if no model has a whole pass."""
        found = readings.common(source.batches)
        if self.is_for_batch_norm(source, found[0][0]):
            return
        failures = []
        for of_model in found:
            try:
                self.send_share(source, of_model, living)
            except Unpairable as error:
                failures.append(error)
        if len(failures) == len(found):
            raise failures[0]
        first = found[0][0].calls[0]
        if len(found) > 1 and first.module is found[1][0].calls[0].module and found[0][0].predicted is None:
            text = "the model is called several times on each batch, and how the script combines the results cannot be "
            self.channel.tell("note", text=text + "seen. Each call is an evaluation of its own")
        self.record_training_data(source)

    def is_for_batch_norm(self, source: Pass, reading: Reading) -> bool:
        """As `update_bn` makes one, which looks at no output."""
        is_unused = reading.predicted is None and reading.labels is None
        return is_unused and self.role(source) == "training" and reading.calls[0].is_in_training_mode

    def send_share(self, source: Pass, found: list[Reading], living: list[int]) -> None:
        batches, loader = source.batches, source.loader
        count = sum(batch.size for batch in batches)
        if count * found[0].scores.shape[1] > MAX_LOGITS:
            raise Unpairable(f"it has more than {MAX_LOGITS} logits")
        indices = [index for batch in batches for index in batch.indices or ()]
        known_indices = indices if len(indices) == count else None
        if (marks := multi_label.targets(batches, found)) is None:
            logits, truth = readings.of_pass(batches, found, known_indices, self.progress.loss)
            labels, classes, threshold = truth.tolist(), int(truth.max()) + 1, None
        else:
            logits, threshold = multi_label.logits(found, self.progress.loss), multi_label.threshold(batches)
            labels, classes = as_lists(marks), marks.shape[1]
        self.channel.tell("trackers", runs=trackers.in_use(), python=sys.executable)
        if own_files.mentions_metrics_table():
            self.channel.tell("own_metrics_table")
        self.channel.ask(
            "validated",
            logits,
            clock=self.progress.clock,
            mark=self.progress.mark(),
            saved_at=source.validated_at,
            labels=labels,
            threshold=threshold,
            indices=known_indices,
            names=self.names(source, known_indices, count),
            classes=datasets.class_names(loader.dataset, classes),
            model=self.model(source, found),
            loader={
                "serial": loader.serial,
                "living": living,
                "role": self.role(source),
                "is_sharded": loader.is_sharded,
            },
            **self.inputs(source, [reading.calls[0] for reading in found]),
        )
        self.progress.has_validated = True
        self.point_out(source, found[0], logits)

    @staticmethod
    def names(source: Pass, indices: list[int] | None, count: int) -> list[str] | None:
        listed = source.loader.names
        if listed and indices:
            return [listed[index] for index in indices]
        in_batches = [name for batch in source.batches for name in batch.names or ()]
        is_in_order = not source.loader.is_indexed and listed and len(listed) == count
        return in_batches if len(in_batches) == count else listed if is_in_order else None

    def inputs(self, source: Pass, calls: list[Call]) -> dict[str, Any]:
        shape, cause = calls[0].shape, None
        fingerprints = [fingerprint for call in calls for fingerprint in call.fingerprints or ()]
        if any(call.fingerprints is None for call in calls):
            fingerprints = [0] * sum(batch.size for batch in source.batches)
            cause = "the model is not given one image for each label"
        elif any(call.shape != shape for call in calls):
            cause = "they have different sizes"
        elif self.role(source) == "training":
            cause = "they are the training images"
        has_pixels = source.sends_pixels and not cause and all(call.is_in_snapshot for call in calls)
        if has_pixels:
            source.sends_pixels = False
            self.sent_loaders.add((source.loader.serial, shape))
            self.sent_images.setdefault((source.loader.images, shape), set()).update(
                *map(labelled, source.batches, calls)
            )
            self.snapshots[source.loader.images, shape] += 1
        pixels = source.serial if has_pixels else None
        return {"shape": shape, "fingerprints": fingerprints, "pixels": pixels, "no_snapshot_because": cause}

    def model(self, source: Pass, found: list[Reading]) -> dict[str, Any]:
        reading = found[0]
        first = reading.calls[0]
        module = models.parts_as_one([call.module for call in reading.calls], reading.calls[-1].holder)
        sample = source.weights[first.model.serial]
        first.model.has_been_validated = True
        facts = {
            "serial": first.model.serial,
            "signature": models.signature(unwrapped(module)),
            "name": type(unwrapped(module)).__name__,
            "hint": first.model.hint,
            "is_trained": self.progress.is_trained(module),
            "views": reading.views,
            "is_ranked_unseen": reading.predicted is None,
            "sample": sample,
        }
        if rank_and_world()[0] != 0:
            return facts
        try:
            facts["weights"] = self.weights(first, module, sample)
        except Refused as error:
            return facts | {"unscorable": f"its weights were not saved: {error}"}
        if reading.views == 1 and any(it.output is None for it in found):
            return facts | {"unscorable": "the script changes its model's outputs before it ranks them"}
        if any(call.module is not module for call in reading.calls) or first.form is None:
            return facts | {"undescribed": f"its logits are not one module's, from the images alone; {models.NAME_IT}"}
        return facts | models.describe(module, first.form._replace(output=reading.output), self.channel)

    def weights(self, call: Call, module: torch.nn.Module, sample: Any) -> str:
        """Several loaders may be validated on the same ones."""
        model, clock = call.model, self.progress.clock
        if models.sample(call.module, [it.tensor for it in self.progress.tracked]) != sample:
            raise Refused("they changed before the pass was known to have ended")
        if module is not call.module or not model.saved or model.saved[:2] != (clock, sample):
            model.saved = clock, sample, models.save_weights(module, self.channel, self.save)
        return model.saved[2]

    def point_out(self, source: Pass, reading: Reading, logits: tensors.Array) -> None:
        """What is wrong with the script's own number, or may set it apart from the row."""
        loader, training, count = source.loader, self.progress.loader, len(logits)
        if self.role(source) == "training":
            return
        notes = []
        if reading.calls[0].is_in_training_mode:
            notes.append("validates with dropout or batch norm in training mode; model.eval() would end that")
        if loader.images and count < loader.images and rank_and_world()[1] == 1:
            notes.append(f"validates on {count} of its loader's {loader.images} images")
        if training and loader.source == training.source:
            notes.append("validates on the images that it trains on")
        if not np.isfinite(logits).all():
            notes.append("has logits that are not finite. Its rows count those images as wrong")
        for note in notes:
            self.channel.tell("note", text=f"the script {note}")

    def record_training_data(self, source: Pass) -> None:
        """For an audit, which has to prepare the training images as the validation images are."""
        training, validation = self.progress.loader, source.loader
        if self.progress.serial in self.recorded or not training or validation is training or rank_and_world()[0] != 0:
            return
        self.recorded.add(self.progress.serial)
        record: dict[str, Any] = {
            "working_directory": os.getcwd(),
            "python": sys.executable,
            "images": training.images,
            "transform": whole_transform(source),
            "indices": training.drawn_indices(),
            "has_own_sampler": training.has_own_sampler,
            "validation_indices": validation.drawn_indices(),
        }
        for key, loader in [("training_set", training), ("validation_set", validation)]:
            record[key] = None
            # A lost channel shows at the next message.
            with suppress(Exception):
                if loader.dataset is not None:
                    record[key] = self.channel.store_pickle(pickling.of_data(loader.dataset))
        self.channel.tell("training_data", record=record)
