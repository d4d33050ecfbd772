"""A watched script's training images, prepared as its validation images were.

The training set gets the validation set's transforms. Where each item has its image and its label, and what the script
does to the image after its loader, are learnt from a few images of the snapshot.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from . import datasets, unpickling
from .network import Floats

TRANSFORM = re.compile(r"_*(?!target|label)\w*(transform|aug|tfm|process|format_kwargs)\w*", re.IGNORECASE)
MAX_NESTING = 3
# As a share of the pixels' range. Half precision stays within it.
TOLERANCE = 5e-3
IMAGES_TRIED = 4

Keys = tuple[Any, ...]


def layers(dataset: Any, depth: int = 0) -> Iterator[Any]:
    """The data set, and all that it wraps."""
    yield dataset
    joined = dataset.datasets if isinstance(dataset, torch.utils.data.ConcatDataset) else []
    for part in [*datasets.inner_parts(dataset), *joined] if depth < datasets.MAX_WRAPPERS else []:
        yield from layers(part, depth + 1)


def transforms_of(layer: Any) -> dict[str, Any]:
    """A method of the data set itself would bring its images along."""
    named = {name: part for name, part in datasets.attributes(layer).items() if TRANSFORM.fullmatch(name)}
    return {name: part for name, part in named.items() if getattr(part, "__self__", None) is not layer}


def lend_transforms(validation: Any, training: Any) -> None:
    lent: dict[Any, Any] = {}
    for layer in layers(validation):
        for name, transform in transforms_of(layer).items():
            lent.setdefault((type(layer).__name__, name), transform)
            if transform is not None:
                lent.setdefault(name, transform)
    for layer in layers(training):
        for name, own in transforms_of(layer).items():
            # A wrapper's transform takes the place of one further in, which the training set does not use.
            vars(layer)[name] = lent.get((type(layer).__name__, name), own if own is None else lent.get(name, own))
            if own is not None and vars(layer)[name] is None:
                vars(layer)[name] = lent.get(name)


def parts_of(item: Any, keys: Keys = ()) -> Iterator[tuple[Keys, NDArray[Any]]]:
    if isinstance(item, torch.Tensor):
        yield keys, item.detach().float().numpy()
    elif isinstance(item, np.ndarray | np.generic | int | float):
        yield keys, np.asarray(item)
    elif isinstance(item, Mapping | list | tuple) and len(keys) < MAX_NESTING:
        if isinstance(item, list) and item and all(isinstance(part, int | float) for part in item):
            yield keys, np.asarray(item)
        for key, part in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from parts_of(part, (*keys, key))


def classes_in(values: NDArray[Any]) -> list[int] | None:
    """From a number, or from a row with one for each class."""
    if values.dtype.kind not in "biuf" or values.squeeze().ndim > 1:
        return None
    return [int(values.item())] if values.size == 1 else np.flatnonzero(values.ravel() > 0.5).tolist()


def in_rows(values: NDArray[Any], shape: list[int], has_planes: bool) -> Floats:
    """As `[height, width, channels]`."""
    height, width, channels = shape
    pixels = values.reshape(channels, height, width).transpose(1, 2, 0) if has_planes else values.reshape(shape)
    return pixels.astype(np.float32)


@dataclass
class Recipe:
    """From an item of the data set to what entered the model."""

    keys: Keys
    shape: list[int]
    has_planes: bool
    scale: Floats
    offset: Floats

    def pixels(self, parts: dict[Keys, NDArray[Any]]) -> Floats:
        values = parts[self.keys]
        if values.size != np.prod(self.shape):
            raise ValueError("they do not have the size of the validation images")
        return in_rows(values, self.shape, self.has_planes) * self.scale + self.offset


def find_recipe(items: list[dict[Keys, NDArray[Any]]], entered: Floats) -> Recipe:
    shape = list(entered.shape[1:])
    wanted = entered.reshape(-1, shape[-1]).astype(np.float64)
    for keys in items[0]:
        if any(keys not in item or item[keys].size != entered[0].size for item in items):
            continue
        for has_planes in (True, False):
            given = np.stack([in_rows(item[keys], shape, has_planes) for item in items]).reshape(wanted.shape)
            spread = given.std(0, dtype=np.float64)
            scale = np.where(spread > 0, wanted.std(0) / np.maximum(spread, 1e-30), 1)
            offset = wanted.mean(0) - scale * given.mean(0, dtype=np.float64)
            if np.abs(given * scale + offset - wanted).max() <= TOLERANCE * np.ptp(wanted):
                return Recipe(keys, shape, has_planes, scale.astype(np.float32), offset.astype(np.float32))
    raise ValueError("the script does more to its images after its data set than scale them")


def find_label(items: list[dict[Keys, NDArray[Any]]], labels: list[list[int]]) -> Keys:
    for keys in items[0]:
        if all(keys in item and classes_in(item[keys]) == label for item, label in zip(items, labels, strict=True)):
            return keys
    raise ValueError("the script changes its labels after its data set")


class ScriptImages:
    def __init__(self, request: dict[str, Any], entered: Floats) -> None:
        """`entered` are the snapshot's images at the request's `places`."""
        os.chdir(request["working_directory"])
        self.sets = {part: unpickling.load(Path(file)) for part, file in request["files"].items()}
        self.indices = {part: sorted(set(request["indices"][part] or range(len(it)))) for part, it in self.sets.items()}
        if len(self.indices["validation"]) < request["images"]:
            raise ValueError("its validation set has other images than were validated")
        lend_transforms(self.sets["validation"], self.sets["training"])
        items = [self.item("validation", place) for place in request["places"]]
        self.recipe = find_recipe(items, entered.reshape(-1, *request["shape"]))
        self.label = find_label(items, request["labels"])

    def item(self, part: str, place: int) -> dict[Keys, NDArray[Any]]:
        return dict(parts_of(self.sets[part][self.indices[part][place]]))

    def facts(self) -> dict[str, Any]:
        def listing(part: str) -> dict[str, Any]:
            names, indices = datasets.file_names(self.sets[part]), self.indices[part]
            return {"indices": indices, "files": names and [names[index] for index in indices]}

        places = list(range(min(IMAGES_TRIED, len(self.indices["training"]))))
        is_random = self.read("training", places)[1] != self.read("training", places)[1]
        return {part: listing(part) for part in self.sets} | {"is_random": is_random}

    def read(self, part: str, places: list[int]) -> tuple[dict[str, Any], bytes]:
        items = [self.item(part, place) for place in places]
        labels = [classes_in(item[self.label]) for item in items]
        return {"labels": labels}, b"".join(self.recipe.pixels(item).tobytes() for item in items)
