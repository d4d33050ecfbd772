"""What is known of a model that is validated, and saving it."""

import hashlib
import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from .._worker import pickling
from .._worker.call_form import CallForm
from .._worker.describing import in_one_line
from .._worker.torch_network import plain_name, unwrapped
from . import loaders, tensors
from .channel import Channel, Refused

# Words in what a script calls a second model.
HINTS = {"ema", "swa", "averaged", "teacher", "best"}
MOST_SAMPLED, LAST_SAMPLED = 64, 4
NAME_IT = "give --network FILE.py:FUNCTION"
_serials = itertools.count(1)


def has_weights(module: torch.nn.Module) -> bool:
    """Transforms, losses and metrics are modules too."""
    return any(
        any(it is not None for it in layer._parameters.values()) or "_packed_params" in layer._modules
        for layer in module.modules()
    )


def is_sharded(module: torch.nn.Module) -> bool:
    """Its state would then have to be gathered by all ranks together."""
    if any("FullySharded" in type(layer).__name__ or "FSDP" in type(layer).__name__ for layer in module.modules()):
        return True
    return any(hasattr(weight, "_local_tensor") or hasattr(weight, "ds_id") for weight in module.parameters())


def hint_for(module: torch.nn.Module) -> str | None:
    for text in itertools.chain(loaders.global_names(module), [type(module).__name__], loaders.statements()):
        if found := next((word for word in loaders.words(text) if word in HINTS), None):
            return found
    return None


def is_in_training_mode(module: torch.nn.Module) -> bool:
    """Whether its dropout or batch norm works as in training."""
    kinds = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)
    return any(isinstance(layer, kinds) and layer.training and getattr(layer, "p", 1) for layer in module.modules())


class Model:
    def __init__(self, module: torch.nn.Module) -> None:
        self.serial = next(_serials)
        self.hint = hint_for(module)
        self.has_been_validated = False
        # When its weights were last saved, what they were like, and where they are.
        self.saved: tuple[int, Any, str] | None = None


def parts_as_one(modules: list[torch.nn.Module], holder: torch.nn.Module | None) -> torch.nn.Module:
    distinct = list({id(module): module for module in modules}.values())
    if holder is not None and set(map(id, distinct)) <= set(map(id, holder.modules())):
        return holder
    return distinct[0] if len(distinct) == 1 else torch.nn.ModuleList(distinct)


def sample(module: torch.nn.Module, trained: list[torch.Tensor]) -> list[tuple[int, list[float]]]:
    """Of its last tensors, and of any that may be copies of these trained ones."""
    shapes = {tensor.shape for tensor in trained}
    weights = list(module.parameters())[::-1]
    chosen = [weight for place, weight in enumerate(weights) if place < LAST_SAMPLED or weight.shape in shapes]
    return [tensors.as_sent(weight, tensors.sample(weight)) for weight in chosen[:MOST_SAMPLED]]


def signature(module: torch.nn.Module) -> str:
    shapes = [(plain_name(name), tuple(weight.shape)) for name, weight in module.named_parameters()]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]


def save_weights(module: torch.nn.Module, channel: Channel, save: Callable[..., None]) -> str:
    """Returns their path. It raises `Refused` with the cause."""
    if is_sharded(module):
        raise Refused("they are sharded between the ranks")
    path: str = channel.ask("place", model_bytes=tensors.bytes_of(module))["path"]
    try:
        save({"state_dict": unwrapped(module).state_dict()}, path)
    except Exception as error:
        with suppress(OSError):
            os.remove(path)
        cause = in_one_line(error)
        channel.tell("note", text=f"the rows go on, but their weights are not saved: {cause}")
        raise Refused(cause) from error
    return path


def describe(module: torch.nn.Module, form: CallForm, channel: Channel) -> dict[str, str]:
    """The id of its pickle, or why there is none."""
    try:
        pickle = pickling.of_model(unwrapped(module), form)
    except Exception as error:
        return {"undescribed": f"its model could not be recorded: {in_one_line(error)}; {NAME_IT}"}
    try:
        return {"pickled": channel.store_pickle(pickle)}
    except Refused as error:
        return {"undescribed": f"its model could not be recorded: {error}"}
