"""`Run(val=)`: reading the script's own validation data once, into a snapshot."""

import copy
import random
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler

from ._description import apart_from_training
from ._messages import say
from ._sizes import Size
from ._store import store
from ._watcher import labels, loaders, tensors
from ._watcher.channel import Refused, rank_and_world
from ._worker import datasets
from ._worker.call_form import USUAL_FORM
from ._worker.describing import TRACED_IMAGES
from ._worker.network import Floats

IMAGE_KEY = re.compile(r"pixel_values|images?|imgs?|inputs?|x|data", re.IGNORECASE)
# What a data set that is not in a loader is read in.
BATCH_SIZE = 16
IMAGES_READ_TWICE, MAX_NESTING, MOST_CHANNELS = 16, 5, 4
EXPECTED = "(images, labels) tuples, or dictionaries with keys such as `image` and `label`"


def is_indexed(data: Any) -> bool:
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, IterableDataset | Mapping)


def seed(value: int) -> None:
    """The same draws each time, so that a resumed script finds its snapshot again."""
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)


def split(item: Any) -> tuple[torch.Tensor, Any]:
    """The images and the labels of a batch, or of one sample."""
    if isinstance(item, Mapping):
        images = next((item[key] for key in item if IMAGE_KEY.fullmatch(str(key))), None)
        truth = next((item[key] for key in item if labels.is_called_label((key,))), None)
        shown = f"a dictionary with the keys {', '.join(map(str, item))}"
    else:
        images, truth = item[:2] if isinstance(item, tuple | list) and len(item) > 1 else (None, None)
        shown = f"a {type(item).__name__}"
    if images is None or truth is None:
        raise ValueError(f"val gives {shown}; it must give {EXPECTED}")
    if not isinstance(images, torch.Tensor | np.ndarray):
        raise ValueError(f"val gives each image as {type(images).__name__}; give it the transform that makes tensors")
    return images if isinstance(images, torch.Tensor) else torch.from_numpy(np.ascontiguousarray(images)), truth


def as_batch(item: Any, is_batched: bool | None) -> tuple[torch.Tensor, list[Any]]:
    """A label is a class, or a list of classes."""
    images, truth = split(item)
    values = tensors.as_array(truth) if isinstance(truth, torch.Tensor) else np.asarray(truth)
    if is_batched is None:
        # One image of three channels may have a row of three for its label.
        is_row = images.dim() == 3 and values.dtype.kind in "bf" and values.ndim == 1 and len(values) <= MOST_CHANNELS
        is_row = is_row and (np.isclose(values.sum(), 1) or labels.as_marks(values[None], 1) is not None)
        is_batched = images.dim() == 4 or (values.shape[:1] == images.shape[:1] and values.size > 1 and not is_row)
    if not is_batched:
        images, values = images[None], values[None]
    found = labels.as_labels(values, len(images))
    if found is None and (marks := labels.as_marks(values, len(images))) is not None:
        return images, labels.as_lists(marks)
    if found is None or found.min() < 0:
        raise ValueError(
            "val must give each image one class, as a number from 0, or else 0 or 1 for each class. It gives "
            + str(truth)[:80]
        )
    return images, found.tolist()


def in_order(loader: Any) -> tuple[Any, list[int] | None]:
    """A loader of all the images that this one and its other ranks' have, and their indices if they are known."""
    is_usual = type(loader) is DataLoader or type(loader).__module__.startswith("accelerate.")
    is_divided = loaders.is_sharded(loader)
    if is_usual and is_indexed(loader.dataset) and loader.batch_sampler is not None:
        indices = list(range(len(loader.dataset)))
        if not is_divided:
            indices = sorted(int(index) for batch in loader.batch_sampler for index in batch)
        options = {key: getattr(loader, key) for key in ("num_workers", "collate_fn", "worker_init_fn")}
        context = loader.multiprocessing_context
        size = loader.batch_size or BATCH_SIZE
        return DataLoader(loader.dataset, size, sampler=indices, multiprocessing_context=context, **options), indices
    if rank_and_world()[1] > 1 and (is_divided or not is_indexed(getattr(loader, "dataset", None))):
        raise ValueError("val may give each rank only a part of the images; give it the whole Dataset")
    if type(loader) is DataLoader:
        # Its own workers, once started, would change what the script's first pass draws.
        loader = copy.copy(loader)
        vars(loader).update(persistent_workers=False, _iterator=None)
    is_sequential = isinstance(getattr(loader, "sampler", None), SequentialSampler)
    return loader, list(range(len(loader.sampler))) if is_sequential else None


def random_steps(value: Any, depth: int = 0) -> Iterator[str]:
    """The names of the transforms in a data set that look random."""
    if depth > MAX_NESTING or (isinstance(value, list | tuple) and len(value) > IMAGES_READ_TWICE * 4):
        return
    name, own = type(value).__name__, datasets.attributes(value)
    has_chance = isinstance(own.get("p"), float) and 0 < own["p"] < 1
    if callable(value) and (has_chance or re.search("Random|Jitter|Aug|Shuffle|Noise", name)):
        yield name
    else:
        for part in value if isinstance(value, list | tuple) else own.values():
            yield from random_steps(part, depth + 1)


