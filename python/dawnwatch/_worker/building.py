"""Building the network that a recipe names. Only a recipe of the kind `code` runs anything of the user's."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .network import Network, marked_slot, markers

Shapes = dict[str, list[int]]

# No layer is likely to have this width for any other reason.
PROBE_CLASSES = 1013
# These would have timm read or download a file.
TIMM_FILE_OPTIONS = ("pretrained", "checkpoint_path", "cache_dir")
# Without `crop_mode`, because timm's train.py validates on the centre whatever that says.
TIMM_DEFAULT_KEYS = ("input_size", "crop_pct", "interpolation", "mean", "std")
# torchvision has these scale their input again if they began from its published weights.
RESCALING_NETWORKS = ("googlenet", "inception_v3")


def with_checkpoints_classes(create: Callable[[int], Any], shapes: Shapes) -> Any:
    """Builds the network once to see which tensor has a row for each class."""
    probe = create(PROBE_CLASSES).state_dict()
    for name in (name for name, tensor in probe.items() if tensor.shape[:1] == (PROBE_CLASSES,)):
        for stored, shape in shapes.items():
            if f".{stored}".endswith(f".{name}") and shape:
                return create(shape[0])
    return create(1000)


def as_torch_network(module: Any, device: str, threads: int) -> Network:
    from . import torch_network

    torch_network.set_up(threads)
    return torch_network.TorchNetwork(module, torch_network.choose_device(device))


def as_keras_network(model: Any, device: str, threads: int) -> Network:
    import keras

    from .keras_network import KerasNetwork

    if keras.backend.backend() == "torch":
        from . import torch_network

        torch_network.set_up(threads)
        device = torch_network.choose_device(device)
    return KerasNetwork(model, device)


def without_files(timm_options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in timm_options.items() if not key.startswith(TIMM_FILE_OPTIONS)}


def build_timm(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    import timm

    options = without_files(recipe["options"])
    module = with_checkpoints_classes(
        lambda classes: timm.create_model(recipe["name"], **options | {"num_classes": classes}), shapes
    )
    network = as_torch_network(module, device, threads)
    defaults = {key: module.pretrained_cfg.get(key) for key in TIMM_DEFAULT_KEYS}
    if options.get("in_chans") == 1:
        defaults |= {key: sum(defaults[key]) / len(defaults[key]) for key in ("mean", "std")}
    network.facts.timm_defaults = defaults
    if module.pretrained_cfg.get("fixed_input_size") and "img_size" not in options:
        network.facts.image_size = tuple(defaults["input_size"][-2:])
    return network


def build_torchvision(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    from torchvision.models import get_model

    options = {}
    if recipe["name"].lower() in RESCALING_NETWORKS:
        if recipe["is_fine_tuned"] is None:
            raise ValueError(
                "its weights do not show whether it has transform_input. Give --network FILE.py:FUNCTION, with a "
                "function that builds it as your training does"
            )
        has_side_heads = any("aux" in name.lower() for name in shapes)
        options = {"transform_input": recipe["is_fine_tuned"], "aux_logits": has_side_heads, "init_weights": False}
    module = with_checkpoints_classes(lambda classes: get_model(recipe["name"], num_classes=classes, **options), shapes)
    return as_torch_network(module, device, threads)


def build_hugging_face(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    import transformers
    from safetensors import safe_open

    # The keys with an underscore can name kernels to download.
    settings = {key: value for key, value in recipe["config"].items() if not key.startswith(("_", "attn_impl"))}
    # transformers gives these two to timm, where a name with a colon is fetched from elsewhere.
    is_fetched = ":" in str(settings.get("architecture"))
    if isinstance(settings.get("model_args"), dict):
        settings["model_args"] = without_files(settings["model_args"])
    if settings["model_type"] not in transformers.CONFIG_MAPPING or "auto_map" in settings or is_fetched:
        raise ValueError(
            "it needs code that transformers does not have, and code that a checkpoint names is never run. Give "
            "--network FILE.py:FUNCTION, with a function that returns the model"
        )
    config = transformers.AutoConfig.for_model(**settings)
    module = transformers.AutoModelForImageClassification.from_config(
        config, trust_remote_code=False, attn_implementation="eager"
    )
    network = as_torch_network(module, device, threads)
    # transformers saves some tensors under other names than the module has for them.
    network.load(markers(network.slots))
    with tempfile.TemporaryDirectory() as folder:
        module.save_pretrained(folder)
        for path in Path(folder).glob("*.safetensors"):
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    slot = marked_slot(network.slots, file.get_tensor(name))
                    if slot and name not in slot.names:
                        slot.names.insert(0, name)
    return network


def build_keras(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    # Keras's own layers compute the same on any backend, and only this one can be described.
    if importlib.util.find_spec("torch"):
        os.environ["KERAS_BACKEND"] = "torch"
    from . import keras_network

    return as_keras_network(keras_network.from_config(recipe["config"]), device, threads)


def build_from_code(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    path = Path(recipe["file"]).resolve()
    # As when it is run as a script, but under a name that leaves its main part out.
    sys.path[:0] = [str(path.parent), os.getcwd()]
    sys.argv = [str(path)]
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None:
        raise ValueError(f"{path} is not a Python file")
    source = sys.modules.setdefault(path.stem, importlib.util.module_from_spec(spec))
    if getattr(source, "__file__", None) != str(path):
        source = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(source)
    if not callable(getattr(source, recipe["function"], None)):
        raise ValueError(f"{path} has no function or class called {recipe['function']}")
    model = getattr(source, recipe["function"])()
    if "keras" in sys.modules and isinstance(model, sys.modules["keras"].Model):
        return as_keras_network(model, device, threads)
    if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        raise TypeError(
            f"{recipe['function']}() returns {type(model).__name__}, not a torch.nn.Module or a keras.Model"
        )
    return as_torch_network(model, device, threads)


BUILDERS = {
    "timm": build_timm,
    "torchvision": build_torchvision,
    "hugging_face": build_hugging_face,
    "keras": build_keras,
    "code": build_from_code,
}


def build(recipe: dict[str, Any], shapes: Shapes, device: str, threads: int) -> Network:
    """`shapes` are those of a checkpoint's tensors."""
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["KERAS_TORCH_DEVICE"] = "cpu"
    return BUILDERS[recipe["kind"]](recipe, shapes, device, threads)
