"""A `torch.nn.Module` as a `Network`."""

import re
import zlib
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from .call_form import USUAL_FORM, CallForm
from .memory import release_freed
from .network import Facts, Floats, Slot, Values, in_grey, kernel_range

# What wrappers put into the names of the tensors inside them.
WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# A whole number with such a name changes in training, and is taken to have no part in the logits.
COUNTER = re.compile("batches|averaged|step|iter|epoch|count|update|total|seen|ptr")
# What stays in a core's cache.
VALUES_AT_ONCE = 1 << 16
# By the names of autograd's steps.
ENDINGS = {"Sigmoid": "sigmoid", "Softmax": "softmax", "Addmm": "layer", "Convolution": "layer"}


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Without `torch.compile` and the data-parallel wrappers around it."""
    while True:
        if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif hasattr(module, "_orig_mod"):
            module = module.get_submodule("_orig_mod")
        else:
            return module


def choose_device(asked: str) -> str:
    if asked.startswith("cuda"):
        number = int(asked.partition(":")[2] or 0)
        if number >= (count := torch.cuda.device_count()):
            raise ValueError(f"PyTorch has no GPU {asked}: it finds {count}, numbered from 0. Change --device")
        # Keras, and some networks' own code, take the current one.
        torch.cuda.set_device(number)
    if asked != "auto":
        return asked
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def set_up(threads: int) -> None:
    torch.set_num_threads(threads)
    # A score must not depend on the card.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def usual_range(name: str, tensor: torch.Tensor) -> tuple[float, float]:
    last_word = name.rsplit(".", 1)[-1]
    if "bias" in last_word or "mean" in last_word or "beta" in last_word:
        return 0.0, 0.1
    # Scales, and statistics that may have to be positive.
    if tensor.dim() <= 1 or not isinstance(tensor, torch.nn.Parameter):
        return 0.8, 0.2
    return kernel_range(tensor[0].numel()) if last_word.endswith("weight") else (0.0, 0.2)


def keeping_no_activations() -> torch.autograd.graph.saved_tensors_hooks:
    """For a pass that needs autograd on, but is never followed by a backward one."""
    return torch.autograd.graph.saved_tensors_hooks(release_freed, lambda _: torch.empty(0))


class Logits(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, form: CallForm) -> None:
        super().__init__()
        self.network = network
        self.form = form

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = self.form.call(self.network, images)
        if not isinstance(output, torch.Tensor):
            raise TypeError(f"it returns {type(output).__name__}, and not a tensor of logits")
        return output


class WeightsAsInputs(torch.nn.Module):
    """For the older exporter, which makes several copies of whatever it takes for weights.

    The tracer knows a tensor by its identity, so it sees the module use these inputs.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, False
        named = [(name, it) for name, it in module.state_dict(keep_vars=True).items() if isinstance(it, torch.Tensor)]
        first_names = {id(tensor): name for name, tensor in reversed(named)}
        self.tensors = {name: tensor for name, tensor in named if first_names[id(tensor)] == name}

    def state_dict(self, *_arguments: Any, **_keywords: Any) -> Any:
        return {}

    def forward(self, images: torch.Tensor, *_weights: torch.Tensor) -> Any:
        return self.module(images)


class TorchNetwork:
    pixel_range = (0.0, 2.0)
    channels = 3

    def __init__(self, module: torch.nn.Module, device: str, form: CallForm = USUAL_FORM) -> None:
        self.device = device
        self.module = Logits(unwrapped(module), form).to(device).float().eval()
        self.slots: list[Slot] = []
        self.tensors: list[torch.Tensor] = []
        self.facts = Facts(unbound=[plain_name(name) for name, _ in self.module.network.named_buffers()])
        self.slot_of: dict[int, Slot] = {}
        for name, tensor in self.module.network.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor):
                self.add(plain_name(name), tensor)
        first_layer = next((layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d)), None)
        self.takes_grey = first_layer is not None and first_layer.in_channels == 1 and not self.runs_on_colour()

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if id(tensor) in self.slot_of:
            self.slot_of[id(tensor)].names.append(name)
        elif tensor.is_floating_point() and tensor.numel() > 0:
            noise_start = getattr(tensor, "noise_start", None)
            self.slot_of[id(tensor)] = Slot([name], list(tensor.shape), usual_range(name, tensor), noise_start)
            self.slots.append(self.slot_of[id(tensor)])
            self.tensors.append(tensor)
        else:
            self.facts.unbound.append(name)
            is_counter = tensor.numel() == 1 and COUNTER.search(name.rpartition(".")[2])
            if tensor.numel() > 0 and tensor.is_contiguous() and not is_counter:
                content = tensor.cpu().numpy().tobytes()
                self.facts.integers.append((name, len(content), zlib.crc32(content)))

    def runs_on_colour(self) -> bool:
        """Whether a network whose first convolution takes one channel makes the image grey itself."""
        try:
            with torch.no_grad():
                self.module(torch.zeros(2, 3, 64, 64, device=self.device))
        except Exception:
            return False
        return True

    def load(self, values: Values) -> None:
        start = 0
        with torch.no_grad():
            for tensor in map(torch.atleast_1d, self.tensors):
                for rows in tensor.split(max(VALUES_AT_ONCE // tensor[0].numel(), 1)):
                    rows.copy_(torch.from_numpy(values[start : start + rows.numel()]).view_as(rows))
                    start += rows.numel()
        # Some networks cache what they derive from their weights until they are trained again.
        self.module.train().eval()

    def arrange(self, pixels: Floats) -> Floats:
        is_made_grey = self.takes_grey and pixels.shape[-1] == 3
        return np.ascontiguousarray((in_grey(pixels) if is_made_grey else pixels).transpose(0, 3, 1, 2))

    def output(self, pixels: Floats) -> torch.Tensor:
        logits: torch.Tensor = self.module(torch.from_numpy(self.arrange(pixels)).to(self.device))
        return logits

    def run(self, pixels: Floats) -> Floats:
        with torch.no_grad():
            return self.output(pixels).float().cpu().numpy()

    def ending(self, pixels: Floats) -> str:
        with keeping_no_activations():
            step = self.output(pixels).grad_fn
        while step is not None and step.name().startswith(("View", "Squeeze", "Select", "Slice", "Reshape", "Unsq")):
            step = step.next_functions[0][0]
        name = step.name() if step is not None else ""
        return next((ending for start, ending in ENDINGS.items() if name.startswith(start)), "other")

    def calibrate(self, pixels: Floats) -> None:
        def fit(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
            variance = max(float(inputs[0].square().mean()), 1e-12)
            self.slot_of[id(layer.running_var)].usual_range = (variance, variance / 4)
            layer.running_var.fill_(variance)

        layers = [layer for layer in self.module.modules() if isinstance(layer, _BatchNorm)]
        hooks = [layer.register_forward_pre_hook(fit) for layer in layers if id(layer.running_var) in self.slot_of]
        try:
            if hooks:
                self.run(pixels)
        finally:
            for hook in hooks:
                hook.remove()

    def as_module(self) -> torch.nn.Module:
        return self.module
