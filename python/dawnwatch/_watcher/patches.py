"""The functions of PyTorch's that stay wrapped. In a training step each costs a few microseconds."""

import atexit
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from .channel import ADDRESS
from .interception import keep_from_compiler
from .watcher import Watcher


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is given the original, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*arguments, **keywords)
        return wrapper(original, *arguments, **keywords)

    keep_from_compiler(wrapped)
    setattr(owner, name, wrapped)


class Patches:
    def __init__(self, address: str) -> None:
        self.make_watcher = functools.partial(Watcher, address, torch.save)
        self.watcher = self.make_watcher()
        # Checkpointing runs backward passes inside one, on another thread if there is a GPU.
        self.in_backward = threading.Lock()

    def begin(
        self, original: Callable[..., None], iterator: Any, loader: Any, *arguments: Any, **keywords: Any
    ) -> None:
        original(iterator, loader, *arguments, **keywords)
        self.watcher.on_iterator(iterator, loader)

    def next_indices(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        indices = original(iterator)
        self.watcher.on_indices(iterator, indices)
        return indices

    def draw(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        return self.watcher.on_draw(iterator, original)

    def backward(self, original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        if not self.in_backward.acquire(blocking=False):
            return original(*arguments, **keywords)
        try:
            self.watcher.on_backward(arguments[0] if arguments else keywords.get("tensors"))
            return original(*arguments, **keywords)
        finally:
            self.in_backward.release()

    def eval(self, original: Callable[[Any], Any], module: torch.nn.Module) -> Any:
        self.watcher.interception.add_root(module)
        return original(module)

    def save(self, original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        self.watcher.on_save()
        self.watcher.run_unwatched(original, *arguments, **keywords)

    def after_fork(self) -> None:
        """The child may be a loader's worker, or may train by itself."""
        self.watcher.open = []
        self.watcher.interception.turn_off()
        self.watcher, self.in_backward = self.make_watcher(), threading.Lock()


def install() -> None:
    patches = Patches(os.environ[ADDRESS])
    wrap(_BaseDataLoaderIter, "__init__", patches.begin)
    wrap(_BaseDataLoaderIter, "_reset", patches.begin)
    wrap(_BaseDataLoaderIter, "_next_index", patches.next_indices)
    wrap(_BaseDataLoaderIter, "__next__", patches.draw)
    wrap(torch.autograd, "backward", patches.backward)
    wrap(torch.nn.Module, "eval", patches.eval)
    wrap(torch.serialization, "save", patches.save)
    torch.save = torch.serialization.save
    atexit.register(lambda: patches.watcher.on_exit())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=patches.after_fork)
