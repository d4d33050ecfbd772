"""Open files that must close when the script ends, though it has forked a pool of processes that outlives it."""

import os
import sys
import time
from pathlib import Path
from typing import IO, Any
from weakref import WeakSet

LOCK_TRIES = 10
_own: "WeakSet[IO[Any]]" = WeakSet()


def keep_from_children(file: IO[Any]) -> None:
    _own.add(file)


def _drop_in_child() -> None:
    for file in [file for file in _own if not file.closed]:
        # The number stays in use, because the child's copy of the object will close it.
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_in_child)


def lock(path: Path) -> IO[bytes] | None:
    """It is held until the file is closed. `None` if another holds it."""
    # An evaluator that asks whether it is held takes it for an instant.
    for _ in range(LOCK_TRIES):
        if file := try_lock(path):
            return file
        time.sleep(0.02)
    return None


def try_lock(path: Path) -> IO[bytes] | None:
    file = path.open("ab")
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        file.close()
        return None
    except OSError:
        # Some network file systems have no locks, which is no reason not to train.
        pass
    keep_from_children(file)
    return file
