"""A callback that gives a run of Hugging Face's `Trainer` its rows."""

import os
import re
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

from ._callbacks import CallbackRun
from ._files import PRIVATE
from ._messages import reporting
from ._watcher.loaders import frames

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


def own_loader() -> DataLoader[Any]:
    """As the Trainer that is calling makes it, but whole and without its accelerator. A callback is not given that."""
    calling = (frame.f_locals.get("self") for frame in frames() if frame.f_globals["__name__"] == Trainer.__module__)
    trainer: Any = next((it for it in calling if isinstance(it, Trainer)), None)
    dataset: Any = getattr(trainer, "eval_dataset", None)
    dataset = next(iter(dataset.values())) if isinstance(dataset, dict) and dataset else dataset
    if dataset is None:
        raise ValueError("the Trainer has no eval_dataset; give it one, or give this callback val=")
    collate = trainer.data_collator
    if type(dataset).__module__ == "datasets.arrow_dataset":
        dataset = trainer._remove_unused_columns(dataset, description="evaluation")
    else:
        collate = trainer._get_collator_with_removed_columns(collate, description="evaluation")
    args = trainer.args
    return DataLoader(dataset, args.eval_batch_size, collate_fn=collate, num_workers=args.dataloader_num_workers)


class Callback(TrainerCallback):
    """Saves and scores the model after each epoch.

    The keywords are those of `dawnwatch.Run`. Without `val` or `val_dir`, it takes the Trainer's `eval_dataset`. With
    `val_dir`, the default `transform` is its `processing_class`. The default `classes` are the model's `id2label`.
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
        options: dict[str, Any] = {"classes": classes} | self._options
        if "val_dir" in options and options.setdefault("transform", parts.get("processing_class")) is None:
            raise ValueError("give this callback a transform, or give the Trainer a processing_class")
        if not {"val", "val_dir"} & options.keys():
            options["val"] = own_loader()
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
