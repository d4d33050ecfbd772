"""The files that a `Run` writes in its model directory."""

import copy
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

FORMAT_VERSION = 1
DESCRIPTION = "eval.network"
RESUME = "train/resume.pt"


def publish(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """A reader sees the whole file or none of it, even after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def publish_bytes(path: Path, content: bytes) -> None:
    publish(path, lambda file: file.write(content))


def publish_json(path: Path, fields: dict[str, Any]) -> None:
    publish_bytes(path, json.dumps({"format_version": FORMAT_VERSION, **fields}).encode())


def write_start(model_dir: Path, began: float) -> None:
    publish_bytes(model_dir / "START", f"{began}\n".encode())
    # The evaluator takes a START whose own time differs for a copy.
    os.utime(model_dir / "START", (began, began))


def checkpoint(model_dir: Path, step: int) -> Path:
    return model_dir / f"model.ckpt-{step}.pt"


def steps(model_dir: Path) -> list[int]:
    found = (re.fullmatch(r"model\.ckpt-(\d+)\.pt", path.name) for path in model_dir.glob("model.ckpt-*"))
    return sorted(int(match[1]) for match in found if match)


def set_aside(model_dir: Path, old_steps: list[int]) -> Path:
    kept = model_dir / f"checkpoints.kept-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    while kept.exists():
        kept = kept.with_name(f"{kept.name}-again")
    kept.mkdir()
    for step in old_steps:
        checkpoint(model_dir, step).rename(checkpoint(kept, step))
    return kept


class Description:
    """The network as ONNX, which the evaluator binds each checkpoint's tensors to."""

    def __init__(self, model_dir: Path, model: Any) -> None:
        self.folder = model_dir / DESCRIPTION
        self.model = model
        self.id = str(time.time_ns())
        self.sizes: set[int] = set()

    def add_size(self, size: int) -> None:
        import torch

        from ._worker import describing
        from ._worker.torch_network import TorchNetwork

        if size in self.sizes:
            return
        # Nothing here may change the training: neither the weights nor the random numbers.
        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            try:
                network = TorchNetwork(copy.deepcopy(self.model), "cpu")
                try:
                    probe, graph = describing.describe(network, size, dynamo=False)
                except Exception:
                    probe, graph = describing.describe(network, size, dynamo=True)
            except Exception as error:
                raise ValueError(
                    f"the model cannot be written as ONNX at {size} pixels: {describing.in_one_line(error)}. Give "
                    'network="FILE.py:FUNCTION", with a function that builds it, and PyTorch itself will score it'
                ) from error
        publish_bytes(self.folder / f"graph-{self.id}-{size}px.onnx", graph)
        publish_json(self.folder / f"probe-{self.id}-{size}px.json", probe)
        if not self.sizes:
            header = {"id": self.id, "name": type(self.model).__name__, "named_by": "python"}
            publish_json(self.folder / "network.json", header | {"contents": describing.contents(network)})
            for path in self.folder.glob("*px.*"):
                if f"-{self.id}-" not in path.name:
                    path.unlink()
        self.sizes.add(size)
