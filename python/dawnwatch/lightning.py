"""A callback that gives a Lightning run its rows."""

import importlib
import os
import sys
from typing import Any

from ._callbacks import CallbackRun
from ._lightning_data import CHANGES_IMAGES, FirstInput, Transferred, first_loader, is_like
from ._messages import reporting
from ._run import Moment, rank

# Lightning has two packages, and each takes only its own callbacks.
_PACKAGE = "pytorch_lightning" if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules else None
_Base: Any = importlib.import_module(_PACKAGE or "lightning.pytorch").Callback

__all__ = ["Callback"]


def batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.completed)


def validates_every_image(trainer: Any) -> bool:
    # The whole number 1 is one batch, and several processes each have a part.
    return isinstance(trainer.limit_val_batches, float) and trainer.limit_val_batches == 1 and trainer.world_size == 1


class Callback(_Base):
    """Saves and scores the module after each epoch. Its `forward` must take images and return logits.

    The keywords are those of `dawnwatch.Run`. The default `val` is the trainer's first validation loader.
    """

    def __init__(self, model_dir: str | os.PathLike[str], **options: Any) -> None:
        self._model_dir = model_dir
        self._options = options
        self._run: CallbackRun | None = None
        self._last_step = -1
        self._takes_own_data = self._has_checked_step = False
        self._loader: Any = None
        self._first_input: FirstInput | None = None
        # The module as it was last validated in this epoch, and after how many batches.
        self._validated: tuple[int, Moment] | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._last_step, self._validated = -1, None
        self._takes_own_data = not {"val", "val_dir"} & self._options.keys()
        self._has_checked_step = not self._takes_own_data
        self._loader = first_loader(trainer) if self._takes_own_data else None
        own = {"val": Transferred(trainer, self._loader)} if self._takes_own_data else {}
        self._run = CallbackRun(self._model_dir, module, trainer.global_step > 0, **self._options | own).begin()

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not (self._run and batch_idx == dataloader_idx == 0 and rank() == 0 and self._takes_own_data):
            return
        with reporting("the validation data cannot be followed"):
            if (loader := first_loader(trainer)) is not self._loader and not is_like(loader, self._loader):
                self._loader, self._run._val = loader, Transferred(trainer, loader)
            if not self._has_checked_step:
                self._first_input = FirstInput(module)

    def on_validation_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._run and self._first_input:
            seen, self._first_input, self._has_checked_step = self._first_input, None, True
            if not seen.is_from(module, batch):
                self._run.refuse_scoring(CHANGES_IMAGES)
        # Callbacks that average weights put theirs into the module only while it is validated.
        if self._run and batch_idx == dataloader_idx == 0 and not trainer.sanity_checking and rank() == 0:
            self._validated = batches_done(trainer), self._run._moment(is_kept=True)

    def _averaged(self, run: CallbackRun, trainer: Any, module: Any) -> Moment | None:
        """What `WeightAveraging` would have validated, in an epoch that does not end with a validation."""
        averaging = next((other for other in trainer.callbacks if hasattr(other, "_swap_models")), None)
        if averaging is None or rank() != 0:
            return None
        averaging._swap_models(module)
        try:
            return run._moment(is_kept=True)
        finally:
            averaging._swap_models(module)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._run is None:
            return
        batches, validated, self._validated = batches_done(trainer), self._validated, None
        moment = validated[1] if validated and validated[0] == batches else None
        metrics = trainer.callback_metrics if moment and validates_every_image(trainer) else {}
        share = 1 if trainer.is_last_batch else min(batches / trainer.num_training_batches, 1)
        # `StochasticWeightAveraging` ends with an epoch that takes no step.
        self._last_step = max(trainer.global_step, self._last_step + 1)
        moment = moment or self._averaged(self._run, trainer, module)
        if self._run._save(trainer.current_epoch + share, self._last_step, metrics, moment):
            trainer.should_stop = True

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._leave(None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        # Lightning makes a `SystemExit` of this signal, but the run is not over.
        self._leave(InterruptedError() if trainer.received_sigterm else exception)

    def _leave(self, error: BaseException | None) -> None:
        if self._run:
            self._run.end(error)
        self._run = self._validated = None
