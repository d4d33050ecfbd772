"""Building the network that a recipe names. Only the kinds `code` and `pickled` run anything of the user's."""

import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any

from .classes import Shapes, stored_shape, with_checkpoints_classes
from .network import Network

# These would have timm read or download a file, or put the network on the trainer's device.
TIMM_LOADING_OPTIONS = ("pretrained", "checkpoint_path", "cache_dir", "device")
# Without `crop_mode`, because timm's train.py validates on the centre whatever that says.
TIMM_DEFAULT_KEYS = ("input_size", "crop_pct", "interpolation", "mean", "std")
# torchvision has these scale their input again if they began from its published weights.
RESCALING_NETWORKS = ("googlenet", "inception_v3")


def as_torch_network(module: Any, device: str, threads: int, *form: Any) -> Network:
    from . import quantized_network, torch_network

    torch_network.set_up(threads)
    kind = quantized_network.QuantizedNetwork if quantized_network.quantizers(module) else torch_network.TorchNetwork
    return kind(module, torch_network.choose_device(device), *form)


def as_keras_network(model: Any, device: str, threads: int) -> Network:
    import keras

    from .keras_network import KerasNetwork

    if keras.backend.backend() == "torch":
        from . import torch_network

        torch_network.set_up(threads)
        device = torch_network.choose_device(device)
    return KerasNetwork(model, device)


def without_loading(timm_options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in timm_options.items() if key not in TIMM_LOADING_OPTIONS}


def fits(module: Any, shapes: Shapes, input_shape: list[int]) -> bool:
    """Whether it has the checkpoint's tensors, and takes such an input."""
    import torch

    if any(
        stored_shape(name, shapes) not in (None, list(tensor.shape)) for name, tensor in module.state_dict().items()
    ):
        return False
    try:
        with torch.no_grad():
            module.eval()(torch.zeros(input_shape))
    except Exception:
        return False
    return True


def build_timm(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    import timm

    def create(classes: int) -> Any:
        return timm.create_model(recipe["name"], **options | {"num_classes": classes})

    options = without_loading(recipe["options"])
    module = with_checkpoints_classes(create, shapes)
    has_default_size = module.pretrained_cfg.get("fixed_input_size") and "img_size" not in options
    size = recipe.get("trained_size")
    # Nothing but the network itself shows which version of train.py made it.
    if has_default_size and size and not fits(module, shapes, [1, options.get("in_chans", 3), *size]):
        options["img_size"] = tuple(size)
        module = with_checkpoints_classes(create, shapes)
    if further_splits := {found[1] for name in shapes if (found := re.search(r"\.aux_bn\.(\d+)\.", name))}:
        module = timm.layers.convert_splitbn_model(module, 1 + len(further_splits))
    network = as_torch_network(module, device, threads)
    defaults = {key: module.pretrained_cfg.get(key) for key in TIMM_DEFAULT_KEYS}
    if options.get("in_chans") == 1:
        defaults |= {key: sum(defaults[key]) / len(defaults[key]) for key in ("mean", "std")}
    network.facts.timm_defaults = defaults
    if has_default_size:
        network.facts.image_size = tuple(size or defaults["input_size"][-2:])
    return network


def torchvision_module(name: str, is_fine_tuned: bool | None, shapes: Shapes) -> Any:
    from torchvision.models import get_model

    options = {}
    if name.lower().removeprefix("quantized_") in RESCALING_NETWORKS:
        if is_fine_tuned is None:
            raise ValueError(
                "its weights do not show whether it has transform_input. Give --network FILE.py:FUNCTION, with a "
                "function that builds it as your training does"
            )
        has_side_heads = any("aux" in stored.lower() for stored in shapes)
        options = {"transform_input": is_fine_tuned, "aux_logits": has_side_heads, "init_weights": False}
    return with_checkpoints_classes(lambda classes: get_model(name, num_classes=classes, **options), shapes)


def build_torchvision(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    return as_torch_network(torchvision_module(recipe["name"], recipe["is_fine_tuned"], shapes), device, threads)


def build_fake_quantized(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    from torch.ao import quantization

    name = "quantized_" + recipe["name"].removeprefix("quantized_")
    module = torchvision_module(name, recipe["is_fine_tuned"], shapes)
    module.fuse_model(is_qat=True)
    module.qconfig = quantization.get_default_qat_qconfig(recipe["backend"])
    return as_torch_network(quantization.prepare_qat(module, inplace=True), device, threads)


def build_hugging_face(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    from . import hugging_face
    from .torch_network import choose_device

    config = recipe["config"]
    if isinstance(config.get("model_args"), dict):
        config = config | {"model_args": without_loading(config["model_args"])}
    if "adapter" not in recipe:
        module = hugging_face.create(config)
        return hugging_face.with_saved_names(as_torch_network(module, device, threads), module)
    adapter = hugging_face.adapter_config(recipe["adapter"])
    module = with_checkpoints_classes(lambda classes: hugging_face.create(config, classes), shapes, default=None)
    base = hugging_face.with_saved_names(as_torch_network(module, "cpu", threads), module)
    adapted = hugging_face.add_adapter(module, adapter)
    return hugging_face.with_adapter_names(
        hugging_face.AdaptedNetwork(module, choose_device(device)), adapted, base.slots
    )


def build_keras(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    # Keras's own layers compute the same on any backend, and only this one can be described.
    if importlib.util.find_spec("torch"):
        os.environ["KERAS_BACKEND"] = "torch"
    from . import keras_network

    return as_keras_network(keras_network.from_config(recipe["config"]), device, threads)


def build_from_code(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    from .user_code import load_model

    model = load_model(Path(recipe["file"]).resolve(), recipe["function"])
    if "keras" in sys.modules and isinstance(model, sys.modules["keras"].Model):
        return as_keras_network(model, device, threads)
    if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        raise TypeError(
            f"{recipe['function']}() returns {type(model).__name__}, not a torch.nn.Module or a keras.Model"
        )
    return as_torch_network(model, device, threads)


def build_pickled(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    from . import torch_network, unpickling

    module, form = unpickling.load(Path(recipe["file"]), torch_network.choose_device(device))
    return as_torch_network(module, device, threads, form)


BUILDERS = {
    "timm": build_timm,
    "torchvision": build_torchvision,
    "fake_quantized": build_fake_quantized,
    "hugging_face": build_hugging_face,
    "adapted": build_hugging_face,
    "keras": build_keras,
    "code": build_from_code,
    "pickled": build_pickled,
}


def build(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    """`shapes` are those of a checkpoint's tensors."""
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["KERAS_TORCH_DEVICE"] = "cpu"
    return BUILDERS[recipe["kind"]](recipe, shapes, device, threads)
