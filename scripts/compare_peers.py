"""Measures dawnwatch beside PyTorch, ONNX Runtime and OpenVINO: the same precision and threads, taking turns.

Each peer first tries its batch sizes, layouts and streams, and then runs with its best. The peers compute on one batch
that is already in memory. dawnwatch is timed as it is used: training includes its input pipeline, and scoring
includes reading and preparing each checkpoint.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from measuring import PREPROCESSING, ROOT, Background, Training, binary, hold_back_checkpoints, run, write_noise
from turns import Contestant, run_in_turns


@dataclass(frozen=True)
class Work:
    model: str
    size: int
    training: bool
    # For scoring, the batch sizes that the peers may choose from.
    batches: tuple[int, ...]
    # Training steps, or validation images, in one timing of dawnwatch on two cores.
    amount: int
    # What dawnwatch is given: its trainer's "own" checkpoints, or timm's network as "safetensors" or as "onnx".
    form: str = "own"
    # For dawnwatch alone. PyTorch trains with plain SGD, which costs less than a recipe's optimiser.
    recipe: str | None = None


def timm_scoring(model: str, amount: int, form: str = "safetensors") -> Work:
    return Work(model, size=224, training=False, batches=(1, 8), amount=amount, form=form)


WORKS = {
    "score-resnet50": Work("resnet50", size=224, training=False, batches=(1, 8), amount=160),
    "score-resnet50-onnx": timm_scoring("resnet50", amount=160, form="onnx"),
    "score-resnet18": Work("resnet18", size=224, training=False, batches=(1, 8), amount=480),
    "score-resnet56": Work("resnet56", size=32, training=False, batches=(8, 32, 128), amount=4000),
    "score-mobilenetv3": timm_scoring("mobilenetv3_large_100", amount=1000),
    "score-efficientnet": timm_scoring("efficientnet_b0", amount=800),
    "score-convnext": timm_scoring("convnext_tiny", amount=160),
    "score-vit": timm_scoring("vit_small_patch16_224", amount=160),
    "score-swin": timm_scoring("swin_tiny_patch4_window7_224", amount=160),
    "score-regnet": timm_scoring("regnety_016", amount=400),
    "train-resnet56": Work("resnet56", size=32, training=True, batches=(128,), amount=10),
    "train-resnet50": Work("resnet50", size=224, training=True, batches=(16,), amount=3),
    "train-cifar10-94": Work("convnet8", size=32, training=True, batches=(500,), amount=5, recipe="cifar10-94"),
}
# ONNX Runtime and OpenVINO choose their own.
LAYOUTS = {"PyTorch": ("channels_last", "contiguous"), "ONNX Runtime": ("",), "OpenVINO": ("",)}


class Peer:
    def __init__(self, job: dict[str, Any], choices: list[dict[str, Any]]) -> None:
        speeds = json.loads(run(worker(job | {"choices": choices})).output.splitlines()[-1])
        self.best_speed, choice = max(zip(speeds, choices, strict=True), key=lambda pair: pair[0])
        print(f"  {job['peer']} is fastest with {choice}", file=sys.stderr)
        self.worker = Background(worker(job | choice))
        # It prints a line when it is ready.
        self.worker.read_line()

    def start(self, seconds: float) -> Contestant:
        self.worker.write_line(seconds * self.best_speed)
        return Contestant([self.worker.process], self.worker.has_output)

    def speed(self, contestant: Contestant) -> float:
        began, ended, images = map(float, self.worker.read_line().split())
        return images / contestant.seconds_running(began, ended)

    def peak_mb(self) -> float:
        self.worker.finish()
        return self.worker.peak_mb


class OurTraining:
    def __init__(self, work: Work, folder: Path, flags: list[object], dtype: str) -> None:
        self.batch = work.batches[0]
        data = write_noise(folder / "data", work.size, 20 * self.batch, 10)
        flags = [*flags, *training_flags(work), "--data_dir", data, "--dtype", dtype]
        if dtype == "bf16":
            trial = ["--model_dir", folder / "trial", "--train_batch_size", 2, "--train_steps", 1]
            if "is not supported" in run([binary("trainer"), *flags, *trial]).log:
                sys.exit("dawnwatch has no bf16 on this device, so there is nothing to compare")
        self.training = Training(
            folder / "run", [*flags, "--train_batch_size", self.batch, "--train_steps", work.amount + 1]
        )
        self.peaks: list[float] = []

    def start(self) -> Contestant:
        return self.training.start()

    def speed(self, contestant: Contestant) -> float:
        speed = self.batch * self.training.steps_per_second(contestant)
        self.peaks.append(self.training.trainer.peak_mb)
        return speed

    def peak_mb(self) -> float:
        """A run that saves after every step, so that writing a checkpoint overlaps the step's own peak."""
        self.training.flags = [*self.training.flags, "--save_checkpoints_steps", 1, "--train_steps", 3]
        self.speed(run_in_turns({"saving": self.start})["saving"])
        return max(self.peaks)


