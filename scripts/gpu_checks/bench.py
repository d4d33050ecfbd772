"""What every check works with: the binary, the device, the networks' files and a deadline."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from measuring import PREPROCESSING, write_noise

from . import models

# In a pack, these spare the machine the `onnx` package and the time to describe the networks.
PACKED_DESCRIPTIONS = Path(__file__).resolve().parent / "descriptions"
# The images are this small, so that once enlarged they are smooth, and differ as wholes.
NOISE_SIZE = 8


class Failure(Exception):
    pass


class Unsupported(Exception):
    """The device lacks a type, which is no fault."""


@dataclass(frozen=True)
class Network:
    title: str
    # In models.py.
    function: str
    size: int
    scored_images: int = 0
    # Zero for a network that dawnwatch does not train.
    training_batch: int = 0


@dataclass
class Bench:
    binary: Path
    device: str
    is_tiny: bool
    scratch: Path
    # By `time.monotonic`.
    deadline: float = float("inf")
    on_device: list[object] = field(init=False)
    # A trainer would otherwise take every GPU.
    on_one_device: list[object] = field(init=False)

    def __post_init__(self) -> None:
        self.on_device = ["--device", self.device, "--kernels", "stock"]
        self.on_one_device = [*self.on_device, "--distribution_strategy", "off"]

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def noise(self, training_images: int, validation_images: int) -> Path:
        return write_noise(self.new_folder() / "data", NOISE_SIZE, training_images, validation_images)

    def seconds_left(self) -> float:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise Failure("out of time")
        return min(seconds, 24 * 3600)

    def command(self, *words: object) -> list[str]:
        return [str(word) for word in [self.binary, *words]]

    def run(self, *words: object) -> str:
        """Returns the log."""
        try:
            ended = subprocess.run(self.command(*words), capture_output=True, text=True, timeout=self.seconds_left())
        except subprocess.TimeoutExpired:
            raise Failure("out of time") from None
        return checked_log(ended.returncode, ended.stderr)

    def weights(self, network: Network) -> Path:
        return self.scratch / f"{network.function}.pt"

    def description(self, network: Network) -> Path:
        packed = PACKED_DESCRIPTIONS / network.function
        return packed if packed.exists() else self.scratch / f"{network.function}-description"

    def write_weights(self, network: Network) -> None:
        torch.save(models.with_weights(network.function, network.size).state_dict(), self.weights(network))

    def describe(self, network: Network) -> None:
        if not self.description(network).exists():
            run = self.score(network, self.noise(10, 10), ["--device", "cpu", *building_flags(network)])
            shutil.copytree(run / "eval.network", self.description(network))

    def score(self, network: Network, data: Path, flags: list[object], checkpoints: int = 1) -> Path:
        """Returns the run's folder."""
        run = self.new_folder()
        weights = torch.load(self.weights(network))
        for epoch in range(1, checkpoints + 1):
            torch.save(weights, run / f"epoch_{epoch}.pt")
            # The CPU would take equal layers for frozen, and skip them.
            for tensor in weights.values():
                if tensor.dim() > 1 and tensor.is_floating_point():
                    tensor *= 1 + 2**-22
        if "--network" not in flags:
            shutil.copytree(self.description(network), run / "eval.network")
        common = ["--data_dir", data, "--image_size", network.size, *PREPROCESSING, "--once", "--settle_secs", 0]
        self.run("eval", run, *common, "--nice", 0, "--cache_mb", 2048, *flags)
        return run


def building_flags(network: Network) -> list[object]:
    return ["--network", f"{models.__file__}:{network.function}", "--python", sys.executable]


def checked_log(status: int, log: str) -> str:
    if status != 0:
        raise Failure(f"exit status {status}: {' '.join(log.strip().splitlines()[-3:])}")
    if "is not supported on" in log:
        raise Unsupported
    return log


def read_score(run: Path, step: int, engine: str) -> dict[str, Any]:
    score: dict[str, Any] = json.loads((run / f"eval/scores/{step}.json").read_text())
    if score.get("engine") != engine:
        raise Failure(f"it was to be scored by {engine}, but has {score.get('engine') or score['reason']}")
    return score
