"""A `Run`'s network as ONNX, which the evaluator binds each checkpoint's tensors to.

A model may compute with more than its weights, such as an attribute that the training changes. So each save records the
operations that it does on validation images, and names the graph that was made from just those.
"""

import hashlib
import json
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ._copying import copy_of
from ._files import NETWORK, publish_bytes, publish_json
from ._sizes import Size
from ._stand_ins import stand_ins
from ._store import store
from ._worker import describing, operations, pickling
from ._worker.call_form import CallForm
from ._worker.network import Floats
from ._worker.operations import Operations
from ._worker.random_values import PROBE_SEED, TRACING_SEED, RandomWeights, random_pixels
from ._worker.torch_network import TorchNetwork

REMEDY = 'Give network="FILE.py:FUNCTION", with a function that builds it, and PyTorch itself will score it'
# Where a model's way may change with its weights, each save has to try every image.
MOST_IMAGES_TRIED_AT_EACH_SAVE = 1000


class Images(Protocol):
    """The validation images, as the model is given them."""

    @property
    def channels(self) -> int: ...

    @property
    def form(self) -> CallForm: ...

    def paths(self) -> Iterator[Any]:
        """Of those that can be read again."""

    def each(self, size: Size, /) -> Iterator[Floats]: ...

    def first(self, count: int, size: Size, /) -> Floats | None: ...


class NoSingleGraph(ValueError):
    """The model's operations depend on the images."""


class Graph(NamedTuple):
    id: str
    size: Size
    contents: dict[str, Any]
    probe: dict[str, Any]
    onnx: bytes


class Described(NamedTuple):
    """The network of one checkpoint."""

    # What the checkpoint says of it. The evaluator's `python_run.rs` reads this.
    record: dict[str, Any]
    graph: Graph | None = None


@contextmanager
def apart_from_training() -> Iterator[None]:
    """Leaves the random numbers as they were, and is free of the modes and the warning filters that the caller has."""
    states = random.getstate(), np.random.get_state()
    with ExitStack() as stack:
        stack.callback(random.setstate, states[0])
        stack.callback(np.random.set_state, states[1])
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def as_network(model: torch.nn.Module, images: Images) -> TorchNetwork:
    network = TorchNetwork(model, "cpu", images.form)
    network.channels = images.channels
    return network


def copy_as_network(model: torch.nn.Module, images: Images, is_light: bool = False) -> TorchNetwork:
    """A light one lacks the values of the large weights."""
    large = stand_ins(model) if is_light else {}
    network = as_network(copy_of(model, large), images)
    if any(id(weight) not in network.slot_of for weight in large.values()):
        raise ValueError("a weight is in no checkpoint, so a graph needs its values")
    # Some networks cache what they derive from their weights until they are trained again.
    network.module.train().eval()
    return network


def sample(network: TorchNetwork, images: Images, size: Size) -> Floats:
    pixels = images.first(describing.TRACED_IMAGES, size)
    return random_pixels(network, describing.TRACED_IMAGES, size) if pixels is None else pixels


def recorded_copy(model: torch.nn.Module, images: Images, size: Size) -> tuple[TorchNetwork, Floats, Operations]:
    """With its pass over a sample. The weights are copied only if their values may have a part in what it does."""

    def recorded(is_light: bool) -> tuple[TorchNetwork, Floats, Operations]:
        network = copy_as_network(model, images, is_light)
        pixels = sample(network, images, size)
        return network, pixels, operations.record(network, pixels)

    with suppress(Exception):
        *_, done = light = recorded(is_light=True)
        if not (done.reads or done.changes_weights):
            return light
    return recorded(is_light=False)


def with_constants(network: TorchNetwork, done: Operations, images: Images) -> TorchNetwork:
    """A weight that Python reads is fixed in the graph, so it must keep its value while the graph is made."""
    reads = [read.origin.weights for read in done.reads if not read.origin.uses_images]
    ids = {id(tensor) for index, tensor in enumerate(network.tensors) if any(bits >> index & 1 for bits in reads)}
    for module in network.module.modules():
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None and id(tensor) in ids:
                delattr(module, name)
                module.register_buffer(name, tensor.detach(), persistent=False)
    return as_network(network.module.network, images) if ids else network


