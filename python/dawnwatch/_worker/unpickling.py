"""Loading what `pickling` has made. Stored pickles name these functions, so they keep their names and arguments."""

import builtins
import collections
import importlib
import marshal
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import torch

FORMAT_VERSION = 1
_device = torch.device("cpu")


class Absent:
    """In the place of what was left out. Only a use of it fails."""

    def __init__(self, what: str) -> None:
        self.__what = what

    def __getattr__(self, name: str) -> Any:
        what = vars(self).get("_Absent__what")
        raise AttributeError(f"it uses {what}, which was not kept with the model; give --network FILE.py:FUNCTION")

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self.used

    __getitem__ = __iter__ = __call__


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return Absent(f"the module {name}")


def library_globals(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(name))


def new_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


def new_object(kind: type) -> Any:
    return object.__new__(kind)


def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def new_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: list[Any]) -> None:
    (cell.cell_contents,) = contents


def new_function(code: bytes, namespace: dict[str, Any], cells: tuple[types.CellType, ...] | None) -> Any:
    # PyTorch's C code imports through its caller's.
    namespace.setdefault("__builtins__", builtins)
    return types.FunctionType(marshal.loads(code), namespace, None, None, cells)


def fill_function(function: Any, state: dict[str, Any]) -> None:
    function.__globals__.update(state["globals"])
    for module, attributes in state["modules"]:
        set_attributes(module, attributes)
    for name, value in state["attributes"].items():
        setattr(function, name, value)


def new_method(function: Any, owner: Any) -> types.MethodType:
    return types.MethodType(function, owner)


def new_mapping_proxy(entries: dict[Any, Any]) -> Any:
    return types.MappingProxyType(entries)


def new_class(name: str, bases: tuple[type, ...], metaclass: type, namespace: dict[str, Any]) -> type:
    return types.new_class(name, bases, {"metaclass": metaclass}, lambda empty: empty.update(namespace))


def fill_class(kind: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(kind, name, value)


def new_named_tuple(name: str, fields: tuple[str, ...], defaults: tuple[Any, ...]) -> type:
    return collections.namedtuple(name, fields, defaults=defaults)


def new_enum(base: Any, name: str, members: dict[str, Any]) -> Any:
    return base(name, members)


def device() -> torch.device:
    """Where the model is scored, in the place of wherever it was trained."""
    return _device


def new_tensor(shape: tuple[int, ...], dtype: torch.dtype, content: bytes | None, is_parameter: bool) -> torch.Tensor:
    if content:
        tensor = torch.frombuffer(bytearray(content), dtype=dtype).reshape(shape).to(_device)
    else:
        tensor = torch.zeros(shape, dtype=dtype, device=_device)
    return torch.nn.Parameter(tensor, tensor.is_floating_point()) if is_parameter else tensor


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package, _, own_module = module.rpartition(".")
        # This package has another name in each place where it runs.
        is_own = package.startswith("dawnwatch") and package.endswith("_worker")
        return super().find_class(f"{__package__}.{own_module}" if is_own else module, name)


def load(path: Path, device_name: str = "cpu") -> Any:
    global _device
    _device = torch.device(device_name)
    with path.open("rb") as file:
        header = pickle.load(file)
        if header["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} has a later format version; upgrade dawnwatch")
        if header["python"] != sys.implementation.cache_tag:
            raise ValueError(f"it was trained with {header['python']}; give --python that version, or --network")
        # For what its functions import when they run.
        sys.path.extend(folder for folder in header["paths"] if folder not in sys.path)
        return Unpickler(file).load()
