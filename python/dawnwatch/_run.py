"""`Run`: checkpoints and scores for a PyTorch training loop."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, SupportsFloat

from . import _files, _transforms
from ._description import Description
from ._evaluator import Evaluator
from ._sizes import Size, SizeLike

if TYPE_CHECKING:
    import torch


class Stopped(BaseException):
    """Leaves the `with` block. It is no `Exception`, so that the loop's own handlers let it pass."""


def say(message: str) -> None:
    print(f"dawnwatch: {message}", file=sys.stderr, flush=True)


def is_distributed() -> bool:
    import torch

    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank() -> int:
    import torch

    return torch.distributed.get_rank() if is_distributed() else int(os.environ.get("RANK", 0))


class Run:
    """Saves a model's checkpoints in `model_dir`, while an evaluator scores each on the images in `val_dir`.

    Args:
        transform: how a validation image is prepared: a torchvision or timm transform, or a Hugging Face processor.
        classes: the class names in label order, unless that is the order of torchvision's `ImageFolder`.
        image_size: the network's input, as a side or `(height, width)`, in place of the transform's or the images'.
        network: `FILE.py:FUNCTION`, which builds the model. Only one that cannot be written as ONNX needs this.
        flags: more of the evaluator's flags, such as `["--target", "top1=94", "--stop_at_target"]`.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        model: "torch.nn.Module",
        *,
        val_dir: str | os.PathLike[str],
        transform: Any,
        classes: Sequence[str] | None = None,
        image_size: SizeLike | None = None,
        network: str | None = None,
        flags: Sequence[str] = (),
    ) -> None:
        from ._worker.torch_network import unwrapped

        if "://" in os.fspath(model_dir):
            raise ValueError(f"model_dir must be a local folder, not {model_dir}")
        data = Path(val_dir).absolute()
        if not data.is_dir():
            raise FileNotFoundError(f"val_dir, {data}, is not a folder")
        if isinstance(flags, str):
            raise TypeError('flags is a list of words, such as ["--target", "top1=94"]')
        preprocessing, self._image_size = _transforms.read(transform, data, image_size)
        self._model_dir = Path(model_dir).absolute()
        self._model = unwrapped(model)
        names = None if classes is None else [str(name) for name in classes]
        self._record: dict[str, Any] = {
            "format_version": _files.FORMAT_VERSION,
            "val_dir": str(data),
            "classes": names,
        } | preprocessing
        # The data may have moved since the first checkpoint recorded it.
        self._flags = ["--data_dir", str(data), *map(str, flags), *(["--network", network] if network else [])]
        self._description = None if network else Description(self._model_dir, self._model)
        self._resumable: dict[str, Any] | None = None
        self._evaluator: Evaluator | None = None
        self._began: float | None = None
        self._has_saved = False
        # The latest size that a `save` was given.
        self._saved_size: Size | None = None

    def __enter__(self) -> "Run":
        if rank() == 0:
            if any(self._model_dir.glob("model.ckpt-*.safetensors")):
                raise FileExistsError(f"{self._model_dir} holds another trainer's run; choose another model_dir")
            # A model that does not export should fail before its first epoch.
            if self._description:
                self._description.trace(self._image_size)
            for name in ("DONE", "STOP"):
                (self._model_dir / name).unlink(missing_ok=True)
        self._began = time.time()
        if rank() == 0 and not _files.steps(self._model_dir):
            _files.write_start(self._model_dir, self._began)
        return self

    def resume(self, **state: Any) -> int:
        """Restores the model, and returns the whole epochs that it has been trained for: 0 in a new run.

        Each keyword is something with a `state_dict`, such as an optimiser. It is restored too, and each `save` of a
        whole epoch keeps its latest state.
        """
        import torch

        self._resumable = state
        path = self._model_dir / _files.RESUME
        if not path.exists():
            return 0
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format_version"] > _files.FORMAT_VERSION:
            raise ValueError(f"{path} has a later format version; upgrade dawnwatch")
        if missing := state.keys() - saved["state"].keys():
            raise ValueError(f"{path} has no {', '.join(sorted(missing))}; leave it out, or choose another model_dir")
        self._check_continuation()
        self._model.load_state_dict(saved["model"])
        for name, holder in state.items():
            holder.load_state_dict(saved["state"][name])
        self._saved_size = Size.of(saved["image_size"]) if saved["image_size"] else None
        if rank() == 0:
            torch.set_rng_state(saved["random"])
            say(f"resuming after epoch {saved['epoch']:g}")
        return int(saved["epoch"])

    def save(
        self,
        epoch: float,
        *,
        step: int | None = None,
        image_size: SizeLike | None = None,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> None:
        """Saves the model as it is after `epoch` epochs. If the evaluator has asked for a stop, the `with` block ends.

        Args:
            step: the steps done. It is needed if `epoch` is not always a whole number.
            image_size: the size to score at from here on, for progressive resizing.
            metrics: your own validation, such as `{"val_acc": 0.91}`. The evaluator warns if its score differs.
        """
        if self._save(epoch, step, image_size, metrics or {}):
            raise Stopped

    def _save(
        self, epoch: float, step: int | None, size: SizeLike | None, metrics: Mapping[str, SupportsFloat]
    ) -> bool:
        """Returns whether the training is to stop."""
        if self._began is None:
            raise RuntimeError("save is for the inside of `with dawnwatch.Run(...) as run:`")
        if not 0 <= epoch < 2**48 or (step is None and epoch != int(epoch)):
            raise ValueError(f"the epoch is {epoch}; it must not be negative, and a fraction needs a step too")
        self._saved_size = Size.of(size) if size else self._saved_size
        if rank() == 0:
            self._write(float(epoch), int(epoch if step is None else step), metrics)
            self._keep_evaluator_running()
        return self._is_asked_to_stop()

    def _write(self, epoch: float, step: int, metrics: Mapping[str, SupportsFloat]) -> None:
        import torch

        size = self._saved_size or self._image_size
        numbers = {name: float(value) for name, value in metrics.items()}
        record = {"epoch": epoch, "saved_at": time.time(), "image_size": size.stored(), "metrics": numbers}
        if self._has_saved:
            self._set_aside([old for old in _files.steps(self._model_dir) if old >= step])
        else:
            self._begin(epoch, step, size)
        if self._description:
            self._description.add_size(size)
        weights = self._model.state_dict()
        checkpoint = {"state_dict": weights, "dawnwatch": self._record | record}
        _files.publish(_files.checkpoint(self._model_dir, step), lambda file: torch.save(checkpoint, file))
        self._has_saved = True
        if self._resumable is not None and epoch.is_integer():
            state = {name: holder.state_dict() for name, holder in self._resumable.items()}
            whole = {"format_version": _files.FORMAT_VERSION, "epoch": epoch, "model": weights, "state": state}
            whole |= {"random": torch.get_rng_state(), "image_size": size.stored() if self._saved_size else None}
            _files.publish(self._model_dir / _files.RESUME, lambda file: torch.save(whole, file))

    def _begin(self, epoch: float, step: int, size: Size) -> None:
        """Only the first save shows whether the script goes on with the folder's run, or has begun again."""
        replaced = _files.steps_from(self._model_dir, step, epoch)
        is_continuation = replaced != _files.steps(self._model_dir)
        if is_continuation:
            self._check_continuation()
        self._set_aside(replaced)
        if replaced and not is_continuation and self._began is not None:
            _files.write_start(self._model_dir, self._began)
            (self._model_dir / _files.RESUME).unlink(missing_ok=True)
        if self._description:
            self._description.replace_stored(size, keeps_sizes=is_continuation)

    def _check_continuation(self) -> None:
        """The evaluator takes the preprocessing and the classes of all checkpoints from the first."""
        steps = _files.steps(self._model_dir)
        first = _files.record(self._model_dir, steps[0]) if steps else {}
        if first and (first["classes"] != self._record["classes"] or not _transforms.are_alike(first, self._record)):
            raise ValueError(
                f"the run in {self._model_dir} began with another transform or other classes. Give those again, or "
                "choose another model_dir"
            )

    def _set_aside(self, steps: list[int]) -> None:
        """No checkpoint is overwritten."""
        if steps:
            kept = _files.set_aside(self._model_dir, steps)
            say(f"the training has gone back, so {_files.checkpoint(Path(), steps[0])} and later ones are in {kept}")

    def _keep_evaluator_running(self) -> None:
        if self._evaluator and self._evaluator.has_ended():
            self._evaluator.stop()
            self._evaluator = None
            say("the evaluator has ended early, and is started again")
        self._evaluator = self._evaluator or Evaluator(self._model_dir, self._flags)

    def _is_asked_to_stop(self) -> bool:
        import torch

        answer = [(self._model_dir / "STOP").exists()]
        if is_distributed() and torch.distributed.get_world_size() > 1:
            # All ranks must stop together. They only wait for each other if a stop can come.
            if not any("stop_at_target" in flag.replace("-", "_") for flag in self._flags):
                return False
            torch.distributed.broadcast_object_list(answer, src=0)
        return answer[0]

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        is_stopped = isinstance(error, Stopped)
        self._began = None
        if error is None or is_stopped:
            self._finish()
        elif self._evaluator:
            self._evaluator.stop()
        self._evaluator = None
        return is_stopped

    def _finish(self) -> None:
        steps = _files.steps(self._model_dir) if rank() == 0 else []
        if not steps:
            return
        self._keep_evaluator_running()
        _files.publish_bytes(self._model_dir / "DONE", f"{steps[-1]}\n".encode())
        if self._evaluator and not self._evaluator.wait():
            say(f"not every checkpoint has its row. They are all saved: run `dawnwatch eval {self._model_dir}`")
