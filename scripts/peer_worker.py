"""One peer, in a process of its own. It takes a JSON job.

With `choices`, it prints each one's images per second. Otherwise it reads numbers of images, and prints for each when
it began and ended, and how many it really took.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Job = dict[str, Any]
CLASSES = 10


@dataclass(frozen=True)
class Step:
    """Some work to repeat, and how many images it covers."""

    run: Callable[[], object]
    images: int


def images_per_second(step: Step) -> float:
    step.run()
    times: list[float] = []
    while len(times) < 2 or sum(times) < 1:
        began = time.perf_counter()
        step.run()
        times.append(time.perf_counter() - began)
    # The best time is the one that noise has touched least.
    return step.images / min(times)


def serve(step: Step) -> None:
    step.run()
    print("ready", flush=True)
    for line in sys.stdin:
        began = time.time()
        steps = max(2, round(float(line) / step.images))
        for _ in range(steps):
            step.run()
        print(began, time.time(), steps * step.images, flush=True)


def batch_of(job: Job) -> Any:
    return np.random.default_rng(0).standard_normal((job["batch"], 3, job["size"], job["size"]), dtype=np.float32)


def pytorch(job: Job) -> Step:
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
            return Step(lambda: network(images.to(device)).cpu(), job["batch"])
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)
    labels = torch.arange(job["batch"], device=device) % CLASSES

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(images.to(device)), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return Step(step, job["batch"])


def onnx_runtime(job: Job) -> Step:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    provider = "CPUExecutionProvider" if job["device"] == "cpu" else "CUDAExecutionProvider"
    session = onnxruntime.InferenceSession(job["onnx"], options, [provider])
    feed = {"images": batch_of(job)}
    return Step(lambda: session.run(None, feed), job["batch"])


def open_vino(job: Job) -> Step:
    # Without its telemetry package OpenVINO reports to no one.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    images = batch_of(job)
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

    return Step(step, 4 * streams * job["batch"])


def export(job: Job) -> float:
    """Writes the ONNX file, and gives the floating-point operations of one image's forward pass."""
    import networks
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    network = networks.build(job["model"], CLASSES, same_padding=False)
    images = torch.from_numpy(batch_of(job))
    if not job["training"]:
        # These passes give batch norm realistic running statistics.
        with torch.no_grad():
            for _ in range(20):
                network(images)
    network.eval()
    if not job["training"]:
        shapes = ({0: torch.export.Dim("batch")},)
        torch.onnx.export(network, (images,), job["onnx"], input_names=["images"], dynamic_shapes=shapes, verbose=False)
    with FlopCounterMode(display=False) as counter:
        network(images[:1])
    return float(counter.get_total_flops())


def main(job: Job) -> None:
    if job["peer"] == "export":
        print(export(job))
        return
    prepare = {"PyTorch": pytorch, "ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}[job["peer"]]
    if "choices" in job:
        print(json.dumps([images_per_second(prepare(job | choice)) for choice in job["choices"]]))
    else:
        serve(prepare(job))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
