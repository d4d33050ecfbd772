"""A callback that gives a run of Hugging Face's `Trainer` its rows."""

import os
from typing import Any

from transformers import TrainerCallback

from ._run import Run

__all__ = ["Callback"]


class Callback(TrainerCallback):
    """Saves and scores the model after each epoch.

    The keywords are those of `dawnwatch.Run`. The default `transform` is the Trainer's `processing_class`, and the
    default `classes` are the model's `id2label`.
    """

    def __init__(self, model_dir: str | os.PathLike[str], **options: Any) -> None:
        self._model_dir = model_dir
        self._options = options
        self._run: Run | None = None
        self._waits_for_metrics = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # The Trainer tells no callback of an exception, so an earlier try may still have its evaluator.
        if self._run:
            self._run.__exit__(None, InterruptedError(), None)
        names = getattr(getattr(parts["model"], "config", None), "id2label", None)
        classes = [names[label] for label in sorted(names)] if names else None
        options: dict[str, Any] = {"transform": parts.get("processing_class"), "classes": classes} | self._options
        if options["transform"] is None:
            raise ValueError("give this callback a transform, or give the Trainer a processing_class")
        self._run = Run(self._model_dir, parts["model"], **options).__enter__()
        if state.global_step > 0:
            self._run._check_continuation()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Only the Trainer's own accuracy can show that it validates with another transform than the processor.
        self._waits_for_metrics = control.should_evaluate
        if not self._waits_for_metrics:
            self._save(state, control, {})

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._waits_for_metrics:
            self._waits_for_metrics = False
            numbers = {name: value for name, value in parts["metrics"].items() if isinstance(value, int | float)}
            self._save(state, control, numbers)

    def _save(self, state: Any, control: Any, metrics: dict[str, float]) -> None:
        assert self._run
        if self._run._save(state.epoch, state.global_step, None, metrics):
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._run:
            self._run.__exit__(None, None, None)
        self._run = None
