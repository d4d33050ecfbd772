"""A run's rows, for notebooks."""

import json
import os
import subprocess
from typing import Any, TypeAlias

from ._command import command

# One checkpoint's score. The command's list of metrics gives most of its keys, and what is not known is `None`.
Row: TypeAlias = dict[str, Any]


def report(path: str | os.PathLike[str], eval_name: str | None) -> dict[str, Any]:
    # With a folder before it, a name that begins with a dash is not taken for a flag.
    place = os.fspath(path) if "://" in os.fspath(path) else os.path.abspath(path)
    flags = ["--format=json", *([f"--eval_name={eval_name}"] if eval_name else [])]
    answer = subprocess.run([command(), "report", place, *flags], capture_output=True, encoding="utf-8")
    if answer.returncode != 0:
        raise ValueError(answer.stderr.strip().rpartition("error: ")[2])
    return dict(json.loads(answer.stdout)[0])


def results(path: str | os.PathLike[str], *, eval_name: str | None = None) -> list[Row]:
    """The rows of a model directory or a results file, oldest first. `pandas.DataFrame` takes the list as it is.

    Each has `epoch`, `hours`, `step`, `image_size`, every metric, the trainer's own numbers, and for each metric
    `NAME_interval`. Rates are in percent.
    """
    run = report(path, eval_name)
    own_names = sorted({name for point in run["points"] for name in point["trainer_metrics"]})

    def row(point: dict[str, Any]) -> Row:
        def ours(*keys: str) -> Row:
            return {key: tuple(point[key]) if isinstance(point[key], list) else point[key] for key in keys}

        own = {name: point["trainer_metrics"].get(name) for name in own_names}
        intervals = ours(*(f"{name}_interval" for name in run["metrics"]))
        return ours("epoch", "hours", "step", "image_size", *run["metrics"]) | own | intervals

    return list(map(row, run["points"]))
