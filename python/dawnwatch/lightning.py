"""A callback that gives a Lightning run its rows."""

import importlib
import os
import sys
from typing import Any

from ._run import Run

# Lightning has two packages, and each takes only its own callbacks.
_PACKAGE = "pytorch_lightning" if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules else None
_Base: Any = importlib.import_module(_PACKAGE or "lightning.pytorch").Callback

__all__ = ["Callback"]


class Callback(_Base):
    """Saves and scores the module after each epoch. Its `forward` must take images and return logits.

    The keywords are those of `dawnwatch.Run`.
    """

    def __init__(self, model_dir: str | os.PathLike[str], **options: Any) -> None:
        self._model_dir = model_dir
        self._options = options
        self._run: Run | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._run = Run(self._model_dir, module, **self._options).__enter__()
        if trainer.global_step > 0:
            self._run._check_continuation()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        assert self._run
        epochs = trainer.current_epoch + 1
        # The last validation is of these weights only if it ended this epoch.
        is_validated = trainer.val_check_interval == 1.0 and epochs % (trainer.check_val_every_n_epoch or 1) == 0
        is_whole = is_validated and trainer.limit_val_batches == 1.0 and trainer.world_size == 1
        metrics = {name: value for name, value in trainer.callback_metrics.items() if is_whole and value.numel() == 1}
        batches = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        done = epochs - 1 + (1 if trainer.is_last_batch else batches / trainer.num_training_batches)
        if self._run._save(done, trainer.global_step, None, metrics):
            trainer.should_stop = True

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._leave(None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._leave(exception)

    def _leave(self, error: BaseException | None) -> None:
        if self._run:
            self._run.__exit__(None, error, None)
        self._run = None
