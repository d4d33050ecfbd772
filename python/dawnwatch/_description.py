"""A `Run`'s network as ONNX, which the evaluator binds each checkpoint's tensors to."""

import copy
import re
import time
from pathlib import Path
from typing import Any

from ._files import publish_bytes, publish_json
from ._sizes import Size

FOLDER = "eval.network"


class Description:
    def __init__(self, model_dir: Path, model: Any) -> None:
        self.folder = model_dir / FOLDER
        self.model = model
        self.id = str(time.time_ns())
        self.contents: dict[str, Any] = {}
        # A probe and a graph for each size.
        self.traced: dict[Size, tuple[dict[str, Any], bytes]] = {}
        self.published: set[Size] = set()

    def copy_of_network(self) -> Any:
        from ._worker.torch_network import TorchNetwork

        return TorchNetwork(copy.deepcopy(self.model), "cpu")

    def trace(self, size: Size) -> None:
        """Changes nothing of the training: neither the weights nor the random numbers."""
        import torch

        from ._worker import describing

        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            try:
                network = self.copy_of_network()
                self.contents = self.contents or describing.contents(network)
                try:
                    self.traced[size] = describing.describe(network, size, dynamo=False)
                except Exception:
                    self.traced[size] = describing.describe(network, size, dynamo=True)
            except Exception as error:
                raise ValueError(
                    f"the model cannot be written as ONNX at {size} pixels: {describing.in_one_line(error)}. Give "
                    'network="FILE.py:FUNCTION", with a function that builds it, and PyTorch itself will score it'
                ) from error

    def add_size(self, size: Size) -> None:
        if size in self.published:
            return
        if size not in self.traced:
            self.trace(size)
        probe, graph = self.traced.pop(size)
        publish_bytes(self.folder / f"graph-{self.id}-{size}px.onnx", graph)
        publish_json(self.folder / f"probe-{self.id}-{size}px.json", probe)
        self.published.add(size)

    def replace_stored(self, size: Size, keeps_sizes: bool) -> None:
        """`keeps_sizes` is for a run that goes on, whose earlier checkpoints may still wait for their scores."""
        import torch

        from ._worker import describing

        with torch.random.fork_rng(devices=[]):
            contents = describing.contents(self.copy_of_network())
        # A graph holds tables of whole numbers as constants, and a restored model may have others.
        if contents != self.contents:
            self.contents = contents
            self.traced.clear()
        old_files = {path: re.search(r"-(\d+(?:x\d+)?)px\.", path.name) for path in self.folder.glob("*-*px.*")}
        old_sizes = {Size.of([*map(int, match[1].split("x"))]) for match in old_files.values() if match and keeps_sizes}
        for needed in sorted(old_sizes | {size}):
            self.add_size(needed)
        header = {"id": self.id, "name": type(self.model).__name__, "named_by": "python"}
        publish_json(self.folder / "network.json", header | {"contents": contents})
        for path in old_files:
            if f"-{self.id}-" not in path.name:
                path.unlink()
