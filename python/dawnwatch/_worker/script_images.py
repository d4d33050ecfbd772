"""A watched script's training images, prepared as its validation images were.

The training set gets the validation set's transforms. Where each item has its image and its label, and what the script
does to the image after its loader, are learnt from a few images of the snapshot.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from . import datasets, scaling, unpickling
from .network import Floats
from .opened_files import files_read_by, is_among

TRANSFORM = re.compile(r"_*(?!target|label)\w*(transform|aug|tfm|process|format_kwargs)\w*", re.IGNORECASE)
MAX_NESTING = 3
# An attribute by which a data set may turn its augmentation on.
SWITCH = re.compile(r"train|valid|test|eval|aug|mode|phase|split|stage", re.IGNORECASE)
IMAGES_TRIED = 24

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
    scaling: scaling.Scaling

    def pixels(self, parts: dict[Keys, NDArray[Any]]) -> Floats:
        values = parts[self.keys]
        if values.size != np.prod(self.shape):
            raise ValueError("they do not have the size of the validation images")
        return in_rows(values, self.shape, self.has_planes) * self.scaling.scale + self.scaling.offset


def find_recipe(items: list[dict[Keys, NDArray[Any]]], entered: Floats) -> Recipe:
    shape = list(entered.shape[1:])
    for keys in items[0]:
        if any(keys not in item or item[keys].size != entered[0].size for item in items):
            continue
        for has_planes in (True, False):
            given = np.stack([in_rows(item[keys], shape, has_planes) for item in items])
            if found := scaling.between(given, entered):
                return Recipe(keys, shape, has_planes, found)
    raise ValueError("the script does more to its images after its data set than scale them")


def find_label(items: list[dict[Keys, NDArray[Any]]], labels: list[list[int]]) -> Keys:
    for keys in items[0]:
        if all(keys in item and classes_in(item[keys]) == label for item, label in zip(items, labels, strict=True)):
            return keys
    raise ValueError("the script changes its labels after its data set")


def switches(validation: Any, training: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each layer of the training set with an attribute such as `is_train`, and the validation set's value of that."""
    for layer in layers(training):
        twin = next((it for it in layers(validation) if type(it).__name__ == type(layer).__name__), None)
        for name, value in datasets.attributes(twin).items():
            if SWITCH.search(name) and isinstance(value, bool | str) and name in datasets.attributes(layer):
                yield layer, name, value


@dataclass
class Glimpse:
    """What reading some items shows."""

    # The labels and the files, by place.
    images: dict[int, tuple[list[int] | None, set[str]]]
    pixels: list[bytes]


class ScriptImages:
    def __init__(self, request: dict[str, Any], entered: Floats) -> None:
        """`entered` are the snapshot's images at the request's `places`."""
        os.chdir(request["working_directory"])
        self.sets = {part: unpickling.load(Path(file)) for part, file in request["files"].items()}
        self.indices = {part: sorted(set(request["indices"][part] or range(len(it)))) for part, it in self.sets.items()}
        if len(self.indices["validation"]) < request["images"]:
            raise ValueError("its validation set has other images than were validated")
        self.check_parts(request)
        lend_transforms(self.sets["validation"], self.sets["training"])
        items = [self.item("validation", place) for place in request["places"]]
        self.recipe = find_recipe(items, entered.reshape(-1, *request["shape"]))
        self.label = find_label(items, request["labels"])
        self.is_random = not self.make_steady()

    def check_parts(self, request: dict[str, Any]) -> None:
        """Taking validation images for training images would call each a copy of itself."""
        is_one_object = len(set(request["files"].values())) == 1
        has_changed = not request["indices"]["training"] and request["trained_on"] != len(self.sets["training"])
        if has_changed or (is_one_object and self.indices["training"] == self.indices["validation"]):
            raise ValueError("the script has one data set for both parts, or changes its training set")
        if request["has_own_sampler"] and not request["indices"]["training"] and self.may_overlap():
            raise ValueError("only the script's own sampler knows which of its images are trained on")

    def may_overlap(self) -> bool:
        training, validation = self.sets["training"], self.sets["validation"]
        if (all_names := datasets.file_names(training)) and (names := datasets.file_names(validation)):
            return set(all_names).issuperset(names[index] for index in self.indices["validation"])
        return any(datasets.length(layer) == len(training) for layer in layers(validation))

    def item(self, part: str, place: int) -> dict[Keys, NDArray[Any]]:
        return dict(parts_of(self.sets[part][self.indices[part][place]]))

    def glimpse(self, part: str) -> Glimpse:
        count, seen = len(self.indices[part]), Glimpse({}, [])
        for place in range(0, count, count // IMAGES_TRIED + 1):
            with suppress(FileNotFoundError):
                files, item = files_read_by(partial(self.item, part, place)), self.item(part, place)
                seen.images[place] = classes_in(item[self.label]), files
                seen.pixels.append(item[self.recipe.keys].tobytes())
        if not seen.images:
            raise ValueError(f"the files of the script's {part} set are no longer where it read them")
        return seen

    def make_steady(self) -> bool:
        """Turns off what augmentation is left, where that changes neither the images nor their order."""
        training = self.sets["training"]
        first, second, count = self.glimpse("training"), self.glimpse("training"), len(training)
        if first.images != second.images:
            raise ValueError("the script's training set draws its images at random, whatever index it is given")
        if first == second:
            return True
        for layer, name, value in switches(self.sets["validation"], training):
            own, vars(layer)[name] = vars(layer)[name], value
            with suppress(Exception):
                now = self.glimpse("training")
                if len(training) == count and now.images == first.images and now == self.glimpse("training"):
                    return True
            vars(layer)[name] = own
        return False

    def listing(self, part: str) -> dict[str, Any]:
        listed, indices = datasets.file_names(self.sets[part]), self.indices[part]
        names = [listed[index] for index in indices] if listed else None
        read = self.glimpse(part).images.items() if names else ()
        are_right = names and all(not files or is_among(names[place], files) for place, (_, files) in read)
        return {"indices": indices, "files": names if are_right else None}

    def facts(self) -> dict[str, Any]:
        return {part: self.listing(part) for part in self.sets} | {"is_random": self.is_random}

    def read(self, part: str, places: list[int]) -> tuple[dict[str, Any], bytes]:
        """Without those whose file is gone, as it may be after an earlier audit."""
        items = {}
        for place in places:
            with suppress(FileNotFoundError):
                items[place] = self.item(part, place)
        labels = [(place, classes_in(item[self.label])) for place, item in items.items()]
        return {"labels": labels}, b"".join(self.recipe.pixels(item).tobytes() for item in items.values())
