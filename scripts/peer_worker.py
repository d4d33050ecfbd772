"""One timing of one peer, in a process of its own. Takes a JSON job; prints images per second."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Job = dict[str, Any]
CLASSES = 10


def images_per_second(step: Callable[[], object], images: int, seconds: float) -> float:
    step()
    began, steps = time.perf_counter(), 0
    while steps < 2 or time.perf_counter() - began < seconds:
        step()
        steps += 1
    return steps * images / (time.perf_counter() - began)


def batch_of(job: Job) -> Any:
    return np.random.default_rng(0).standard_normal((job["batch"], 3, job["size"], job["size"]), dtype=np.float32)


def pytorch(job: Job) -> float:
    import networks
    import torch

    torch.set_num_threads(job["threads"])
    device = torch.device("cpu" if job["device"] == "cpu" else "cuda")
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if job["variant"] == "channels_last" else torch.contiguous_format
    network: Any = networks.build(job["model"], CLASSES, same_padding=False)
    network = network.to(device, memory_format=layout)
    images = torch.from_numpy(batch_of(job)).contiguous(memory_format=layout)
    if not job["training"]:
        with torch.inference_mode():
            network.eval()
            return images_per_second(lambda: network(images.to(device)).cpu(), job["batch"], job["seconds"])
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)
    labels = torch.arange(job["batch"], device=device) % CLASSES

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(images.to(device)), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return images_per_second(step, job["batch"], job["seconds"])


def onnx_runtime(job: Job) -> float:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    provider = "CPUExecutionProvider" if job["device"] == "cpu" else "CUDAExecutionProvider"
    session, feed = onnxruntime.InferenceSession(job["onnx"], options, [provider]), {"images": batch_of(job)}
    return images_per_second(lambda: session.run(None, feed), job["batch"], job["seconds"])


def open_vino(job: Job) -> float:
    # Without its telemetry package OpenVINO reports to no one.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core, images = openvino.Core(), batch_of(job)
    model = core.read_model(job["onnx"])
    model.reshape(list(images.shape))
    streams = job["threads"] if job["variant"] == "streams" else 1
    # Left to itself it would compute in bf16 where the CPU has it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": job["threads"], "NUM_STREAMS": streams}
    settings["ENABLE_HYPER_THREADING"] = True
    queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", settings), streams)

    def step() -> None:
        for _ in range(4 * streams):
            queue.start_async({0: images})
        queue.wait_all()

    return images_per_second(step, 4 * streams * job["batch"], job["seconds"])


def export(job: Job) -> float:
    """Writes the ONNX file, and gives the floating-point operations of one image's forward pass."""
    import networks
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    network, images = networks.build(job["model"], CLASSES, same_padding=False), torch.from_numpy(batch_of(job))
    with torch.no_grad():
        for _ in range(20):
            network(images)
    network.eval()
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(network, (images,), job["onnx"], input_names=["images"], dynamic_shapes=shapes, verbose=False)
    with FlopCounterMode(display=False) as counter:
        network(images[:1])
    return float(counter.get_total_flops())


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(
        {"PyTorch": pytorch, "ONNX Runtime": onnx_runtime, "OpenVINO": open_vino, "export": export}[given["peer"]](
            given
        )
    )