class OurScoring:
    """One evaluator, which is handed a checkpoint for each round."""

    def __init__(self, work: Work, folder: Path, flags: list[object], options: argparse.Namespace) -> None:
        self.model_dir = folder / "run"
        self.step = 1
        self.dtype = options.dtype
        flags = [*flags, "--model_dir", self.model_dir]
        flags += ["--data_dir", write_noise(folder / "data", work.size, 20, work.amount)]
        # One more than is scored, so that the run never looks finished.
        later_steps = range(2, options.rounds + 3)
        if work.form == "own":
            steps = ["--train_batch_size", 2, "--train_steps", later_steps[-1], "--save_checkpoints_steps", 1]
            run([binary("trainer"), *flags, *training_flags(work), *steps])
            self.held = hold_back_checkpoints(self.model_dir, later_steps)
        else:
            self.model_dir.mkdir()
            shutil.copy(folder / f"model.{work.form}", self.model_dir / f"epoch_1.{work.form}")
            self.held = [folder / f"epoch_{step}.{work.form}" for step in later_steps]
            write_later_checkpoints(folder / f"model.{work.form}", self.held)
            flags += ["--settle_secs", 0, *scoring_flags(work)]
        self.evaluator = Background([binary("evaluator"), *flags, "--dtype", options.dtype, "--nice", 0])
        # The header, and the first checkpoint, which fills the image cache.
        self.evaluator.read_line()
        self.evaluator.read_line()

    def start(self) -> Contestant:
        path = self.held.pop(0)
        self.step += 1
        path.rename(self.model_dir / path.name)
        return Contestant([self.evaluator.process], self.evaluator.has_output)

    def speed(self, contestant: Contestant) -> float:
        self.evaluator.read_line()
        score = json.loads((self.model_dir / f"eval/scores/{self.step}.json").read_text())
        if score["engine"] not in ("kernels", "burn") or (score["dtype"] == "bf16") != (self.dtype == "bf16"):
            sys.exit(f"dawnwatch scored on {score['engine']} in {score['dtype']}, which is not what is to be compared")
        began = score["evaluated_at"]
        return int(score["images"]) / contestant.seconds_running(began, began + score["eval_seconds"])

    def peak_mb(self) -> float:
        """Without the Python that describes a network, which runs once for a run and may be on another host."""
        own = self.evaluator.own_peak_mb() if sys.platform == "linux" else None
        self.evaluator.finish(kill=True)
        return own or self.evaluator.peak_mb


def write_later_checkpoints(first: Path, later: list[Path]) -> None:
    run([sys.executable, ROOT / "scripts/nudge_weights.py", first, *later])


def training_flags(work: Work) -> list[object]:
    return ["--recipe", work.recipe] if work.recipe else ["--model", work.model, "--base_learning_rate", 0.001]


def scoring_flags(work: Work) -> list[object]:
    network = ["--network", f"timm:{work.model}", "--python", sys.executable] if work.form == "safetensors" else []
    return [*network, *PREPROCESSING]


def worker(job: dict[str, Any]) -> list[object]:
    return [sys.executable, ROOT / "scripts/peer_worker.py", json.dumps(job)]


def flops_per_image(work: Work, job: dict[str, Any]) -> float:
    """Also writes the files that the peers and dawnwatch load."""
    forward = float(run(worker(job | {"peer": "export", "batch": 2})).output.split()[-1])
    # A backward pass costs twice as much as a forward one.
    return 3 * forward if work.training else forward


