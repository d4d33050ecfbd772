"""Logits and gradients on the device, against those of the CPU's own kernels in f32."""

import csv
import json
from pathlib import Path
from typing import Any

import torch

from .bench import Bench, Failure, Network, read_score

# As shares of the largest logit, and of the length of each tensor's gradient. TF32 rounds as fp16 does.
LOGIT_LIMITS = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}
# One value that rounds to the other side of a ReLU changes a gradient by up to a percent.
GRADIENT_LIMITS = {"fp32": 5e-2, "fp16": 0.25, "bf16": 0.6}
IMAGES = 10
# With fp16, the first steps may overflow and be skipped.
STEPS = 4


def within(limits: dict[str, float], dtype: str, tf32: bool, difference: float) -> dict[str, Any]:
    limit = limits["fp16" if dtype == "fp32" and tf32 else dtype]
    if not difference <= limit:
        raise Failure(f"differs by {difference:.1e}, and the limit is {limit:g}")
    return {"summary": f"differs by {difference:.1e}", "difference": difference, "limit": limit, "tf32": tf32}


def top_logits(run: Path) -> dict[tuple[int, str], float]:
    """By image and class."""
    with (run / "eval/predictions-1.tsv").open(newline="") as file:
        return {
            (image, label): float(logit)
            for image, row in enumerate(csv.DictReader(file, delimiter="\t"))
            for label, logit in zip(row["top5"].split(","), row["top5_logits"].split(","), strict=True)
        }


def check_logits(bench: Bench, network: Network, dtype: str) -> dict[str, Any]:
    data = bench.noise(IMAGES, IMAGES)
    run = bench.score(network, data, [*bench.on_device, "--dtype", dtype, "--save_predictions"])
    score = read_score(run, 1, "burn")
    if score["dtype"] != dtype:
        raise Failure(f"it was computed in {score['dtype']}")
    found = top_logits(run)
    expected = top_logits(bench.score(network, data, ["--device", "cpu", "--save_predictions"]))
    shared = found.keys() & expected.keys()
    # Rounding may change which class comes fifth.
    if len(shared) < 0.7 * len(expected):
        raise Failure("its top five are other classes")
    differences = torch.tensor([found[key] - expected[key] for key in shared])
    difference = float(differences.abs().max()) / max(map(abs, expected.values()))
    return within(LOGIT_LIMITS, dtype, score.get("tf32", False), difference)


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """A safetensors file of f32, without that package."""
    content = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    values = torch.frombuffer(content[start:], dtype=torch.float32)
    return {
        name: values[entry["data_offsets"][0] // 4 : entry["data_offsets"][1] // 4] for name, entry in header.items()
    }


def check_gradients(bench: Bench, network: Network, dtype: str) -> dict[str, Any]:
    """Without momentum or decay, the optimiser's state is the last gradient. The rate leaves the weights in place."""
    flags = ["--data_dir", bench.noise(network.training_batch * STEPS, IMAGES), "--image_size", network.size]
    flags += ["--init_checkpoint", bench.weights(network), "--train_batch_size", network.training_batch]
    flags += ["--train_steps", STEPS, "--optimizer", "sgd", "--momentum", 0, "--weight_decay", 0]
    flags += ["--base_learning_rate", 1e-9]

    def gradients(*device: object) -> tuple[dict[str, torch.Tensor], str]:
        run = bench.new_folder()
        log = bench.run("train", run, *flags, *device)
        return read_tensors(run / f"train/optimizer-{STEPS}.safetensors"), log

    found, log = gradients(*bench.on_one_device, "--dtype", dtype)
    expected, _ = gradients("--device", "cpu")
    # A bias that a batch norm follows has a gradient of almost nothing.
    floor = 0.02 * max(float(gradient.norm()) for gradient in expected.values())
    differences = [(found[name] - cpu).norm() / max(float(cpu.norm()), floor) for name, cpu in expected.items()]
    return within(GRADIENT_LIMITS, dtype, "with TF32" in log, float(torch.stack(differences).max()))
