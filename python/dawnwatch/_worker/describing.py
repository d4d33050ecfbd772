"""Writing a network as ONNX whose weights are left out, with a probe that proves the graph.

The graph is traced with one set of random weights, and the probe is run with another. So a weight that the exporter has
folded into a constant fails the probe. The evaluator makes the probe's weights again with the same formula.
"""

import io
import math
import warnings
from dataclasses import asdict
from typing import Any

import numpy as np

from .network import Floats, Network, split

TRACING_SEED, PROBE_SEED, PIXEL_SEED = 1, 2, 3
# They differ, so that a graph with a fixed batch fails the probe too.
TRACED_IMAGES, PROBE_IMAGES = 2, 3
# The evaluator gives the weights as a file of this name.
WEIGHTS_FILE = "weights.data"
OPSET = 18


def noise(seed: int, start: int, count: int, usual_range: tuple[float, float]) -> Floats:
    """The same formula is in the evaluator's `probe.rs`, and stored descriptions depend on it."""
    bits = np.arange(start, start + count, dtype=np.uint32) + np.uint32(seed * 0x9E3779B9 % 2**32)
    for multiplier in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    middle, half_width = map(np.float32, usual_range)
    values: Floats = middle + half_width * ((bits >> 8).astype(np.float32) / np.float32(2**23) - np.float32(1))
    return values


def random_weights(network: Network, seed: int) -> Floats:
    parts = []
    start = 0
    for slot in network.slots:
        parts.append(noise(seed, start, slot.count, slot.usual_range))
        start += slot.count
    return np.concatenate(parts)


def random_pixels(network: Network, images: int, size: tuple[int, int]) -> Floats:
    shape = images, *size, network.channels
    return noise(PIXEL_SEED, 0, math.prod(shape), network.pixel_range).reshape(shape)


def contents(network: Network) -> dict[str, Any]:
    """What holds at every size."""
    if not network.slots:
        raise ValueError("it has no weights")
    return {"slots": [{"names": slot.names, "shape": slot.shape} for slot in network.slots], **asdict(network.facts)}


def export(network: Network, size: tuple[int, int], dynamo: bool) -> Any:
    from unittest import mock

    import onnx
    import torch

    module = network.as_module()
    example = (torch.from_numpy(network.arrange(random_pixels(network, TRACED_IMAGES, size))),)
    if dynamo:
        batch = ({0: torch.export.Dim.AUTO},)
        program = torch.onnx.export(module, example, dynamo=True, optimize=False, verbose=False, dynamic_shapes=batch)
        assert program
        return program.model_proto
    file: Any = io.BytesIO()
    options: dict[str, Any] = {"do_constant_folding": False, "dynamic_axes": {"images": {0: "batch"}}}
    # This exporter always turns its log on, and prints the graph on standard output when it fails.
    with mock.patch.object(torch._C, "_jit_set_onnx_log_enabled", create=True):
        torch.onnx.export(module, example, file, dynamo=False, opset_version=OPSET, input_names=["images"], **options)
    return onnx.load_model_from_string(file.getvalue())


def rename(graph: Any, names: dict[str, str]) -> None:
    for value in [*graph.input, *graph.value_info, *graph.initializer]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                rename(inner, names)


def leave_weights_out(model: Any, network: Network, weights: Floats) -> None:
    """Knows each weight by its values, since exporters name them in their own ways."""
    import onnx

    places = {}
    offset = 0
    for slot, values in zip(network.slots, split(weights, network.slots), strict=True):
        places[tuple(slot.shape), values.ravel()[:16].tobytes()] = slot.names[0], offset, values.nbytes
        offset += values.nbytes
    names: dict[str, str] = {}
    for tensor in model.graph.initializer:
        if place := places.get((tuple(tensor.dims), tensor.raw_data[:64])):
            name, offset, length = place
            names[tensor.name] = tensor.name if name in names.values() else name
            onnx.external_data_helper.set_external_data(tensor, WEIGHTS_FILE, offset, length)
            tensor.ClearField("raw_data")
    rename(model.graph, names)
    # The newer exporter adds the paths and the lines of the user's code.
    for node in model.graph.node:
        node.ClearField("metadata_props")
        node.ClearField("doc_string")


def describe(network: Network, size: tuple[int, int], dynamo: bool) -> tuple[dict[str, Any], bytes]:
    """As `trace`, but not for a network that may go another way on real images or weights than on random ones."""
    from . import operations

    network.load(random_weights(network, PROBE_SEED))
    for read in operations.record(network, random_pixels(network, TRACED_IMAGES, size)).reads:
        # The newer exporter keeps a number in the graph, and fails by itself if Python then decides by it.
        if read.answer is not None or not dynamo:
            source = "images" if read.origin.uses_images else "weights"
            raise ValueError(f"{read.place} looks at values that come from the {source}")
    return trace(network, size, dynamo)


def trace(network: Network, size: tuple[int, int], dynamo: bool) -> tuple[dict[str, Any], bytes]:
    """The probe and the graph at one size. It overwrites the network's weights."""
    pixels = random_pixels(network, PROBE_IMAGES, size)
    network.load(random_weights(network, PROBE_SEED))
    network.calibrate(pixels)
    weights = random_weights(network, TRACING_SEED)
    network.load(weights)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = export(network, size, dynamo)
    leave_weights_out(model, network, weights)
    network.load(random_weights(network, PROBE_SEED))
    logits = network.run(pixels)
    if not np.isfinite(logits).all():
        raise ValueError("random weights give it logits that are not finite, so its graph cannot be checked")
    ranges = [slot.usual_range for slot in network.slots]
    probe = {
        "images": PROBE_IMAGES,
        "channels": network.channels,
        "pixels": network.pixel_range,
        "weights": ranges,
        "logits": logits.ravel().tolist(),
    }
    return probe, model.SerializeToString()


def in_one_line(error: BaseException) -> str:
    """The exporters wrap the cause in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    is_ours = isinstance(error, ValueError | TypeError | NotImplementedError)
    return ("" if is_ours else f"{type(error).__name__}: ") + " ".join(lines[:2])[:500]