def start_peers(work: Work, job: dict[str, Any], wanted: Sequence[str] = tuple(LAYOUTS)) -> dict[str, Peer]:
    """Only PyTorch takes part in training, or on a GPU. ONNX Runtime has no bf16."""
    is_alone = work.training or job["device"] != "cpu"
    names = ["PyTorch"] if is_alone else [name for name in wanted if job["dtype"] == "f32" or name != "ONNX Runtime"]
    streams = [1] if is_alone else sorted({1, job["threads"]})
    peers = {}
    for name in names:
        settings = product(work.batches, LAYOUTS[name], streams)
        choices = [{"batch": batch, "layout": layout, "streams": count} for batch, layout, count in settings]
        peers[name] = Peer(job | {"peer": name}, choices)
    return peers


def job_for(work: Work, folder: Path, threads: int, device: str = "cpu", dtype: str = "f32") -> dict[str, Any]:
    folder.mkdir()
    files = {form: str(folder / f"model.{form}") for form in ("onnx", "safetensors")}
    return asdict(work) | files | {"threads": threads, "device": device, "dtype": dtype}


def compare(name: str, folder: Path, options: argparse.Namespace, peak_gflops: float) -> str:
    work = WORKS[name]
    job = job_for(work, folder, options.threads, options.device, options.dtype)
    flops = flops_per_image(work, job)
    flags: list[object] = ["--threads", options.threads, "--device", options.device, "--image_size", work.size]
    ours = (
        OurTraining(work, folder, flags, options.dtype) if work.training else OurScoring(work, folder, flags, options)
    )
    peers = start_peers(work, job, options.peers)
    peer_starts = {who: partial(peer.start, options.seconds) for who, peer in peers.items()}
    speeds: dict[str, list[float]] = {who: [] for who in ["dawnwatch", *peers]}
    for _ in range(options.rounds):
        finished = run_in_turns({"dawnwatch": ours.start, **peer_starts})
        speeds["dawnwatch"].append(ours.speed(finished["dawnwatch"]))
        for who, peer in peers.items():
            speeds[who].append(peer.speed(finished[who]))

    typical = {who: median(values) for who, values in speeds.items()}
    ratios = [
        speeds["dawnwatch"][index] / max(speeds[peer][index] for peer in peers) for index in range(options.rounds)
    ]
    memory = {who: peer.peak_mb() for who, peer in peers.items()}
    cells = [name, *(f"{typical[who]:.1f}" if who in typical else "" for who in ["dawnwatch", *LAYOUTS])]
    cells.append(f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})")
    cells.append(f"{typical['dawnwatch'] * flops / peak_gflops / 1e9:.0%}" if options.device == "cpu" else "")
    cells.append(f"{ours.peak_mb():.0f} / {min(memory.values()):.0f}")
    return f"| {' | '.join(cells)} |"


def fma_peak(threads: int, folder: Path) -> float:
    """GFLOP/s of `threads` cores at once."""
    program = folder / "fma_peak"
    run(["cc", "-O3", "-march=native", "-ffp-contract=fast", ROOT / "scripts/fma_peak.c", "-o", program])
    totals = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(3):
            copies = pool.map(run, [[program]] * threads)
            totals.append(sum(float(copy.output) for copy in copies))
    return max(totals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--peers", nargs="+", choices=LAYOUTS, default=list(LAYOUTS), help="for scoring on the CPU")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="about how long a peer runs in a round")
    parser.add_argument("--device", choices=["cpu", "wgpu", "cuda"], default="cpu", help="PyTorch's GPU is CUDA")
    parser.add_argument("--dtype", choices=["f32", "bf16"], default="f32")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        peak = fma_peak(options.threads, Path(scratch))
        print(f"Images/s on {options.threads} threads, whose FMA peak is {peak:.0f} GFLOP/s.\n")
        print(f"| Work | dawnwatch | {' | '.join(LAYOUTS)} | To the fastest | Of FMA peak | Peak MB, ours / least |")
        print("|---" * 8 + "|")
        for name in options.work:
            print(compare(name, Path(scratch) / name, options, peak), flush=True)


if __name__ == "__main__":
    main()