def is_random(dataset: Any) -> bool:
    def draw(value: int) -> list[Any]:
        seed(value)
        indices = range(0, len(dataset), len(dataset) // IMAGES_READ_TWICE + 1)
        return [tensors.plain(split(dataset[index])[0]).cpu() for index in indices]

    # A loader's `collate_fn` may be what makes the tensors.
    with suppress(Exception):
        pairs = zip(draw(1), draw(2), strict=True)
        return any(
            a.shape != b.shape or a.contiguous().view(torch.uint8).ne(b.contiguous().view(torch.uint8)).any()
            for a, b in pairs
        )
    return False


class Prepared:
    """A loader whose batches the trainer changes on their way to the model."""

    loader: Any

    def prepare(self, batches: Iterable[Any]) -> Generator[Any, None, None]:
        yield from batches


class GivenSet:
    """It has the methods of `Images`."""

    def __init__(self, source: Any, model: torch.nn.Module) -> None:
        if isinstance(source, str | Mapping) or hasattr(source, "__fspath__"):
            raise TypeError("val is a DataLoader, a Dataset or an iterable. For a folder, give val_dir and transform")
        self.given = source
        self.trainers_way = source if isinstance(source, Prepared) else Prepared()
        self.source = source = getattr(self.trainers_way, "loader", source)
        self.dataset: Any = source if is_indexed(source) else getattr(source, "dataset", None)
        self.form, self.channels, self.size = USUAL_FORM, 0, Size(0, 0)
        self.sample: list[Floats] = []
        with apart_from_training(), ExitStack() as stack:
            for generator in self.generators():
                stack.callback(generator.set_state, generator.get_state())
            self.is_random = (
                is_indexed(self.dataset) and not isinstance(source, list | tuple) and is_random(self.dataset)
            )
            self.first_shape = self.shape_now()
            seed(0)
            try:
                self.record, self.classes = self.read(tensors.bytes_of(model))
            except Refused as error:
                raise OSError(f"val cannot be stored: {error}. Or give val_dir and transform in its place") from None
        if self.is_random:
            names = ", ".join(dict.fromkeys(random_steps(self.dataset))) or f"{type(self.dataset).__name__}.__getitem__"
            say(f"the validation images are random, from {names}. Every row is of one draw of them")

    def generators(self) -> list[torch.Generator]:
        holders = [self.source, *loaders.samplers(self.source)]
        return [it for holder in holders if isinstance(it := getattr(holder, "generator", None), torch.Generator)]

    def shape_now(self) -> tuple[int, ...] | None:
        with suppress(Exception):
            return tuple(split(self.dataset[0])[0].shape) if is_indexed(self.dataset) else None
        return None

    def is_resized(self) -> bool:
        """Whether the script has changed the size that the same data set gives."""
        with apart_from_training():
            return self.shape_now() != self.first_shape

    def goes_on_from(self, record: dict[str, Any]) -> bool:
        """Whether a checkpoint has these images, perhaps at another size."""
        earlier = record.get("validation_set", {})
        may_differ = self.is_random or Size.of(record["image_size"]) != self.size
        return bool(earlier.get("id") == self.record["id"] and (may_differ or earlier == self.record))

    def items(self) -> tuple[Iterable[Any], list[int] | None, bool | None]:
        """With their indices in the data set, and whether they are batches, as far as those are known."""
        if is_indexed(self.source):
            indices = list(range(len(self.source)))
            # A list may hold batches, and so may a data set, but not of images without a channel's axis.
            is_of_samples = isinstance(self.source, Dataset) and len(self.first_shape or ()) == 3
            return map(self.source.__getitem__, indices), indices, False if is_of_samples else None
        if hasattr(self.source, "dataset"):
            return *in_order(self.source), getattr(self.source, "batch_sampler", None) is not None or None
        if rank_and_world()[1] > 1:
            raise ValueError("val may give each rank only a part of the images; give it a Dataset, or a list")
        return self.source, None, None

    def read(self, model_bytes: int) -> tuple[dict[str, Any], list[str] | None]:
        items, indices, is_batched = self.items()
        truth: list[Any] = []
        with store() as channel, closing(self.trainers_way.prepare(items)) as prepared:
            for item in prepared:
                images, of_batch = as_batch(item, is_batched)
                planes = self.take(images)
                fields = {"pass": 0, "shape": planes.shape[1:], "model_bytes": model_bytes}
                channel.tell("pixels", planes, **fields)
                truth += of_batch
            if not truth:
                raise ValueError("val gives no images. A generator can be read only once")
            sets = [label if isinstance(label, list) else [label] for label in truth]
            truth = sets if any(isinstance(label, list) for label in truth) else truth
            listed = datasets.file_names(self.dataset)
            names = [listed[index] for index in indices] if listed and indices and len(indices) == len(truth) else None
            record = channel.ask("snapshot", labels=truth, names=names, **{"pass": 0})["set"]
        return record, datasets.class_names(self.dataset, max(max(classes, default=0) for classes in sets) + 1)

    def take(self, images: torch.Tensor) -> Floats:
        """Notes what a batch shows of the model's input, and returns it as planes."""
        found = tensors.as_planes(images)
        if found is None:
            raise ValueError(f"val gives batches of the shape {tuple(images.shape)}, which are not images")
        planes, (channels, *size) = tensors.as_floats(found[0]), found[0].shape[1:]
        if self.channels and (channels, *size) != (self.channels, *self.size):
            raise ValueError(f"val gives images of {self.size} and of {Size(*size)} pixels; resize them all to one")
        self.form, self.channels, self.size = found[1], channels, Size(*size)
        self.sample += list(planes[: TRACED_IMAGES - len(self.sample)].transpose(0, 2, 3, 1).copy())
        return planes

    def paths(self) -> Iterator[Any]:
        return iter(())

    def each(self, _size: Size) -> Iterator[Floats]:
        return iter(())

    def first(self, count: int, _size: Size) -> Floats:
        return np.stack((self.sample * count)[:count])
