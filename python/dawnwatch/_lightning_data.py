"""A Lightning trainer's own validation data, as its module's `forward` is given it."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from ._copying import copy_of
from ._description import apart_from_training
from ._given_set import Prepared, split
from ._stand_ins import stand_ins
from ._watcher import tensors

CHANGES_IMAGES = (
    "validation_step does not give the batch's images to forward as they are. Start the script with `dawnwatch run` "
    "in place of the callback, or give the callback val="
)
IMAGES_COMPARED = 2


def first_loader(trainer: Any) -> Any:
    found = trainer.val_dataloaders
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    if found is None and source.is_defined():
        with apart_from_training():
            found = source.dataloader()
    while isinstance(found, Mapping | list | tuple) and found:
        found = next(iter(found.values() if isinstance(found, Mapping) else found))
    if not hasattr(found, "__iter__") or isinstance(found, Mapping | list | tuple):
        raise ValueError("the trainer has no validation data; give fit some, or give this callback val=")
    return found


def is_like(loader: Any, other: Any) -> bool:
    """Lightning may make its loaders again for each epoch."""
    return getattr(loader, "dataset", loader) is getattr(other, "dataset", other)


class Transferred(Prepared):
    """A loader whose batches have been through the module's hooks."""

    def __init__(self, trainer: Any, loader: Any) -> None:
        self.trainer = trainer
        self.loader = loader

    def prepare(self, batches: Iterable[Any]) -> Generator[Any, None, None]:
        trainer, module = self.trainer, self.trainer.lightning_module
        stage, modes = trainer.state.stage, [(layer, layer.training) for layer in module.modules()]
        try:
            # The hooks ask the trainer or the module whether to augment.
            trainer.validating = True
            for layer, _ in modes:
                layer.training = False
            for batch in batches:
                yield module._apply_batch_transfer_handler(module._on_before_batch_transfer(batch))
        finally:
            trainer.state.stage = stage
            for layer, is_training in modes:
                layer.training = is_training


class FirstInput:
    """What first reaches a layer with weights."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.values: torch.Tensor | None = None
        layers = (layer for layer in module.modules() if layer._parameters)
        self.hooks = [layer.register_forward_pre_hook(self.note) for layer in layers]

    def note(self, _layer: torch.nn.Module, arguments: Any) -> None:
        if not torch.compiler.is_compiling() and self.values is None and arguments and torch.is_tensor(arguments[0]):
            self.values = tensors.plain(arguments[0])[:1].to("cpu", torch.float32, copy=True)

    def take(self) -> torch.Tensor | None:
        for hook in self.hooks:
            hook.remove()
        return self.values

    def is_from(self, module: torch.nn.Module, batch: Any) -> bool:
        """Whether `forward` on the batch's images gives that. It is taken to where nothing was seen."""
        seen = self.take()
        with suppress(Exception), apart_from_training(), torch.no_grad():
            copy = copy_of(module, stand_ins(module)).float().eval()
            own, images = FirstInput(copy), split(batch)[0][:IMAGES_COMPARED].cpu()
            copy(images.float() if images.is_floating_point() else images)
            expected = own.take()
            if seen is not None and expected is not None:
                return seen.shape == expected.shape and torch.allclose(seen, expected, 0.02, 0.02, equal_nan=True)
        return True
