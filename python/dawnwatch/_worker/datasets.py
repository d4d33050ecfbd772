"""What a data set says of itself without being read: its files and its classes."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

IMAGE_FILE = re.compile(r"\.(jpe?g|png|webp|bmp|gif|tiff?|p[pgbn]m|avif|jp2|dcm|np[yz]|nii(\.gz)?)$", re.IGNORECASE)
MAX_WRAPPERS = 4
# A tuple in a list of samples has its path among the first few.
MOST_FIELDS = 4
TRANSFORM_NAMES = ("transform", "transforms", "tfms", "aug", "augmentations")
LONGEST_TRANSFORM = 4000


def length(value: Any) -> int | None:
    with suppress(Exception):
        return len(value)
    return None


def is_file_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and bool(IMAGE_FILE.search(os.fspath(value)))


def attributes(value: Any) -> dict[str, Any]:
    """Without its properties, which could do anything."""
    return dict(getattr(value, "__dict__", {}))


def names_in(column: Any, count: int) -> list[str] | None:
    if hasattr(column, "iloc") and length(column) == count:
        table = column.to_numpy().reshape(count, -1)
        return next((names for cells in table.T if (names := names_in(cells, count))), None)
    # fastai's lists are of the class `L`.
    is_list = isinstance(column, Sequence | np.ndarray) or type(column).__name__ == "L"
    if not is_list or length(column) != count:
        return None
    first = column[0]
    keys = list(first) if isinstance(first, Mapping) else range(len(first)) if isinstance(first, tuple | list) else []
    for key in keys[:MOST_FIELDS]:
        if is_file_name(first[key]):
            return [os.fspath(entry[key]) for entry in column]
    return [os.fspath(entry) for entry in column] if is_file_name(first) else None


def names_in_arrow(dataset: Any) -> list[str] | None:
    """Of Hugging Face's `datasets`."""
    for name, feature in dataset.features.items():
        if type(feature).__name__ == "Image":
            paths = [path for chunk in dataset.data.column(name).chunks for path in chunk.field("path").to_pylist()]
            rows = dataset._indices.column(0).to_pylist() if dataset._indices is not None else range(len(paths))
            return [paths[row] for row in rows] if all(paths) else None
    return None


def inner_parts(dataset: Any) -> Iterator[Any]:
    """What a wrapper may take its images from."""
    for name, part in attributes(dataset).items():
        is_dataset = isinstance(part, torch.utils.data.Dataset) or type(part).__module__ == "datasets.arrow_dataset"
        if is_dataset or name in ("reader", "parser", "base", "dataset"):
            yield part


def find_names(dataset: Any, depth: int) -> list[str] | None:
    count = length(dataset)
    if not count or depth > MAX_WRAPPERS:
        return None
    if isinstance(dataset, torch.utils.data.Subset):
        whole = find_names(dataset.dataset, depth + 1)
        return [whole[int(index)] for index in dataset.indices] if whole else None
    if isinstance(dataset, torch.utils.data.ConcatDataset):
        parts = [find_names(part, depth + 1) for part in dataset.datasets]
        return [name for part in parts for name in part or ()] if all(parts) else None
    if type(dataset).__module__.startswith("datasets."):
        return names_in_arrow(dataset)
    own = (names_in(column, count) for column in attributes(dataset).values() if not isinstance(column, str))
    inner = (find_names(part, depth + 1) for part in inner_parts(dataset) if length(part) == count)
    return next(filter(None, own), None) or next(filter(None, inner), None)


def file_names(dataset: Any) -> list[str] | None:
    """By index."""
    with suppress(Exception):
        return find_names(dataset, 0)
    return None


def find_classes(dataset: Any, depth: int) -> list[str] | None:
    own = attributes(dataset)
    if isinstance(indices := own.get("class_to_idx"), Mapping) and sorted(indices.values()) == list(
        range(len(indices))
    ):
        return [str(name) for name in sorted(indices, key=indices.__getitem__)] or None
    if isinstance(names := own.get("classes"), list | tuple) and all(isinstance(name, str) for name in names):
        return list(names) or None
    if type(dataset).__module__.startswith("datasets."):
        lists = [feature.names for feature in dataset.features.values() if hasattr(feature, "names")]
        return list(lists[0]) if len(lists) == 1 else None
    if type(dataset).__module__.startswith("fastai."):
        return [str(name) for name in dataset.vocab]
    inner = (find_classes(part, depth + 1) for part in inner_parts(dataset) if depth < MAX_WRAPPERS)
    return next(filter(None, inner), None)


def class_names(dataset: Any, at_least: int) -> list[str] | None:
    """In label order, if it names so many."""
    with suppress(Exception):
        names = find_classes(dataset, 0)
        return names if names and len(names) >= at_least else None
    return None


def find_transform(dataset: Any, depth: int) -> Any:
    own = (part for name, part in attributes(dataset).items() if name in TRANSFORM_NAMES and callable(part))
    inner = (find_transform(part, depth + 1) for part in inner_parts(dataset) if depth < MAX_WRAPPERS)
    return next(own, None) or next(filter(None, inner), None)


def printed_transform(dataset: Any) -> str | None:
    """`None` unless it prints as more than its address."""
    with suppress(Exception):
        transform = find_transform(dataset, 0)
        text = repr(transform)
        return text if transform and not text.startswith("<") and len(text) <= LONGEST_TRANSFORM else None
    return None
