"""Recording what a forward pass computes, and where Python looks at values that a graph would then hold as fixed."""

import hashlib
import linecache
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .memory import release_freed
from .network import Floats, Network

# The ways in which a tensor's values reach Python.
READERS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
READERS |= {f"__{name}__" for name in ("bool", "int", "float", "index", "complex", "array", "contains")}
NOT_THE_NETWORKS_CODE = (os.path.dirname(torch.__file__) + os.sep, __file__)


class Origin(NamedTuple):
    """Where a tensor's values come from."""

    # Of the operations and the constants, but not of the values of the images or the weights.
    digest: str
    uses_images: bool = False
    # A bit for each weight.
    weights: int = 0


class Read(NamedTuple):
    origin: Origin
    # `None` where Python takes more than a yes or a no.
    answer: bool | None
    place: str


class Operations(NamedTuple):
    """Two passes for which this is equal have the same graph."""

    logits: Origin | None
    reads: list[Read]
    changes_weights: bool = False


class Enough(BaseException):
    """Ends a pass early."""


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for part in value:
            yield from tensors_in(part)


def combined(name: object, origins: Sequence[Origin]) -> Origin:
    weights = 0
    for origin in origins:
        weights |= origin.weights
    uses_images = any(origin.uses_images for origin in origins)
    return Origin(digest(name, [origin.digest for origin in origins]), uses_images, weights)


def networks_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(NOT_THE_NETWORKS_CODE):
        frame = frame.f_back
    return frame


def is_assertion(frame: FrameType) -> bool:
    """Whether the only other way that the line can go is an exception."""
    lines = (linecache.getline(frame.f_code.co_filename, frame.f_lineno + ahead) for ahead in (0, 1))
    return re.match(r"\s*(assert\b|if\b.*:\s+raise\b)", "".join(lines)) is not None


def has_shape_by_values(operator: Any, arguments: Sequence[Any]) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(arguments[1]))
    return torch.Tag.dynamic_output_shape in getattr(operator, "tags", ())


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, most_reads: int | None) -> None:
        super().__init__()
        self.most_reads = most_reads
        self.reads: list[Read] = []
        # By storage, so that a change through one view shows in the others. The object keeps the key from being reused.
        self.origins: dict[int, tuple[Origin, object]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and importing the compiler takes seconds."""
        return False

    @staticmethod
    def key(tensor: torch.Tensor) -> int:
        return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)

    def note(self, tensor: torch.Tensor, origin: Origin) -> None:
        self.origins[self.key(tensor)] = (
            origin,
            StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else tensor,
        )

    def origin(self, tensor: torch.Tensor) -> Origin:
        is_dense = tensor.layout == torch.strided
        if self.key(tensor) not in self.origins:
            storage = tensor.to_dense().untyped_storage().cpu()
            content = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            self.note(tensor, Origin(hashlib.sha256(content.data).hexdigest()))
        whole, _ = self.origins[self.key(tensor)]
        view = (tensor.stride(), tensor.storage_offset()) if is_dense else None
        return whole._replace(digest=digest(whole.digest, tensor.shape, tensor.dtype, view))

    def without_tensors(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self.without_tensors(part) for part in value]
        return torch.Tensor if isinstance(value, torch.Tensor) else value

    def note_read(self, arguments: Sequence[Any], answer: Any) -> None:
        known = [tensor for tensor in tensors_in(arguments) if self.key(tensor) in self.origins]
        origin = combined("read", [self.origin(tensor) for tensor in known])
        if (origin.uses_images or origin.weights) and not is_assertion(frame := networks_frame()):
            place = f"line {frame.f_lineno} of {os.path.basename(frame.f_code.co_filename)}"
            self.reads.append(Read(origin, answer if isinstance(answer, bool) else None, place))
            if len(self.reads) == self.most_reads:
                raise Enough

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        arguments = [*args, *named.values()]
        name = str(operator), self.without_tensors(arguments), list(named)
        origin = combined(name, [self.origin(tensor) for tensor in tensors_in(arguments)])
        result = operator(*args, **named)
        if has_shape_by_values(operator, arguments):
            self.note_read(arguments, None)
        parameters = operator._schema.arguments if hasattr(operator, "_schema") else []
        changed = [
            args[index] if index < len(args) else named.get(parameter.name)
            for index, parameter in enumerate(parameters)
            if parameter.alias_info and parameter.alias_info.is_write
        ]
        new = [tensor for tensor in tensors_in(result) if self.key(tensor) not in self.origins]
        for index, tensor in enumerate([*tensors_in(changed), *new]):
            self.note(tensor, combined(index, [origin]))
        for tensor in new:
            release_freed(tensor)
        return result


class ReadWatcher(TorchFunctionMode):
    """`tolist` and `numpy` never reach the dispatcher, and PyTorch's own reads do."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in READERS:
            self.recorder.note_read(args, result)
        return result


def weights_of(network: Network) -> list[torch.Tensor]:
    """Keras keeps its own."""
    return getattr(network, "tensors", [])


def record(network: Network, pixels: Floats, most_reads: int | None = None) -> Operations:
    """With `most_reads` the pass ends at that read, and has no logits."""
    module, images = network.as_module(), torch.from_numpy(network.arrange(pixels).copy())
    recorder = Recorder(most_reads)
    recorder.note(images, Origin("images", uses_images=True))
    weights = {}
    for index, tensor in enumerate(weights_of(network)):
        weights[recorder.key(tensor)] = Origin(f"weight {index}", weights=1 << index)
        recorder.note(tensor, weights[recorder.key(tensor)])
    with suppress(Enough):
        with torch.no_grad(), recorder, ReadWatcher(recorder):
            logits = module(images)
        changes_weights = any(recorder.origins[key][0] != origin for key, origin in weights.items())
        return Operations(recorder.origin(logits), recorder.reads, changes_weights)
    return Operations(None, recorder.reads)
