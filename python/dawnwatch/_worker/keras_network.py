"""A Keras 3 model as a `Network`. Its tensors have the names that `model.weights.h5` gives them."""

import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import keras
import numpy as np

from .network import Facts, Floats, Slot, Values, in_grey, kernel_range, marked_slot, markers, split

if TYPE_CHECKING:
    import torch

# The parts of Keras that a saved model may name.
SAFE_MODULES = (
    "keras.layers",
    "keras.src.layers",
    "keras.src.models",
    "keras.src.ops",
    "keras.src.applications",
    "keras.activations",
    "keras.initializers",
    "keras.regularizers",
    "keras.constraints",
)
# These run code, or read files, that their configuration names.
UNSAFE_LAYERS = {"Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"}
UNSAFE_LAYERS |= {"StringLookup", "IntegerLookup", "TextVectorization"}
SAFE_AT_THE_TOP = {"Sequential", "Functional", "DTypePolicy", "FloatDTypePolicy"}


def without_code(config: Any) -> Any:
    """`config` without its optimiser and loss. Fails if it names anything but Keras's own layers."""
    if isinstance(config, list):
        return [without_code(item) for item in config]
    if not isinstance(config, dict):
        return config
    module, name = config.get("module"), config.get("class_name")
    is_activation = module == "builtins" and name == "function" and hasattr(keras.activations, str(config["config"]))
    is_known = module is None or str(module).startswith(SAFE_MODULES) or (module == "keras" and name in SAFE_AT_THE_TOP)
    if name in UNSAFE_LAYERS or not (is_known or is_activation):
        raise ValueError(
            f"it has a {name} from {module}, and code that a checkpoint names is never run. Give --network "
            "FILE.py:FUNCTION, with a function that returns the model"
        )
    return {key: without_code(value) for key, value in config.items() if key != "compile_config"}


def from_config(config: dict[str, Any]) -> Any:
    return keras.saving.deserialize_keras_object(without_code(config), safe_mode=True)


def usual_range(variable: Any) -> tuple[float, float]:
    if "bias" in variable.name or "mean" in variable.name or "beta" in variable.name:
        return 0.0, 0.1
    return (0.8, 0.2) if len(variable.shape) <= 1 else kernel_range(math.prod(variable.shape[:-1]))


class KerasNetwork:
    pixel_range = (128.0, 127.0)
    channels = 3

    def __init__(self, model: Any, device: str) -> None:
        if not model.built:
            raise ValueError("the model has no weights yet; begin it with keras.Input, or call it once")
        self.model = model
        self.device = device
        self.variables = [variable for variable in model.weights if "float" in variable.dtype]
        self.slots = [Slot([], list(variable.shape), usual_range(variable)) for variable in self.variables]
        self.name_slots()
        shape = getattr(model, "input_shape", (None, None, None, 3))
        self.is_channels_first = shape[1] in (1, 3) and shape[-1] not in (1, 3)
        self.takes_grey = shape[1 if self.is_channels_first else -1] == 1
        height, width = shape[2:4] if self.is_channels_first else shape[1:3]
        self.facts = Facts(image_size=(height, width) if height and width else None)

    def name_slots(self) -> None:
        def add_name(path: str, stored: Any) -> None:
            is_weight = isinstance(stored, h5py.Dataset) and not path.startswith(("optimizer", "metrics"))
            if is_weight and (slot := marked_slot(self.slots, np.asarray(stored))):
                slot.names.append(path.replace("/", "."))

        self.load(markers(self.slots))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.weights.h5")
            self.model.save_weights(path)
            with h5py.File(path) as file:
                file.visititems(add_name)
        for variable, slot in zip(self.variables, self.slots, strict=True):
            if not slot.names:
                raise ValueError(f"Keras does not save {variable.path} as it is")

    def load(self, values: Values) -> None:
        for variable, part in zip(self.variables, split(values, self.slots), strict=True):
            variable.assign(part)
        for layer in self.model._flatten_layers():
            # A Normalization layer copies its statistics.
            if hasattr(layer, "finalize_state"):
                layer.finalize_state()

    def arrange(self, pixels: Floats) -> Floats:
        pixels = in_grey(pixels) if self.takes_grey else pixels
        return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) if self.is_channels_first else pixels)

    def run(self, pixels: Floats) -> Floats:
        return np.asarray(self.model.predict_on_batch(self.arrange(pixels)), np.float32)

    def ending(self, pixels: Floats) -> str:
        activation = getattr(self.model.layers[-1], "activation", None)
        return "sigmoid" if activation is keras.activations.sigmoid else "other"

    def calibrate(self, pixels: Floats) -> None:
        """Keras has no hook before a layer, so its statistics keep their first ranges."""

    def as_module(self) -> "torch.nn.Module":
        if keras.backend.backend() != "torch":
            raise NotImplementedError("Keras keeps its weights apart in ONNX only with KERAS_BACKEND=torch")
        import torch

        class ForScoring(torch.nn.Module):
            def __init__(self, model: Any) -> None:
                super().__init__()
                self.model = model

            def forward(self, images: torch.Tensor) -> Any:
                return self.model(images, training=False)

        return ForScoring(self.model).eval()
