"""A module that is prepared for quantisation-aware training, as a `Network` that rounds as the training does."""

from typing import Any

import torch

from .call_form import USUAL_FORM, CallForm
from .network import Values
from .torch_network import TorchNetwork


def is_quantizer(layer: Any) -> bool:
    return any(kind.__name__ == "FakeQuantize" for kind in type(layer).__mro__)


def quantizers(module: torch.nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if is_quantizer(layer)]


class QuantizedNetwork(TorchNetwork):
    """Its observers are off. One that is on would let each batch change the next one's logits."""

    def __init__(self, module: torch.nn.Module, device: str, form: CallForm = USUAL_FORM) -> None:
        self.quantizers = quantizers(module)
        # An observer's tensors have no shapes and no usable values until it has seen something.
        for parent in module.modules():
            for name, layer in parent.named_children():
                if is_quantizer(layer):
                    layer.enable_observer()  # type: ignore[operator]
                    layer(parent.weight if name == "weight_fake_quant" else torch.tensor([[-1.0, 1.0]]))
        for layer in self.quantizers:
            layer.disable_observer()
        super().__init__(module, device, form)
        self.facts.integers = [entry for entry in self.facts.integers if not entry[0].endswith(".zero_point")]
        for slot in self.slots:
            if slot.names[0].endswith(".min_val"):
                slot.usual_range = (-0.8, 0.2)

    def load(self, values: Values) -> None:
        super().load(values)
        # Only floats are taken from a checkpoint, and these whole numbers follow from the observed ranges.
        for layer in self.quantizers:
            layer.zero_point.copy_(layer.calculate_qparams()[1])

    def as_module(self) -> torch.nn.Module:
        raise NotImplementedError("a graph would hold the zero points of its fake quantisation as constants")
