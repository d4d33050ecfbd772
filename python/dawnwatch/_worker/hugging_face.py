"""Models of transformers, peft's adapters on them, and the names under which each library saves their tensors."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from safetensors import safe_open

from .network import Floats, Network, Slot, marked_slot, markers
from .torch_network import TorchNetwork

# The kinds of adapter whose whole state is saved.
ADAPTER_KINDS = ("LORA", "LOHA", "LOKR", "IA3")
# Other ways of starting an adapter, such as PiSSA, change the base model's weights, which are not saved.
PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
# These have no part in what a trained adapter computes.
UNUSED_SETTINGS = {"auto_mapping", "base_model_name_or_path", "revision", "task_type", "init_lora_weights"}
# Besides the settings that end in `_config`, these import code or need more than the two sets of weights.
UNFOLLOWED_SETTINGS = {"layer_replication", "trainable_token_indices", "alora_invocation_tokens", "use_qalora"}
ADAPTER_REMEDY = "Save the model after merge_and_unload(), or score it with --eval_command"


def create(recorded: dict[str, Any], classes: int | None = None) -> Any:
    # The keys with an underscore can name kernels to download.
    settings = {key: value for key, value in recorded.items() if not key.startswith(("_", "attn_impl"))}
    # transformers gives this to timm, where a name with a colon is fetched from elsewhere.
    is_fetched = ":" in str(settings.get("architecture"))
    if settings["model_type"] not in transformers.CONFIG_MAPPING or "auto_map" in settings or is_fetched:
        raise ValueError(
            "it needs code that transformers does not have, and code that a checkpoint names is never run. Give "
            "--network FILE.py:FUNCTION, with a function that returns the model"
        )
    if settings["model_type"] == "timm_wrapper":
        classes = classes or settings.get("num_classes")
    if classes:
        labels = ("id2label", "label2id", "label_names", "num_classes")
        settings = {key: value for key, value in settings.items() if key not in labels} | {"num_labels": classes}
    return transformers.AutoModelForImageClassification.from_config(
        transformers.AutoConfig.for_model(**settings), trust_remote_code=False, attn_implementation="eager"
    )


def with_saved_names(network: Network, module: Any) -> Network:
    """transformers saves some tensors under other names than the module has for them."""
    network.load(markers(network.slots))
    with tempfile.TemporaryDirectory() as folder:
        module.save_pretrained(folder)
        for path in Path(folder).glob("*.safetensors"):
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    slot = marked_slot(network.slots, file.get_tensor(name))
                    if slot and name not in slot.names:
                        slot.names.insert(0, name)
    # A wrapper that was loaded from timm's files saves its tensors under timm's names again.
    if module.config.model_type == "timm_wrapper":
        for slot in network.slots:
            slot.names = list(dict.fromkeys(slot.names + [name.removeprefix("timm_model.") for name in slot.names]))
        network.facts.unbound += [name.removeprefix("timm_model.") for name in network.facts.unbound]
    return network


def adapter_config(recorded: dict[str, Any]) -> Any:
    import peft

    if recorded.get("peft_type") not in ADAPTER_KINDS:
        raise ValueError(f"an adapter of the type {recorded.get('peft_type')} is not supported. {ADAPTER_REMEDY}")
    if (start := recorded.get("init_lora_weights")) not in PLAIN_STARTS:
        raise ValueError(f"init_lora_weights={start} changes the base model, which is not saved. {ADAPTER_REMEDY}")
    settings = {key: value for key, value in recorded.items() if key not in UNUSED_SETTINGS | {"eva_config"}}
    for key, value in settings.items():
        if value and (key in UNFOLLOWED_SETTINGS or key.endswith("_config")):
            raise ValueError(f"an adapter with {key} is not supported. {ADAPTER_REMEDY}")
    return peft.PeftConfig.from_peft_type(**settings)


def add_adapter(module: Any, config: Any) -> Any:
    """Changes `module`, and returns peft's model around it."""
    import peft

    adapted = peft.get_peft_model(module, config)
    for layer in module.modules():
        if isinstance(layer, peft.utils.ModulesToSaveWrapper):
            # Otherwise a checkpoint would have to supply the unused original too.
            layer.original_module = layer.modules_to_save[adapted.active_adapter]
    return adapted


class AdaptedNetwork(TorchNetwork):
    # peft's model around it.
    adapted: Any


def merged(network: AdaptedNetwork, values: Floats) -> tuple[Network, dict[str, Any], Floats]:
    """The plain model that computes the same with these weights, its configuration, and its own weights."""
    network.load(values)
    module = network.adapted.merge_and_unload()
    plain = TorchNetwork(module, network.device)
    plain.channels = network.channels
    merged_values = np.concatenate([tensor.detach().numpy().ravel() for tensor in plain.tensors])
    config = json.loads(module.config.to_json_string()) | {"architectures": [type(module).__name__]}
    return with_saved_names(plain, module), config, merged_values


def with_adapter_names(network: AdaptedNetwork, adapted: Any, base: list[Slot]) -> Network:
    """Names each slot as the adapter's file does, or else as the base model's does."""
    import peft

    network.adapted = adapted
    network.load(markers(network.slots))
    saved: dict[int, list[str]] = {}
    for name, tensor in peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).items():
        network.facts.unbound.append(name)
        if slot := marked_slot(network.slots, tensor.cpu().numpy()):
            saved.setdefault(id(slot), []).append(name)
    in_base = {name: slot.names for slot in base for name in slot.names}
    for slot in network.slots:
        if ".lora_B." in slot.names[0]:
            # With a large alpha, an update as large as the weights would drown the probe in rounding errors.
            slot.usual_range = (0.0, slot.usual_range[1] / 8)
        if id(slot) in saved:
            # With `bias="all"`, the bias of an unused original is saved too.
            slot.names = [name for name in saved[id(slot)] if ".original_module." not in name]
        elif names := in_base.get(slot.names[0].replace(".base_layer.", ".")):
            # A base model that has no head lacks the prefix.
            bare = (name.removeprefix(f"{adapted.get_base_model().base_model_prefix}.") for name in names)
            slot.names = names + [name for name in bare if name not in in_base]
    return network
