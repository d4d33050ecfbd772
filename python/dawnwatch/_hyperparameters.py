"""A script's settings as plain data, which a checkpoint can hold without any of the script's classes."""

import dataclasses
import os
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any

MAX_NESTING = 6
# Checkpoints are passed on. The evaluator leaves out more, before it stores or shows any.
SECRET = re.compile(r"passw|secret|credential|token$|api_?key|auth($|[_.])|access_?key|private_?key", re.IGNORECASE)


def table_of(settings: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(settings) and not isinstance(settings, type):
        return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    if isinstance(settings, Namespace | SimpleNamespace):
        return vars(settings)
    # Such as the configurations of OmegaConf, ml_collections and W&B.
    return dict(settings.items()) if hasattr(settings, "items") and not isinstance(settings, type) else None


def plain_value(value: Any, depth: int) -> Any:
    if isinstance(value, Enum):
        return value.name
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, str | os.PathLike):
        return str(value)
    if getattr(value, "ndim", 2) in (0, 1) and hasattr(value, "tolist"):
        return value.tolist()
    if depth < MAX_NESTING and (table := table_of(value)) is not None:
        values = {str(key): plain_value(inner, depth + 1) for key, inner in table.items()}
        return {key: inner for key, inner in values.items() if not (SECRET.search(key) and isinstance(inner, str))}
    if depth < MAX_NESTING and isinstance(value, Sequence):
        items = [plain_value(item, depth + 1) for item in value]
        # Further arguments or variables, as in ["--password", "..."].
        has_secret = any(isinstance(item, str) and SECRET.search(item.partition("=")[0]) for item in items)
        return None if has_secret else items
    # An object's own text may hold its address, which differs in every run.
    return getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))


def plain(settings: Any) -> dict[str, Any]:
    if table_of(settings) is None:
        raise TypeError(f"hyperparameters is a dict, a dataclass or a Namespace, and not {type(settings).__name__}")
    return dict(plain_value(settings, 0))
