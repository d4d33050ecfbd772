"""Images a second in f32, once the kernels are compiled and tuned. TF32 is left as each program has it."""

import json
from typing import Any

import torch
from peer_worker import images_per_second, pytorch_step

from . import models
from .bench import Bench, Failure, Network, building_flags, read_score

SCORING_BATCH = 128
# The trainer waits for the device before each line of its journal. The first stretch includes the tuning.
STEPS_IN_A_STRETCH = 10
STRETCHES = 4


def in_pytorch(bench: Bench, network: Network, batch: int, training: bool) -> float:
    """On one batch that is in the host's memory already."""
    has_gpu = bench.device != "cpu" and torch.cuda.is_available()
    if not (has_gpu or bench.is_tiny or bench.device == "cpu"):
        raise Failure("PyTorch finds no CUDA device to compare on")
    job = {"device": "cuda" if has_gpu else "cpu", "threads": torch.get_num_threads(), "streams": 1, "dtype": "f32"}
    job |= {"size": network.size, "batch": batch, "training": training}
    speeds = []
    for layout in ("channels_last", "contiguous"):
        bench.seconds_left()
        speeds.append(images_per_second(pytorch_step(getattr(models, network.function)(), job | {"layout": layout})))
    torch.cuda.empty_cache()
    return max(speeds)


def measure_training(bench: Bench, network: Network) -> dict[str, Any]:
    batch = network.training_batch
    model = ["--init_checkpoint", bench.weights(network)] if bench.is_tiny else ["--model", network.function]
    flags = ["--data_dir", bench.noise(batch * STEPS_IN_A_STRETCH * STRETCHES, 10), "--image_size", network.size]
    flags += ["--train_batch_size", batch, "--optimizer", "sgd", "--base_learning_rate", 0.001]
    flags += ["--train_steps", STEPS_IN_A_STRETCH * STRETCHES, "--log_steps", STEPS_IN_A_STRETCH]
    run = bench.new_folder()
    bench.run("train", run, *model, *flags, *bench.on_one_device)
    lines = map(json.loads, (run / "train/journal.jsonl").read_text().splitlines())
    ends = [line["train_seconds"] for line in lines if line["event"] == "progress"]
    ours = batch * STEPS_IN_A_STRETCH * (len(ends) - 1) / (ends[-1] - ends[0])
    return {"dawnwatch": ours, "pytorch": in_pytorch(bench, network, batch, training=True), "warm_up_seconds": ends[0]}


def measure_scoring(bench: Bench, network: Network) -> dict[str, Any]:
    """The second checkpoint is timed, with its reading and upload. The first fills the image cache."""
    data = bench.noise(10, network.scored_images)
    batch = min(SCORING_BATCH, network.scored_images)

    def by_evaluator(engine: str, *flags: object) -> tuple[float, float]:
        run = bench.score(network, data, [*flags, "--eval_batch_size", batch], checkpoints=2)
        first, second = (read_score(run, step, engine) for step in (1, 2))
        return second["images"] / second["eval_seconds"], first["eval_seconds"]

    ours, warm_up = by_evaluator("burn", *bench.on_device)
    device = bench.device
    if device.startswith("wgpu"):
        # An evaluator takes a GPU only when one is named.
        device = "cuda" if torch.cuda.is_available() else "cpu"
    engine, _ = by_evaluator("pytorch", "--engine", "pytorch", "--device", device, *building_flags(network))
    pytorch = in_pytorch(bench, network, batch, training=False)
    return {"dawnwatch": ours, "pytorch": pytorch, "engine_pytorch": engine, "warm_up_seconds": warm_up}
