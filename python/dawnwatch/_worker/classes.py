"""Giving a library's network as many classes as a checkpoint has."""

from collections.abc import Callable
from typing import Any

Shapes = dict[str, list[int]]

# No layer is likely to have this width for any other reason.
PROBE_CLASSES = 1013


def stored_shape(name: str, shapes: Shapes) -> list[int] | None:
    """That of the network's tensor `name`, under any prefix, and in any part that was wrapped in `DataParallel`."""
    ending = f".{name}".replace(".module.", ".")
    matching = (stored for stored in shapes if f".{stored}".replace(".module.", ".").endswith(ending))
    # A short name is also the end of others in the same network.
    shortest = min(matching, key=len, default=None)
    return None if shortest is None else shapes[shortest]


def with_checkpoints_classes(create: Callable[[Any], Any], shapes: Shapes, default: int | None = 1000) -> Any:
    """Builds the network once to see which tensor has a row for each class."""
    probe = create(PROBE_CLASSES).state_dict()
    for name in (name for name, tensor in probe.items() if tensor.shape[:1] == (PROBE_CLASSES,)):
        if shape := stored_shape(name, shapes):
            return create(shape[0])
    return create(default)
