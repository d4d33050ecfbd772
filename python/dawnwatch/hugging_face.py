"""A callback that gives a run of Hugging Face's `Trainer` its rows."""

import os
import re
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ._callbacks import CallbackRun
from ._files import PRIVATE
from ._messages import reporting

__all__ = ["Callback"]


def keep_from_hub(model_dir: Path, output_dir: Path) -> None:
    """`push_to_hub` uploads all of `output_dir`, and the Hub leaves out what the `.gitignore` at its top names."""
    if not model_dir.is_relative_to(output_dir):
        return
    folders = [re.sub(r"([*?\[\\])", r"\\\1", name) for name in model_dir.relative_to(output_dir).parts]
    path = output_dir / ".gitignore"
    present = path.read_bytes() if path.exists() else b""
    lines = [os.fsencode("/".join(["", *folders, pattern])) for pattern in PRIVATE]
    if missing := [line for line in lines if line not in present.splitlines()]:
        with path.open("ab") as file:
            file.write(b"\n".join([b"\n# dawnwatch" if present else b"# dawnwatch", *missing, b""]))


class Callback(TrainerCallback):
    """Saves and scores the model after each epoch.

    The keywords are those of `dawnwatch.Run`. The default `transform` is the Trainer's `processing_class`, and the
    default `classes` are the model's `id2label`.
    """

    def __init__(self, model_dir: str | os.PathLike[str], **options: Any) -> None:
        self._model_dir = model_dir
        self._options = options
        self._run: CallbackRun | None = None
        self._waits_for_metrics = False
        # The step of the latest validation, and its numbers.
        self._validated: tuple[int, dict[str, Any]] = (-1, {})

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        names = getattr(getattr(parts["model"], "config", None), "id2label", None)
        classes = [names[label] for label in sorted(names, key=int)] if names else None
        options: dict[str, Any] = {"transform": parts.get("processing_class"), "classes": classes} | self._options
        if options["transform"] is None:
            raise ValueError("give this callback a transform, or give the Trainer a processing_class")
        self._waits_for_metrics, self._validated = False, (-1, {})
        self._run = CallbackRun(self._model_dir, parts["model"], state.global_step > 0, **options).begin()
        if state.is_world_process_zero:
            with reporting(f"push_to_hub would upload the checkpoints in {self._model_dir}"):
                keep_from_hub(Path(self._model_dir).resolve(), Path(args.output_dir).resolve())

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Only the Trainer's own accuracy can show that it validates with another transform than the processor.
        self._waits_for_metrics = control.should_evaluate
        if not self._waits_for_metrics:
            self._save(state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        metrics = dict(parts["metrics"])
        # The evaluator's loss is the plain cross-entropy.
        if args.label_smoothing_factor:
            metrics.pop("eval_loss", None)
        self._validated = state.global_step, metrics
        if self._waits_for_metrics:
            self._waits_for_metrics = False
            self._save(state, control)

    def _save(self, state: Any, control: Any) -> None:
        step, metrics = self._validated
        if self._run and self._run._save(state.epoch, state.global_step, metrics if step == state.global_step else {}):
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._run:
            self._run.end(None)
        self._run = None
