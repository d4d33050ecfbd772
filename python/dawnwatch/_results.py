"""A run's rows, for notebooks."""

import json
import os
import subprocess
from typing import TypedDict

from ._command import command


class Row(TypedDict):
    """One checkpoint's score. Accuracies are in percent, and what is not known is `None`."""

    epoch: float
    hours: float | None
    top1: float
    top5: float | None
    loss: float | None
    step: int | None
    # The side of a square, or else the height and the width.
    image_size: int | tuple[int, int] | None


def results(path: str | os.PathLike[str]) -> list[Row]:
    """The rows of a model directory or a results file, oldest first. `pandas.DataFrame` takes the list as it is."""
    # With a folder before it, a name that begins with a dash is not taken for a flag.
    place = os.fspath(path) if "://" in os.fspath(path) else os.path.abspath(path)
    report = subprocess.run([command(), "report", place, "--format=json"], capture_output=True, encoding="utf-8")
    if report.returncode != 0:
        raise ValueError(report.stderr.strip().rpartition("error: ")[2])
    return [
        Row(
            epoch=point["epoch"],
            hours=point["hours"],
            top1=point["top1"],
            top5=point["top5"],
            loss=point["loss"],
            step=point["step"],
            image_size=tuple(size) if isinstance(size := point["image_size"], list) else size,
        )
        for point in json.loads(report.stdout)[0]["points"]
    ]
