"""Seeing the script's calls of modules, and its operations on tensors.

This is on only while a loader's batches may be for validation, and never inside a model. So a training step, and a
model's own code, run in a PyTorch that is as it was.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

MOST_ROOTS = 8


class Listener(Protocol):
    def on_call(self, run: Callable[..., Any], module: torch.nn.Module, arguments: Any, keywords: Any) -> Any: ...

    def on_operation(self, function: Any, arguments: Any, keywords: Any, result: Any) -> None: ...

    def on_compiled_function(self) -> bool:
        """Whether it is to run uncompiled."""


def keep_from_compiler(function: Any) -> None:
    """`torch.compile` would otherwise trace it, and all that it calls, wherever its caller is compiled."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)


class Mode(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener
        self.is_on = False
        # PyTorch takes a mode off its stack for the time of a call, and then puts it back.
        self.is_running = False

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        self.is_running = True
        try:
            result = function(*args, **kwargs)
            if self.is_on:
                self.listener.on_operation(function, args, kwargs, result)
        finally:
            self.is_running = False
        return result

    def place(self, is_wanted: bool) -> None:
        """Below the script's own modes, which each take the top one off as they end."""
        stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        others = [mode for mode in reversed(stack) if mode is not self]
        if is_wanted:
            others.insert(sum(isinstance(mode, DeviceContext) for mode in others[:1]), self)
        for mode in others:
            torch._C._push_on_torch_function_stack(mode)


class Interception:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.mode = Mode(listener)
        # The one whose stack has the mode.
        self.thread: int | None = None
        # The modules that `eval` was called on. A script may call their `forward` itself.
        self.roots: list[weakref.ref[torch.nn.Module]] = []
        # The owner, the name, the original and the replacement.
        self.patches: list[tuple[Any, str, Any, Any]] = []

    def add_root(self, module: torch.nn.Module) -> None:
        others = [root for root in self.roots if root() is not None and root() is not module]
        self.roots = [*others[1 - MOST_ROOTS :], weakref.ref(module)]

    def living_roots(self) -> list[torch.nn.Module]:
        return [module for root in self.roots if (module := root()) is not None]

    def is_here(self) -> bool:
        return self.thread == threading.get_ident()

    def around_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def intercepted(module: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not self.is_here() or self.mode.is_running:
                return original(module, *arguments, **keywords)
            return self.listener.on_call(original, module, arguments, keywords)

        return intercepted

    def around_compiler(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def choose_callback(callback: Any) -> Any:
            is_compiled = callback is not None and self.is_here() and not self.mode.is_running
            return None if is_compiled and self.listener.on_compiled_function() else original(callback)

        return choose_callback

    def patch(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        original = vars(owner).get(name)
        if callable(original) and not any(it[:2] == (owner, name) for it in self.patches):
            self.patches.append((owner, name, original, wrap(original)))
            setattr(owner, name, self.patches[-1][-1])

    def unpatch(self, only: str | None = None) -> None:
        for patch in [patch for patch in self.patches if only in (None, patch[1])]:
            owner, name, original, replacement = patch
            self.patches.remove(patch)
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)

    def turn_on(self) -> None:
        if self.mode.is_running or (self.thread is not None and not self.is_here()):
            return
        self.patch(torch.nn.Module, "__call__", self.around_call)
        for root in self.living_roots():
            kind = next(kind for kind in type(root).__mro__ if "forward" in vars(kind))
            if kind is not torch.nn.Module and isinstance(vars(kind)["forward"], type(keep_from_compiler)):
                self.patch(kind, "forward", self.around_call)
        if compiler := sys.modules.get("torch._dynamo.eval_frame"):
            self.patch(compiler, "_callback_from_stance", self.around_compiler)
        self.mode.place(is_wanted=True)
        self.mode.is_on, self.thread = True, threading.get_ident()

    def turn_off(self) -> None:
        if self.thread is None:
            return
        self.mode.is_on = False
        if self.mode.is_running or not self.is_here():
            # The mode cannot be taken off now. The next call of a module does that.
            self.unpatch("forward")
            return
        self.unpatch()
        self.mode.place(is_wanted=False)
        self.thread = None