class Description:
    def __init__(self, model: torch.nn.Module, images: Images) -> None:
        self.model = model
        self.images = images
        self.contents: dict[str, Any] = {}
        self.latest: Graph | None = None
        # The digests of the branches that all images are known to take alike.
        self.common_branches: set[str] = set()
        # Why each graph that was tried could not be made, by its id. Trying takes seconds.
        self.failures: dict[str, Exception] = {}
        # The hash and the id of the latest pickle.
        self.pickled: tuple[bytes, str] | None = None

    def begin(self, size: Size) -> str | None:
        """A model that cannot be scored should fail before its first epoch. Returns why it has no graph, if so."""
        try:
            self.graph(size)
        except Exception as error:
            cause = self.cause(error, size)
        else:
            return None
        with apart_from_training():
            network = copy_as_network(self.model, self.images)
            try:
                network.run(sample(network, self.images, size))
            except Exception as error:
                failure = f"the model fails on the validation images, on the CPU: {describing.in_one_line(error)}"
                raise ValueError(f"{failure}. They must be just what it is called with") from error
        try:
            self.pickle()
        except Exception as error:
            raise ValueError(f"{cause}, or be pickled: {describing.in_one_line(error)}. {REMEDY}") from error
        return cause

    def now(self, size: Size) -> Described:
        """The pickle serves `--engine pytorch` too."""
        record: dict[str, Any] = {}
        with suppress(Exception):
            record["pickled"] = self.pickle()
        try:
            graph = self.graph(size)
        except Exception as error:
            return Described(record | {"undescribed": f"{self.cause(error, size)}. {REMEDY}"})
        return Described(record | {"network": graph.id}, graph)

    def pickle(self) -> str:
        with apart_from_training():
            content = pickling.of_model(self.model, self.images.form)
        digest = hashlib.sha256(content).digest()
        if self.pickled is None or self.pickled[0] != digest:
            with store() as channel:
                self.pickled = digest, channel.store_pickle(content)
        return self.pickled[1]

    @staticmethod
    def cause(error: Exception, size: Size) -> str:
        return f"the model cannot be written as ONNX at {size} pixels ({describing.in_one_line(error)})"

    def graph(self, size: Size) -> Graph:
        with apart_from_training():
            network, pixels, done = recorded_copy(self.model, self.images, size)
            while (changed := with_constants(network, done, self.images)) is not network:
                network, done = changed, operations.record(changed, pixels)
            # Tables of whole numbers are constants, which the digest covers.
            self.contents = describing.contents(network) | {"integers": []}
            name = operations.digest(done, self.contents, size)
            if done.reads:
                # The first pass may have filled caches.
                done = operations.record(network, pixels)
                self.try_every_image(network, done, size)
            if not (done.logits and done.logits.uses_images):
                raise NoSingleGraph("its logits are not computed from the images by PyTorch's operations alone")
            if name in self.failures:
                raise self.failures[name]
            if self.latest is None or self.latest.id != name:
                try:
                    self.latest = Graph(name, size, self.contents, *self.export(network, done, pixels, size))
                except Exception as error:
                    # Its traceback would keep the copy of the model.
                    self.failures[name] = ValueError(describing.in_one_line(error))
                    raise
            return self.latest

    def try_every_image(self, network: TorchNetwork, done: Operations, size: Size) -> None:
        """A graph has one side of each branch, so it only serves if no image takes the other."""
        cause = f"{done.reads[0].place} looks at values that come from the images"
        is_for_any_weights = all(read.answer is not None and not read.origin.weights for read in done.reads)
        branches = operations.digest(done.reads)
        if is_for_any_weights and branches in self.common_branches:
            return
        count = sum(1 for _ in islice(self.images.paths(), MOST_IMAGES_TRIED_AT_EACH_SAVE + 1))
        if count == 0:
            raise NoSingleGraph(f"{cause}, and there are no image files to try it on")
        if count > MOST_IMAGES_TRIED_AT_EACH_SAVE and not is_for_any_weights:
            raise NoSingleGraph(f"{cause}, and a save tries that on at most {MOST_IMAGES_TRIED_AT_EACH_SAVE} images")
        expected = done._replace(logits=None) if is_for_any_weights else done
        for image in self.images.each(size):
            batch = image.repeat(describing.TRACED_IMAGES, axis=0)
            if operations.record(network, batch, len(done.reads) if is_for_any_weights else None) != expected:
                raise NoSingleGraph(f"{cause}, and what follows differs between them")
        self.common_branches.add(branches)

    @staticmethod
    def export(network: TorchNetwork, done: Operations, pixels: Floats, size: Size) -> tuple[dict[str, Any], bytes]:
        if done.reads:
            # The graph is traced on noise, which takes the images' branches if it stays inside their range.
            low, high = float(pixels.min()), float(pixels.max())
            network.pixel_range = ((low + high) / 2, 0.499 * (high - low))
        try:
            exported = describing.trace(network, size, dynamo=False)
        except Exception:
            exported = describing.trace(network, size, dynamo=True)
        if done.reads:
            network.load(RandomWeights(network, TRACING_SEED))
            if operations.record(network, random_pixels(network, describing.TRACED_IMAGES, size)) != done:
                raise NoSingleGraph(f"{done.reads[0].place} goes another way on random values than on the images")
        return exported

    def publish(self, model_dir: Path, graph: Graph | None) -> None:
        """Earlier graphs stay, since their checkpoints may be scored again."""
        folder = model_dir / NETWORK
        header = {"name": type(self.model).__name__, "named_by": "python"}
        header |= {"id": graph.id if graph else "none"}
        fields = header | {"contents": graph.contents if graph else self.contents}
        if graph and not (folder / f"probe-{graph.id}-{graph.size}px.json").exists():
            publish_json(folder / f"network-{graph.id}.json", fields)
            publish_bytes(folder / f"graph-{graph.id}-{graph.size}px.onnx", graph.onnx)
            publish_json(folder / f"probe-{graph.id}-{graph.size}px.json", graph.probe)
        # This one is for the run as a whole, and for checkpoints that name none.
        with suppress(OSError, ValueError):
            if json.loads((folder / "network.json").read_bytes()).get("named_by") == "python":
                return
        publish_json(folder / "network.json", fields)


