"""A live model without its weights, or a data set, in a form that another process can load without the user's script.

The user's classes and functions go in whole, with just the globals that they name. A library's are only named. What
belongs to the training, such as its optimiser, loggers and open files, is left out. The watcher runs in a Python that
may have nothing but PyTorch, so no library can do this.
"""

import copyreg
import dataclasses
import enum
import functools
import io
import marshal
import os
import pickle
import re
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from . import unpickling as loaded
from .call_form import CallForm
from .guard import is_users_file
from .torch_network import COUNTER

MAX_MODEL_BYTES = 64 << 20
MAX_DATA_BYTES = 256 << 20
PROTOCOL = 5
# By the names of their classes. Some open files or connections when they are unpickled.
OF_THE_TRAINING = re.compile(
    r"\w*(Trainer|Learner|Accelerator|Fabric|Writer|Logger|Optimizer|Scheduler|Loader)|Run|tqdm"
)
DATA = re.compile(r"\w*(Dataset|DataModule|DataFrame)")
TRACKERS = {"wandb", "clearml", "mlflow", "comet_ml", "neptune"}
# Beside a model, anything larger is taken for the script's data.
MOST_VALUES, MOST_ENTRIES = 1 << 22, 100_000
# Python makes these with the class.
MADE_WITH_CLASS = {"__dict__", "__weakref__", "__slots__", "__annotations__", "__annotate_func__", "_abc_impl"}
MADE_WITH_CLASS |= {"__orig_bases__", "__parameters__", "__slotnames__", "_backward_cls", "__annotations_cache__"}
SENTINELS = ("MISSING", "_FIELD", "_FIELD_CLASSVAR", "_FIELD_INITVAR", "_HAS_DEFAULT_FACTORY")


class Limited(io.BytesIO):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def ensure_room(self, count: int) -> None:
        if self.tell() + count > self.limit:
            raise ValueError(f"it takes more than {self.limit >> 20} MB")

    def write(self, content: Any) -> int:
        self.ensure_room(memoryview(content).nbytes)
        return super().write(content)


