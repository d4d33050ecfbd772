"""Looking into batches, inputs and weights, without changing them or holding on to a GPU's memory."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._worker.call_form import CallForm

Array = NDArray[Any]
Path = tuple[Any, ...]

MAX_NESTING = 4
VALUES_SAMPLED = 64
# Of those, so many are sent.
VALUES_SENT = 8
# With more, the last axis is taken for the width.
MOST_CHANNELS_LAST = 4
INTEGERS_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Tensors, arrays, numbers, texts, and lists of the last two, with the keys and indices that lead to them."""
    is_plain_list = isinstance(value, list | tuple) and all(isinstance(part, int | float | str) for part in value)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float | str) or is_plain_list:
        yield path, value
        return
    if hasattr(value, "_fields") or hasattr(type(value), "__dataclass_fields__") and not isinstance(value, Mapping):
        parts = getattr(value, "_fields", None) or value.__dataclass_fields__
        value = {name: getattr(value, name) for name in parts}
    if len(path) < MAX_NESTING and isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(part, (*path, key))


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """A subclass may do more in each operation."""
    with torch._C.DisableTorchFunction():
        return tensor.detach().as_subclass(torch.Tensor)


def as_array(tensor: torch.Tensor) -> Array:
    """A copy, on the CPU."""
    dtype = torch.float32 if tensor.is_floating_point() else torch.int64
    return plain(tensor).to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).numpy()


def as_planes(images: torch.Tensor) -> tuple[torch.Tensor, CallForm] | None:
    """As `[images, channels, height, width]`, and how to get back. `None` if they are no batch of images."""
    images = plain(images)
    form = CallForm(dtype=None if images.is_floating_point() else str(images.dtype).removeprefix("torch."))
    if images.is_complex() or not images.numel():
        return None
    if images.dim() == 4 and images.shape[3] <= MOST_CHANNELS_LAST < images.shape[1]:
        return images.permute(0, 3, 1, 2), form._replace(layout="nhwc")
    if images.dim() == 4:
        return images, form
    if images.dim() == 3:
        return images[:, None], form._replace(layout="nhw")
    if images.dim() != 2:
        return None
    count = images.shape[1]
    squares = ((channels, math.isqrt(count // channels)) for channels in (1, 3))
    shape = next(((channels, side, side) for channels, side in squares if channels * side**2 == count), (1, 1, count))
    return images.reshape(-1, *shape), form._replace(layout="flat")


def as_floats(planes: torch.Tensor) -> Array:
    return planes.to("cpu").to(torch.float32).contiguous().numpy()


def fingerprints(planes: torch.Tensor) -> list[int]:
    """One for each image. Sums of whole numbers are exact on any device, and far cheaper than fetching the images."""
    bits = planes.view(INTEGERS_OF_SIZE[planes.element_size()])
    summary = torch.cat([bits.sum(3, dtype=bits.dtype), bits[:, :, bits.shape[2] // 2]], 2).flatten(1).cpu().numpy()
    return [int.from_bytes(hashlib.blake2s(row.tobytes(), digest_size=8).digest(), "little") for row in summary]


def sample(tensor: torch.Tensor) -> Array:
    """Some of its values. Of a sharded tensor they are this rank's, if it has any."""
    values = plain(getattr(tensor, "_local_tensor", tensor))
    is_present = values.layout == torch.strided and not values.is_meta and values.numel() > 0
    if not is_present or values.untyped_storage().nbytes() < values.numel() * values.element_size():
        return np.zeros(1, np.float32)
    # An odd stride does not keep to one column.
    return as_array(values.flatten()[:: values.numel() // VALUES_SAMPLED | 1][:VALUES_SAMPLED])


def as_sent(tensor: torch.Tensor, values: Array) -> tuple[int, list[float]]:
    return tensor.numel(), np.nan_to_num(values[:: math.ceil(len(values) / VALUES_SENT)]).tolist()


def bytes_of(model: torch.nn.Module) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in (*model.parameters(), *model.buffers()))


def largest_in(batch: Any) -> torch.Tensor | None:
    found = (leaf for _, leaf in leaves(batch) if isinstance(leaf, torch.Tensor))
    return max(found, key=lambda tensor: plain(tensor).numel(), default=None)
