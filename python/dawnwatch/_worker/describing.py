"""Writing a network as ONNX whose weights are left out, with a probe that proves the graph.

The graph is traced with one set of random weights, and the probe is run with another. So a weight that the exporter has
folded into a constant fails the probe. The evaluator makes the probe's weights again with the same formula.
"""

import io
import warnings
from dataclasses import asdict
from typing import Any

import numpy as np

from .network import Network
from .random_values import PROBE_SEED, TRACING_SEED, RandomWeights, random_pixels

# They differ, so that a graph with a fixed batch fails the probe too.
TRACED_IMAGES, PROBE_IMAGES = 2, 3
# The evaluator gives the weights as a file of this name.
WEIGHTS_FILE = "weights.data"
OPSET = 18
# A weight is known by its shape and so many of its first values, since exporters name them in their own ways.
TELLING_VALUES = 16

# A slot's name, and the offset and the length of its bytes, by its shape and its first bytes.
Places = dict[tuple[tuple[int, ...], bytes], tuple[str, int, int]]


def contents(network: Network) -> dict[str, Any]:
    """What holds at every size."""
    if not network.slots:
        raise ValueError("it has no weights")
    return {"slots": [{"names": slot.names, "shape": slot.shape} for slot in network.slots], **asdict(network.facts)}


def export(network: Network, places: Places, size: tuple[int, int], dynamo: bool) -> Any:
    from unittest import mock

    import onnx
    import torch

    from .torch_network import WeightsAsInputs, keeping_no_activations

    module = network.as_module()
    example = (torch.from_numpy(network.arrange(random_pixels(network, TRACED_IMAGES, size))),)
    if dynamo:
        batch = ({0: torch.export.Dim.AUTO},)
        program = torch.onnx.export(module, example, dynamo=True, optimize=False, verbose=False, dynamic_shapes=batch)
        assert program
        return program.model_proto
    file: Any = io.BytesIO()
    options: dict[str, Any] = {"do_constant_folding": False, "dynamic_axes": {"images": {0: "batch"}}}
    stateless = WeightsAsInputs(module)
    tensors = {name: tensor.detach() for name, tensor in stateless.tensors.items()}
    options |= {"input_names": ["images", *tensors], "opset_version": OPSET}
    # This exporter always turns its log on, and prints the graph on standard output when it fails.
    with mock.patch.object(torch._C, "_jit_set_onnx_log_enabled", create=True), keeping_no_activations():
        torch.onnx.export(stateless, (*example, *stateless.tensors.values()), file, dynamo=False, **options)
    model = onnx.load_model_from_string(file.getvalue())
    for name in (value.name for value in model.graph.input[1:]):
        shape, first = tuple(tensors[name].shape), tensors[name].flatten()[:TELLING_VALUES].numpy().tobytes()
        if (shape, first) in places:
            model.graph.initializer.add(name=name, dims=shape, data_type=onnx.TensorProto.FLOAT, raw_data=first)
        else:
            model.graph.initializer.append(onnx.numpy_helper.from_array(tensors[name].numpy(), name))
    del model.graph.input[1:]
    return model


def rename(graph: Any, names: dict[str, str]) -> None:
    for value in [*graph.input, *graph.value_info, *graph.initializer]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                rename(inner, names)


def places_of(weights: RandomWeights) -> Places:
    places = {}
    for slot, offset in zip(weights.slots, weights.offsets, strict=False):
        first = weights[offset : offset + min(slot.count, TELLING_VALUES)]
        places[tuple(slot.shape), first.tobytes()] = slot.names[0], 4 * offset, 4 * slot.count
    return places


def leave_weights_out(model: Any, places: Places) -> None:
    import onnx

    names: dict[str, str] = {}
    for tensor in model.graph.initializer:
        if place := places.get((tuple(tensor.dims), tensor.raw_data[: 4 * TELLING_VALUES])):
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

    network.load(RandomWeights(network, PROBE_SEED))
    for read in operations.record(network, random_pixels(network, TRACED_IMAGES, size)).reads:
        # The newer exporter keeps a number in the graph, and fails by itself if Python then decides by it.
        if read.answer is not None or not dynamo:
            source = "images" if read.origin.uses_images else "weights"
            raise ValueError(f"{read.place} looks at values that come from the {source}")
    return trace(network, size, dynamo)


def trace(network: Network, size: tuple[int, int], dynamo: bool) -> tuple[dict[str, Any], bytes]:
    """The probe and the graph at one size. It overwrites the network's weights."""
    pixels = random_pixels(network, PROBE_IMAGES, size)
    network.load(RandomWeights(network, PROBE_SEED))
    network.calibrate(pixels)
    weights = RandomWeights(network, TRACING_SEED)
    network.load(weights)
    places = places_of(weights)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = export(network, places, size, dynamo)
    leave_weights_out(model, places)
    network.load(RandomWeights(network, PROBE_SEED))
    logits = network.run(pixels)
    if not np.isfinite(logits).all():
        raise ValueError("random weights give it logits that are not finite, so its graph cannot be checked")
    ranges = [slot.usual_range for slot in network.slots]
    probe = {
        "images": PROBE_IMAGES,
        "channels": network.channels,
        "pixels": network.pixel_range,
        "weights": ranges,
        "starts": weights.starts,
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