class Reduced:
    """Is pickled as a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.call = function, arguments


def is_library(module_name: Any) -> bool:
    module = sys.modules.get(module_name)
    if module is None or module_name in ("__main__", "__mp_main__"):
        return False
    is_ours = module_name.partition(".")[0] == __name__.partition(".")[0]
    folder = next(iter(vars(module).get("__path__", ())), None)
    return is_ours or not is_users_file(vars(module).get("__file__") or (f"{folder}/__init__.py" if folder else ""))


def can_be_named(value: Any) -> bool:
    if not is_library(value.__module__):
        return False
    found: Any = sys.modules[value.__module__]
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def uncompiled(value: Any) -> Any:
    while "_torchdynamo_orig_callable" in getattr(value, "__dict__", ()):
        value = value._torchdynamo_orig_callable
    return value


class Pickler(pickle.Pickler):
    def __init__(self, file: Limited, model: torch.nn.Module | None) -> None:
        super().__init__(file, PROTOCOL)
        self.file = file
        self.keeps_data = model is None
        state = model.state_dict(keep_vars=True) if model is not None else {}
        # What each checkpoint gives, or what no logit depends on.
        self.blank = {
            id(tensor)
            for name, tensor in state.items()
            if isinstance(tensor, torch.Tensor)
            and (tensor.is_floating_point() or (tensor.numel() == 1 and COUNTER.search(name.rpartition(".")[2])))
        }
        self.buffers = {id(buffer) for buffer in model.buffers()} if model is not None else set()
        self.namespaces: dict[int, dict[str, Any]] = {}
        self.sentinels = {id(getattr(dataclasses, name, None)): name for name in SENTINELS}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Reduced):
            return value.call
        if isinstance(value, type):
            return NotImplemented if can_be_named(value) or value.__module__ == "builtins" else self.of_class(value)
        if isinstance(value, types.FunctionType):
            return NotImplemented if can_be_named(value) else self.of_function(value)
        if isinstance(value, torch.Tensor):
            return self.of_tensor(value)
        if isinstance(value, torch.nn.Module):
            return self.of_layer(value)
        return self.of_built_in(value) or self.of_object(value)

    def kept(self, value: Any) -> Any:
        """The pickler does not ask about plain containers."""
        is_data = isinstance(value, list | tuple | dict | set) and len(value) > MOST_ENTRIES and not self.keeps_data
        return Reduced(loaded.Absent, f"a long {type(value).__name__}") if is_data else uncompiled(value)

    def of_built_in(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return (loaded.library if is_library(value.__name__) else loaded.new_module), (value.__name__,)
        if isinstance(value, types.MethodType):
            return loaded.new_method, (uncompiled(value.__func__), value.__self__)
        if isinstance(value, types.CellType):
            try:
                return loaded.new_cell, (), [self.kept(value.cell_contents)], None, None, loaded.fill_cell
            except ValueError:
                return loaded.new_cell, ()
        if isinstance(value, staticmethod | classmethod):
            return type(value), (uncompiled(value.__func__),)
        if isinstance(value, functools.cached_property):
            return property, (value.func,)
        if isinstance(value, property):
            return property, (value.fget, value.fset, value.fdel)
        if isinstance(value, types.MappingProxyType):
            return loaded.new_mapping_proxy, (dict(value),)
        if type(value) is weakref.ref and isinstance(value(), torch.Tensor | torch.nn.Module):
            return weakref.ref, (value(),)
        if isinstance(value, torch.device) and not self.keeps_data:
            return loaded.device, ()
        if type(value).__name__ == "_lru_cache_wrapper" and not can_be_named(value):
            return functools.partial, (value.__wrapped__,)
        if id(value) in self.sentinels:
            return getattr, (dataclasses, self.sentinels[id(value)])
        return None

    def of_object(self, value: Any) -> Any:
        absent = loaded.Absent, (f"a {type(value).__name__}",)
        names = [kind.__name__ for kind in type(value).__mro__]
        is_data = any(map(DATA.fullmatch, names)) or ("ndarray" in names and value.size > MOST_VALUES)
        if any(map(OF_THE_TRAINING.fullmatch, names)) or (is_data and not self.keeps_data):
            return absent
        try:
            reduce: Any = copyreg.dispatch_table.get(type(value))
            reduction = reduce(value) if reduce else value.__reduce_ex__(PROTOCOL)
        except Exception:
            return absent
        is_unnameable = isinstance(reduction, str) and not is_library(getattr(value, "__module__", None) or "builtins")
        return absent if is_unnameable else reduction

    def of_tensor(self, tensor: torch.Tensor) -> Any:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if tensor.layout != torch.strided or tensor.is_quantized:
            return NotImplemented
        if is_parameter and type(tensor) is not torch.nn.Parameter:
            raise TypeError(f"it has weights of the class {type(tensor).__name__}")
        if id(tensor) in self.blank:
            return loaded.new_tensor, (tuple(tensor.shape), tensor.dtype, None, is_parameter)
        is_data = tensor.numel() > MOST_VALUES and id(tensor) not in self.buffers and not self.keeps_data
        if is_data or tensor.grad_fn is not None:
            return loaded.Absent, ("a tensor of the training's",)
        self.file.ensure_room(tensor.numel() * tensor.element_size())
        values = tensor.detach().as_subclass(torch.Tensor).cpu().contiguous().flatten().view(torch.uint8)
        return loaded.new_tensor, (tuple(tensor.shape), tensor.dtype, values.numpy().tobytes(), is_parameter)

    def of_layer(self, layer: torch.nn.Module) -> Any:
        if "_orig_mod" in layer._modules:
            return next, (Reduced(iter, [layer._modules["_orig_mod"]]),)
        if isinstance(layer, torch.jit.ScriptModule):
            return loaded.Absent, ("a TorchScript module",)
        state = dict(vars(layer))
        state.pop("_compiled_call_impl", None)
        # Accelerate wraps `forward` in its mixed precision.
        if "_original_forward" in state:
            state["forward"] = state.pop("_original_forward")
        for name, hooks in state.items():
            if name.startswith(("_backward_", "_state_dict_", "_load_state_dict_")) and name.endswith("hooks"):
                state[name] = type(hooks)()
            elif name in ("_forward_hooks", "_forward_pre_hooks"):
                library = {key: str(getattr(hook, "__module__", "")).partition(".")[0] for key, hook in hooks.items()}
                state[name] = type(hooks)((key, hook) for key, hook in hooks.items() if library[key] not in TRACKERS)
        state = {name: self.kept(part) for name, part in state.items()}
        return loaded.new_object, (type(layer),), state, None, None, loaded.set_attributes

    def of_class(self, kind: type) -> Any:
        members = vars(kind)
        if issubclass(kind, enum.Enum):
            base = enum.IntEnum if issubclass(kind, int) else enum.Enum
            return loaded.new_enum, (base, kind.__name__, {member.name: member.value for member in kind})
        if "_fields" in members and issubclass(kind, tuple):
            defaults = tuple(members["_field_defaults"].values())
            return loaded.new_named_tuple, (kind.__name__, members["_fields"], defaults)
        namespace = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
        namespace |= {"__slots__": members["__slots__"]} if "__slots__" in members else {}
        attributes = {
            name: self.kept(value)
            for name, value in members.items()
            if name not in MADE_WITH_CLASS and not isinstance(value, types.MemberDescriptorType)
        }
        # `Generic` itself cannot be a base without its arguments.
        bases = tuple(base for base in kind.__bases__ if base.__module__ != "typing")
        metaclass = type(kind) if type(kind).__module__ != "typing" else type
        return loaded.new_class, (kind.__name__, bases, metaclass, namespace), attributes, None, None, loaded.fill_class

    def of_function(self, function: types.FunctionType) -> Any:
        names = list(dict.fromkeys(names_in(function.__code__)))
        home = function.__globals__.get("__name__")
        namespace: Any = Reduced(loaded.library_globals, home)
        own_globals: dict[str, Any] = {}
        if not (is_library(home) and vars(sys.modules[str(home)]) is function.__globals__):
            namespace = self.namespaces.setdefault(id(function.__globals__), {"__name__": home})
            own_globals = self.named(function.__globals__, names)
        modules = [value for value in own_globals.values() if isinstance(value, types.ModuleType)]
        contents = []
        for module in modules:
            inner = self.named(vars(module), names)
            inner_modules = {name: it for name, it in inner.items() if isinstance(it, types.ModuleType)}
            modules += [it for it in inner_modules.values() if all(it is not other for other in modules)]
            # A library's package has a submodule only once that has been imported.
            contents.append((module, inner_modules if is_library(module.__name__) else inner))
        attributes = {key: getattr(function, key) for key in ("__name__", "__defaults__", "__kwdefaults__")}
        attributes |= {name: self.kept(value) for name, value in vars(function).items()}
        state = {"globals": own_globals, "modules": contents, "attributes": attributes}
        # The later versions of the format depend on reference counts, so equal code would differ.
        arguments = marshal.dumps(function.__code__, 2), namespace, function.__closure__
        return loaded.new_function, arguments, state, None, None, loaded.fill_function

    def named(self, namespace: dict[str, Any], names: list[str]) -> dict[str, Any]:
        return {name: self.kept(namespace[name]) for name in names if name in namespace and not name.startswith("__")}


def dump(value: Any, limit: int, model: torch.nn.Module | None) -> memoryview:
    file = Limited(limit)
    paths = [os.path.abspath(path) for path in sys.path if is_users_file(os.path.join(os.path.abspath(path), ".py"))]
    header = {"format_version": loaded.FORMAT_VERSION, "python": sys.implementation.cache_tag, "paths": paths}
    pickle.dump(header, file, PROTOCOL)
    Pickler(file, model).dump(value)
    return file.getbuffer()


def of_model(model: torch.nn.Module, form: CallForm) -> memoryview:
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("it is a TorchScript module")
    return dump((model, form), MAX_MODEL_BYTES, model)


def of_data(data: Any) -> memoryview:
    return dump(data, MAX_DATA_BYTES, None)
