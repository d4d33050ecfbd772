"""What the callbacks share: a `Run` that no `with` block ends."""

import atexit
import os
import sys
from pathlib import Path
from typing import Any

from ._run import Run

# A trainer may not tell its callbacks of an exception, so a notebook's earlier try can still have its folder.
_open: dict[Path, "CallbackRun"] = {}


class CallbackRun(Run):
    def __init__(self, model_dir: str | os.PathLike[str], model: Any, is_resumed: bool, **options: Any) -> None:
        super().__init__(model_dir, model, **options)
        self._is_resumed = is_resumed

    def refuse_scoring(self, cause: str) -> None:
        self._unscorable = cause

    def begin(self) -> "CallbackRun":
        if earlier := _open.get(self._model_dir):
            earlier.end(InterruptedError())
        if self._is_resumed:
            self._check_continuation()
        self.__enter__()
        _open[self._model_dir] = self
        return self

    def end(self, error: BaseException | None) -> None:
        if _open.get(self._model_dir) is self:
            del _open[self._model_dir]
            self.__exit__(None, error, None)


@atexit.register
def _end_all() -> None:
    """After `sys.exit` inside the trainer, whose status cannot be known here, or an exception that nothing caught."""
    for run in list(_open.values()):
        run.end(getattr(sys, "last_value", SystemExit(1)))
