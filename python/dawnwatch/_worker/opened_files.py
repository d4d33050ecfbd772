"""Which image files a data set reads for an item. Its list of names need not be in the order of its items."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any
from unittest import mock

from .datasets import is_file_name


def files_read_by(read: Callable[[], object]) -> set[str]:
    """Those that it hands to any function. There are none if its images are in memory."""
    found: set[str] = set()

    def note(frame: FrameType, event: str, _argument: object) -> None:
        if event == "call":
            found.update(os.fspath(value) for value in frame.f_locals.values() if is_file_name(value))

    with ExitStack() as stack:
        # The profiler is not shown a native function's arguments.
        if opencv := sys.modules.get("cv2"):
            imread = opencv.imread

            def seen_imread(filename: Any, *others: Any, **named: Any) -> Any:
                return imread(filename, *others, **named)

            stack.enter_context(mock.patch.object(opencv, "imread", seen_imread))
        stack.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(note)
        read()
    return {os.path.abspath(path) for path in found if os.path.isfile(path)}


def is_among(name: str, paths: set[str]) -> bool:
    """A listed name may lack its folder."""
    ending = os.sep + os.path.normpath(name)
    return any(path == os.path.abspath(name) or path.endswith(ending) for path in paths)
