"""`Run`: checkpoints and scores for a PyTorch training loop."""

import copy
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat

from . import _descriptors, _files, _hyperparameters, _images, _transforms
from ._command import command
from ._evaluator import Evaluator
from ._messages import reporting, say
from ._sizes import Size, SizeLike

if TYPE_CHECKING:
    import torch

    from ._continuation import StartingWeights
    from ._description import Described
    from ._given_set import GivenSet


class Stopped(BaseException):
    """Leaves the `with` block. It is no `Exception`, so that the loop's own handlers let it pass."""


class Moment(NamedTuple):
    """The model at one moment."""

    weights: dict[str, Any]
    size: Size
    network: "Described"


def numbers_among(metrics: Any) -> dict[str, float]:
    """Trainers also log texts, tables and tensors of many values."""
    numbers = {}
    for name, value in metrics.items() if hasattr(metrics, "items") else ():
        with suppress(Exception):
            numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
    return numbers


def is_distributed() -> bool:
    import torch

    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank() -> int:
    import torch

    return torch.distributed.get_rank() if is_distributed() else int(os.environ.get("RANK", 0))


class Run:
    """Saves a model's checkpoints in `model_dir`, while an evaluator scores each on the validation images.

    Args:
        val: a `DataLoader`, a `Dataset` or any iterable of the model's inputs and their labels. It is read once.
        val_dir: in place of `val`, a folder of images.
        transform: how an image of `val_dir` is prepared: a torchvision or timm transform, or a Hugging Face processor.
        classes: the class names in label order, unless that is the order of torchvision's `ImageFolder`.
        image_size: the network's input, as a side or `(height, width)`, in place of the transform's or the images'.
        network: `FILE.py:FUNCTION`, which builds the model. Only one that is to be scored on another machine,
            and cannot be written as ONNX, needs this.
        hyperparameters: what this run is trained with, as a `dict`, a dataclass or argparse's `Namespace`. A sweep
            names its runs by those that differ, and groups the runs that differ only in `seed` or `fold`.
        flags: more of the evaluator's flags, such as `["--target", "top1=94", "--stop_at_target"]`.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        model: "torch.nn.Module",
        *,
        val: Any = None,
        val_dir: str | os.PathLike[str] | None = None,
        transform: Any = None,
        classes: Sequence[str] | None = None,
        image_size: SizeLike | None = None,
        network: str | None = None,
        hyperparameters: Any = None,
        flags: Sequence[str] = (),
    ) -> None:
        from ._description import BuiltNetwork, Description
        from ._worker.torch_network import unwrapped

        if "://" in os.fspath(model_dir):
            raise ValueError(f"model_dir must be a local folder, not {model_dir}")
        if isinstance(flags, str):
            raise TypeError('flags is a list of words, such as ["--target", "top1=94"]')
        if (
            (val is None) == (val_dir is None)
            or (val is None) == (transform is None)
            or (val is not None and image_size)
        ):
            raise TypeError("give either val, or val_dir with transform. Only the second takes image_size")
        self._model_dir = Path(model_dir).absolute()
        self._model = unwrapped(model)
        names = None if classes is None else [str(name) for name in classes]
        self._record: dict[str, Any] = {"format_version": _files.FORMAT_VERSION, "classes": names}
        if hyperparameters is not None:
            self._record["hyperparameters"] = _hyperparameters.plain(hyperparameters)
        self._flags = [*map(str, flags), *(["--network", network] if network else [])]
        self._val, self._has_own_set = val, val is not None
        # Only the first rank reads it.
        self._given: GivenSet | None = None
        # Why no checkpoint can be scored, if a callback has found a cause.
        self._unscorable: str | None = None
        if val_dir is not None:
            images: Any = self._use_folder(Path(val_dir).absolute(), transform, image_size)
        elif rank() == 0:
            self._read_val()
            images = self._given
            self._record["classes"] = names or images.classes
        else:
            images = None
        self._network = (BuiltNetwork if network else Description)(self._model, images)
        self._resumable: dict[str, Any] | None = None
        # Whether the script goes on with the folder's run. `None` leaves that to its weights.
        self._is_resumed: bool | None = None
        self._starting_weights: StartingWeights | None = None
        self._evaluator: Evaluator | None = None
        self._held = ExitStack()
        self._process = os.getpid()
        self._began: float | None = None
        self._has_saved = False
        # The latest size that a `save` was given.
        self._saved_size: Size | None = None

    def _use_folder(self, data: Path, transform: Any, image_size: SizeLike | None) -> _images.Images:
        if not data.is_dir():
            raise FileNotFoundError(f"val_dir, {data}, is not a folder")
        preprocessing, self._image_size = _transforms.read(transform, data, image_size)
        if self._record["classes"]:
            _images.check_classes(self._record["classes"], data)
        self._record |= {"val_dir": str(data)} | preprocessing
        # The data may have moved since the first checkpoint recorded it. It is for validation, whatever it is called.
        self._flags[:0] = ["--data_dir", str(data), "--val_split", "1"]
        return _images.Images(data, transform)

    def __enter__(self) -> "Run":
        from ._continuation import StartingWeights

        self._process = os.getpid()
        if rank() != 0:
            self._began = time.time()
            return self
        if any(self._model_dir.glob("model.ckpt-*.safetensors")):
            raise FileExistsError(f"{self._model_dir} holds another trainer's run; choose another model_dir")
        # Whatever can fail should do so before the first epoch.
        command()
        with ExitStack() as held:
            self._model_dir.mkdir(parents=True, exist_ok=True)
            lock = _descriptors.lock(self._model_dir / _files.LOCK)
            if lock is None:
                raise FileExistsError(f"another script is training in {self._model_dir}; choose another model_dir")
            held.enter_context(lock)
            if cause := self._network.begin(self._image_size):
                say(f"PyTorch itself will score the checkpoints, because {cause}")
            for name in ("DONE", "STOP"):
                (self._model_dir / name).unlink(missing_ok=True)
            self._began = time.time()
            if not _files.steps(self._model_dir):
                _files.write_start(self._model_dir, self._began)
            elif self._is_resumed is None:
                self._starting_weights = StartingWeights(self._model)
                held.callback(self._starting_weights.close)
            self._held = held.pop_all()
        return self

    def resume(self, **state: Any) -> int:
        """Restores the model, and returns the whole epochs that it has been trained for: 0 in a new run.

        Each keyword is something with a `state_dict`, such as an optimiser. It is restored too, and each `save` of a
        whole epoch keeps its latest state.
        """
        import torch

        from ._loading import load

        self._resumable = state
        path = self._model_dir / _files.RESUME
        if not path.exists():
            return 0
        saved = load(path, [self._model, *state.values()])
        if saved["format_version"] > _files.FORMAT_VERSION:
            raise ValueError(f"{path} has a later format version; upgrade dawnwatch")
        if missing := state.keys() - saved["state"].keys():
            raise ValueError(f"{path} has no {', '.join(sorted(missing))}; leave it out, or choose another model_dir")
        self._check_continuation()
        self._model.load_state_dict(saved["model"])
        for name, holder in state.items():
            holder.load_state_dict(saved["state"][name])
        self._is_resumed = True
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
        val: Any = None,
        metrics: Mapping[str, SupportsFloat] | None = None,
    ) -> None:
        """Saves the model as it is after `epoch` epochs. If the evaluator has asked for a stop, the `with` block ends.

        Args:
            step: the steps done. It is needed if `epoch` is not always a whole number.
            image_size: the size to score at from here on, for progressive resizing.
            val: for that in a run that was given `val`: the same images at the new size.
            metrics: your own validation, such as `{"val_acc": 0.91, "val_loss": 0.3}`, to confirm the row. Each
                number gets a column in `metrics.tsv`.
        """
        if (val is not None and not self._has_own_set) or (image_size is not None and self._has_own_set):
            raise TypeError("a run that was given val= changes its size with val=, and any other with image_size=")
        self._val = self._val if val is None else val
        if image_size is not None:
            self._saved_size = Size.of(image_size)
        if self._save(epoch, step, metrics):
            raise Stopped

    def _moment(self, is_kept: bool = False) -> Moment:
        """`is_kept` is for one that is saved after the model has changed again."""
        import torch

        unscorable = self._follow_val()
        size, weights = self._saved_size or self._image_size, self._model.state_dict()
        if is_kept:
            for name, value in weights.items():
                weights[name] = value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
        network = self._network.now(size)
        own_set = {"validation_set": self._given.record} if self._given else {}
        return Moment(weights, size, network._replace(record=network.record | own_set | unscorable))

    def _read_val(self) -> None:
        from ._given_set import GivenSet

        given = GivenSet(self._val, self._model)
        if self._given and given.record["id"] != self._given.record["id"]:
            raise ValueError("it has other labels or files than the first had")
        self._given, self._image_size = given, given.size

    def _follow_val(self) -> dict[str, str]:
        """Reads the validation set again if it is new. Returns what a checkpoint has to say if that fails."""
        try:
            if self._given and (self._val is not self._given.given or self._given.is_resized()):
                self._read_val()
                self._network.images = self._given
        except Exception as error:
            return {"unscorable": f"its val cannot be used: {error}"}
        return {"unscorable": self._unscorable} if self._unscorable else {}

    def _save(self, epoch: float, step: int | None, metrics: Any, moment: Moment | None = None) -> bool:
        """Returns whether the training is to stop. It raises only if the checkpoint cannot be saved."""
        if self._began is None:
            raise RuntimeError("save is for the inside of `with dawnwatch.Run(...) as run:`")
        if not 0 <= epoch < 2**48 or (step is None and epoch != int(epoch)):
            raise ValueError(f"the epoch is {epoch}; it must not be negative, and a fraction needs a step too")
        if rank() == 0:
            record = {"epoch": float(epoch), "saved_at": time.time(), "metrics": numbers_among(metrics)}
            self._write(int(epoch if step is None else step), record, moment or self._moment())
            self._keep_evaluator_running()
        return self._is_asked_to_stop()

    def _write(self, step: int, record: dict[str, Any], moment: Moment) -> None:
        import torch

        epoch, (weights, size, network) = record["epoch"], moment
        if self._has_saved:
            self._go_back([old for old in _files.steps(self._model_dir) if old >= step])
        else:
            self._begin(epoch, step)
        with reporting(f"the network of epoch {epoch:g} cannot be stored"):
            self._network.publish(self._model_dir, network.graph)
        with reporting("the script's trackers cannot be noted"):
            _files.note_trackers(self._model_dir)
        record = self._record | record | {"image_size": size.stored()} | network.record
        checkpoint = {"state_dict": weights, "dawnwatch": record}
        _files.publish(_files.checkpoint(self._model_dir, step), lambda file: torch.save(checkpoint, file))
        self._has_saved = True
        if self._resumable is not None and epoch.is_integer():
            state = {name: holder.state_dict() for name, holder in self._resumable.items()}
            whole = {"format_version": _files.FORMAT_VERSION, "epoch": epoch, "model": weights, "state": state}
            whole |= {"random": torch.get_rng_state(), "image_size": size.stored() if self._saved_size else None}
            _files.publish(self._model_dir / _files.RESUME, lambda file: torch.save(whole, file))

    def _begin(self, epoch: float, step: int) -> None:
        """Only the first save shows whether the script goes on with the folder's run, or has begun again."""
        earlier, replaced = _files.steps(self._model_dir), _files.steps_from(self._model_dir, step, epoch)
        weights = self._starting_weights
        if weights:
            weights.close()
        if not earlier or self._began is None:
            return
        if replaced == earlier:
            cause = "the training has begun again"
        elif not self._is_like_first_checkpoint():
            cause = "the folder's run has another transform or other classes, or other images"
        elif not (self._is_resumed or (weights and weights.are_from(self._model_dir))):
            cause = "this script did not start from the weights of the folder's run"
        else:
            self._go_back(replaced)
            return
        kept = _files.set_aside(self._model_dir, earlier, [_files.RESUME, _files.NETWORK, _files.TRACKERS, "START"])
        _files.write_start(self._model_dir, self._began)
        say(f"{cause}, so this is a new run. The earlier checkpoints are in {kept}")

    def _is_like_first_checkpoint(self) -> bool:
        """The evaluator takes the preprocessing and the classes of all checkpoints from the first."""
        steps = _files.steps(self._model_dir)
        first = _files.record(self._model_dir, steps[0]) if steps else {}
        if not first or (self._has_own_set and not self._given):
            return True
        if "validation_set" in first or self._given:
            return self._given is not None and self._given.goes_on_from(first)
        return bool(first["classes"] == self._record["classes"] and _transforms.are_alike(first, self._record))

    def _check_continuation(self) -> None:
        if not self._is_like_first_checkpoint():
            raise ValueError(
                f"the run in {self._model_dir} began with another transform or other classes, or on other images. Give "
                "those again, or choose another model_dir"
            )

    def _go_back(self, steps: list[int]) -> None:
        """No checkpoint is overwritten."""
        if steps:
            kept = _files.set_aside(self._model_dir, steps)
            say(f"the training has gone back, so {_files.checkpoint(Path(), steps[0])} and later ones are in {kept}")

    def _keep_evaluator_running(self, *more_flags: str) -> None:
        with reporting("the evaluator cannot be started"):
            if self._evaluator and self._evaluator.has_ended():
                self._stop_evaluator()
                say("the evaluator has ended early, and is started again")
            self._evaluator = self._evaluator or Evaluator(self._model_dir, [*self._flags, *more_flags])

    def _stop_evaluator(self) -> None:
        evaluator, self._evaluator = self._evaluator, None
        if evaluator:
            evaluator.stop()

    def _is_asked_to_stop(self) -> bool:
        import torch

        answer = [os.path.exists(self._model_dir / "STOP")]
        if is_distributed() and torch.distributed.get_world_size() > 1:
            # All ranks must stop together. They only wait for each other if a stop can come.
            flags = " ".join(self._flags).replace("-", "_")
            if "stop_at_target" not in flags and "stop_dead_runs" not in flags:
                return False
            torch.distributed.broadcast_object_list(answer, src=0)
        return answer[0]

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        is_stopped = isinstance(error, Stopped)
        self._began = None
        # A forked child also leaves the block, but the run is its parent's.
        if rank() != 0 or os.getpid() != self._process:
            return is_stopped
        with self._held, reporting(f"the last rows may be missing; `dawnwatch eval {self._model_dir}` adds them"):
            try:
                if error is None or is_stopped or (isinstance(error, SystemExit) and error.code in (None, 0)):
                    self._finish(is_done=True)
                elif isinstance(error, SystemExit | GeneratorExit):
                    self._finish(is_done=False)
            finally:
                self._stop_evaluator()
        return is_stopped

    def _finish(self, is_done: bool) -> None:
        """Waits for the last row."""
        steps = _files.steps(self._model_dir)
        if not steps:
            return
        if is_done:
            self._keep_evaluator_running()
            _files.publish_bytes(self._model_dir / "DONE", f"{steps[-1]}\n".encode())
        else:
            self._stop_evaluator()
            self._keep_evaluator_running("--once")
        is_scored = self._evaluator and self._evaluator.wait()
        if self._evaluator and self._evaluator.was_killed():
            self._keep_evaluator_running("--once")
            is_scored = self._evaluator and self._evaluator.wait()
        if not is_scored:
            say(f"not every checkpoint has its row. They are all saved: run `dawnwatch eval {self._model_dir}`")
