"""One peer, in a process of its own. It takes a JSON job.

With `choices`, it prints each one's images per second. Otherwise it reads numbers of images, and prints for each when
it began and ended, and how many it really took.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

Job = dict[str, Any]
CLASSES = 10
# In one step, so that little of it is spent waiting for the last stream.
BATCHES_FOR_A_STREAM = 4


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


def threads_of_a_stream(job: Job) -> int:
    return int(job["threads"] // job["streams"])


def in_streams(job: Job, run: Callable[[], object]) -> Step:
    """Each stream has a thread that takes batches of its own."""
    if job["streams"] == 1:
        return Step(run, job["batch"])
    pool = ThreadPoolExecutor(job["streams"])
    batches = range(BATCHES_FOR_A_STREAM * job["streams"])
    return Step(lambda: list(pool.map(lambda _: run(), batches)), len(batches) * job["batch"])


def build(job: Job) -> Any:
    if job["form"] == "own":
        import networks

        return networks.build(job["model"], CLASSES, same_padding=False)
    import timm

    return timm.create_model(job["model"], num_classes=CLASSES)


def pytorch(job: Job) -> Step:
    return pytorch_step(build(job), job)


def pytorch_step(network: Any, job: Job) -> Step:
    import torch

    torch.set_num_threads(threads_of_a_stream(job))
    device = torch.device("cpu" if job["device"] == "cpu" else "cuda")
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if job["layout"] == "channels_last" else torch.contiguous_format
    network = network.to(device, memory_format=layout)
    images = torch.from_numpy(batch_of(job)).contiguous(memory_format=layout)
    if not job["training"]:
        network.eval()

        def score() -> object:
            with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, enabled=job["dtype"] == "bf16"):
                return network(images.to(device)).cpu()

        return in_streams(job, score)
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)
    labels = torch.arange(job["batch"], device=device) % CLASSES

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=job["dtype"] == "bf16"):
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
    options.intra_op_num_threads = threads_of_a_stream(job)
    provider = "CPUExecutionProvider" if job["device"] == "cpu" else "CUDAExecutionProvider"
    session = onnxruntime.InferenceSession(job["onnx"], options, [provider])
    feed = {"images": batch_of(job)}
    return in_streams(job, lambda: session.run(None, feed))


def open_vino(job: Job) -> Step:
    # Without its telemetry package OpenVINO reports to no one.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    images = batch_of(job)
    model = core.read_model(job["onnx"])
    model.reshape(list(images.shape))
    streams = job["streams"]
    # Left to itself it would compute in bf16 where the CPU has it.
    settings = {
        "INFERENCE_PRECISION_HINT": job["dtype"],
        "INFERENCE_NUM_THREADS": job["threads"],
        "NUM_STREAMS": streams,
    }
    settings["ENABLE_HYPER_THREADING"] = True
    queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", settings), streams)

    def step() -> None:
        for _ in range(BATCHES_FOR_A_STREAM * streams):
            queue.start_async({0: images})
        queue.wait_all()

    return Step(step, BATCHES_FOR_A_STREAM * streams * job["batch"])


def export(job: Job) -> float:
    """Writes the network as ONNX and as safetensors, and gives the floating-point operations for one image."""
    import torch
    from safetensors.torch import save_model
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    network = build(job)
    images = torch.from_numpy(batch_of(job))
    if not job["training"]:
        # These passes give batch norm realistic running statistics.
        with torch.no_grad():
            for _ in range(20):
                network(images)
    network.eval()
    if not job["training"]:
        shapes = ({0: torch.export.Dim("batch")},)
        options: dict[str, Any] = {"input_names": ["images"], "external_data": False, "verbose": False}
        torch.onnx.export(network, (images,), job["onnx"], dynamic_shapes=shapes, **options)
        save_model(network, job["safetensors"])
    # The counter does not see the fused kernel.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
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
