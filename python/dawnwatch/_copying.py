"""A copy of a live model on the CPU, which can be run and changed without a trace in the training.

`copy.deepcopy` refuses tensors that a forward pass has left, locks and files. It also doubles the GPU's memory, and
leaves closures pointing at the original.
"""

import copy
import enum
import functools
import types
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

# Large, or known by their identity.
SHARED = (type, types.ModuleType, enum.Enum, torch.optim.Optimizer, Dataset, DataLoader)
SCALARS = (bool, int, float, str, bytes, type(None))


class Copier:
    def __init__(self, given: Mapping[int, Any]) -> None:
        # By the original's id, in the form that `copy.deepcopy` takes.
        self.copies: dict[int, Any] = dict(given)

    def copy(self, value: Any, copies_objects: bool = True) -> Any:
        """A module's helpers are copied, but the objects that those hold, such as a trainer's parts, are shared."""
        if isinstance(value, SCALARS + SHARED):
            return value
        if id(value) not in self.copies:
            if isinstance(value, torch.Tensor):
                self.copies[id(value)] = self.tensor(value)
            elif isinstance(value, torch.nn.Module):
                self.copies[id(value)] = self.module(value)
            elif isinstance(value, list | tuple | dict | set | deque):
                return self.container(value, copies_objects)
            elif isinstance(value, types.FunctionType | types.MethodType | functools.partial):
                return self.function(value, copies_objects)
            elif copies_objects and not hasattr(type(value), "__del__") and getattr(value, "__dict__", None):
                # One that is partly native cannot be made in this way.
                with suppress(TypeError):
                    if not getattr(type(value), "__slots__", ()):
                        self.attributes(value, copies_objects=False)
        return self.copies.get(id(value), value)

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            return copy.deepcopy(tensor)
        values = tensor.detach().to("cpu", copy=True)
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(values, tensor.requires_grad)
        return values

    def module(self, module: torch.nn.Module) -> Any:
        if "_orig_mod" in module._modules:
            return self.copy(module._modules["_orig_mod"])
        if isinstance(module, torch.jit.ScriptModule):
            return copy.deepcopy(module)
        new = self.attributes(module, copies_objects=True)
        vars(new).pop("_compiled_call_impl", None)
        # Accelerate wraps `forward` in its mixed precision.
        if "_original_forward" in vars(new):
            new.forward = new._original_forward
        return new

    def attributes(self, value: Any, copies_objects: bool) -> Any:
        new = self.copies[id(value)] = object.__new__(type(value))
        vars(new).update({name: self.copy(part, copies_objects) for name, part in list(vars(value).items())})
        return new

    def container(self, value: Any, copies_objects: bool) -> Any:
        if isinstance(value, tuple):
            parts = [self.copy(part, copies_objects) for part in value]
            if all(part is original for part, original in zip(parts, value, strict=True)):
                return value
            return value._make(parts) if hasattr(value, "_make") else tuple(parts)
        try:
            new = self.copies[id(value)] = copy.copy(value)
        except Exception:
            return value
        for key, part in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if not isinstance(value, set) and (copied := self.copy(part, copies_objects)) is not part:
                new[key] = copied
        return new

    def function(self, function: Any, copies_objects: bool) -> Any:
        if isinstance(function, types.MethodType):
            return types.MethodType(function.__func__, self.copy(function.__self__, copies_objects))
        if isinstance(function, functools.partial):
            inner, args, keywords = self.copy((function.func, function.args, function.keywords), copies_objects)
            return functools.partial(inner, *args, **keywords)
        if hasattr(function, "_torchdynamo_orig_callable"):
            return self.copy(function._torchdynamo_orig_callable, copies_objects)
        if not function.__closure__:
            return function
        cells = tuple(self.copies.setdefault(id(cell), types.CellType()) for cell in function.__closure__)
        new = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        new.__kwdefaults__ = function.__kwdefaults__
        self.copies[id(function)] = functools.update_wrapper(new, function)
        for cell, original in zip(cells, function.__closure__, strict=True):
            # A variable that has no value yet.
            with suppress(ValueError):
                cell.cell_contents = self.copy(original.cell_contents, copies_objects=False)
        return new


def copy_of(model: torch.nn.Module, stand_ins: Mapping[int, torch.Tensor]) -> torch.nn.Module:
    """`stand_ins` take the place of the tensors with those ids."""
    copied: torch.nn.Module = Copier(stand_ins).copy(model)
    return copied
