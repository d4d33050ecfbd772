"""The validation images, as far as they are files."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._sizes import Size

if TYPE_CHECKING:
    from ._worker.call_form import CallForm
    from ._worker.network import Floats

EXTENSIONS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm")
TABLES = (".csv", ".tsv", ".jsonl", ".xlsx", ".parquet")
NAMES_SHOWN = 3


def files_in(folder: Path) -> Iterator[Path]:
    for place, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(place, name) for name in sorted(names) if not name.startswith("."))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS


def are_placeholders(classes: Sequence[str]) -> bool:
    """Those that transformers makes up."""
    return all(re.fullmatch(r"LABEL_\d+", name) for name in classes)


def check_classes(classes: Sequence[str], val_dir: Path) -> None:
    """The evaluator matches class folders to `classes` by name, so names that fit none would say nothing."""
    if are_placeholders(classes):
        return
    wanted = {name.lower() for name in classes}
    class_folders: set[str] = set()
    for path in files_in(val_dir):
        folders = path.relative_to(val_dir).parts[:-1]
        if path.suffix.lower() in TABLES or wanted & {name.lower() for name in folders}:
            return
        if is_image(path) and folders:
            class_folders.add(folders[-1] if len(folders) == 1 else "/".join(folders[:2]))
    # Beside one folder of images, or its `train` and `test`, there are labels of another kind.
    if len({name for name in class_folders if not re.fullmatch("(train|val|test)[^/]*", name)}) > 1:
        raise ValueError(
            f"the classes ({', '.join(classes[:NAMES_SHOWN])}) name none of the folders in {val_dir} "
            f"({', '.join(sorted(class_folders)[:NAMES_SHOWN])}). Give `classes` the folders' names in label order, "
            "or None if the labels follow the sorted names"
        )


class Images:
    channels = 3

    @property
    def form(self) -> "CallForm":
        from ._worker.call_form import USUAL_FORM

        return USUAL_FORM

    def __init__(self, val_dir: Path, transform: Any) -> None:
        self.val_dir = val_dir
        self.transform = getattr(transform, "image_processor", transform)

    def paths(self) -> Iterator[Path]:
        return filter(is_image, files_in(self.val_dir))

    def each(self, size: Size) -> Iterator["Floats"]:
        """As `[1, height, width, 3]`. What cannot be decoded is the evaluator's to report."""
        import torch
        from PIL import Image

        for path in self.paths():
            try:
                with Image.open(path) as file:
                    image = file.convert("RGB")
            except OSError:
                continue
            if hasattr(self.transform, "preprocess"):
                pixels = self.transform(image, return_tensors="pt")["pixel_values"]
            else:
                pixels = self.transform(image).as_subclass(torch.Tensor)[None]
            pixels = torch.nn.functional.interpolate(pixels.float(), size)
            yield pixels.expand(1, 3, -1, -1).permute(0, 2, 3, 1).numpy()

    def first(self, count: int, size: Size) -> "Floats | None":
        import numpy as np

        found = list(islice(self.each(size), count))
        return np.concatenate((found * count)[:count]) if found else None
