"""Which runs of MLflow and W&B the script writes to. It only looks at what the script has imported and begun."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from .loaders import frames


def lightning_loggers() -> Iterator[Any]:
    for frame in frames():
        if frame.f_globals.get("__name__", "").endswith(".trainer.trainer") and "self" in frame.f_code.co_varnames:
            yield from getattr(frame.f_locals["self"], "loggers", ())
            return


def of_mlflow() -> dict[str, Any]:
    mlflow: Any = sys.modules["mlflow"]
    if run := mlflow.active_run():
        run_id, address = run.info.run_id, mlflow.get_tracking_uri()
    else:
        logger = next(it for it in lightning_loggers() if type(it).__name__ == "MLFlowLogger" and it._run_id)
        run_id, address = logger._run_id, logger._tracking_uri or mlflow.get_tracking_uri()
    # This is stored, and a password must not be.
    parts = urlsplit(address)
    return {"run_id": run_id, "address": None if parts.username or parts.query else address}


def of_wandb() -> dict[str, Any]:
    run: Any = sys.modules["wandb"].run
    return {key: getattr(run, key) or None for key in ("project", "entity", "group", "name", "offline")}


def in_use() -> dict[str, Any]:
    found = {}
    for name, describe in [("mlflow", of_mlflow), ("wandb", of_wandb)]:
        with suppress(Exception):
            found[name] = describe()
    return found