class BuiltNetwork:
    """A model that the evaluator builds with the user's function, and which must therefore stay as it was built."""

    def __init__(self, model: torch.nn.Module, images: Images) -> None:
        self.model = model
        self.images = images
        self.first: tuple[Size, Operations, Floats] | None = None

    def begin(self, size: Size) -> None:
        # It may run only on a GPU.
        with suppress(Exception), apart_from_training():
            network, pixels, done = recorded_copy(self.model, self.images, size)
            self.first = size, done, self.logits(network, pixels)

    @staticmethod
    def logits(network: TorchNetwork, pixels: Floats) -> Floats:
        """With the same weights every time, so that only other state can change them."""
        network.load(RandomWeights(network, PROBE_SEED))
        network.calibrate(pixels)
        torch.default_generator.manual_seed(0)
        return network.run(pixels)

    def is_as_built(self) -> bool:
        if self.first is None:
            return True
        size, done, logits = self.first
        with apart_from_training():
            network, pixels, done_now = recorded_copy(self.model, self.images, size)
            if done_now == done:
                return True
            tolerance = 1e-4 * float(np.abs(np.nan_to_num(logits)).max())
            return np.allclose(self.logits(network, pixels), logits, rtol=0, atol=tolerance, equal_nan=True)

    def now(self, _size: Size) -> Described:
        cause = "the model has changed in more than its weights, so it is no longer the one that `network` builds"
        try:
            if self.is_as_built():
                return Described({})
        except Exception as error:
            cause += f" ({describing.in_one_line(error)})"
        remedy = "Keep what changes in a persistent buffer of floats, or leave out `network`"
        return Described({"unscorable": f"{cause}. {remedy}"})

    def publish(self, _model_dir: Path, _graph: Graph | None) -> None:
        """The evaluator describes it."""
