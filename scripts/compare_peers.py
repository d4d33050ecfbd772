"""Measures dawnwatch beside PyTorch, ONNX Runtime and OpenVINO: f32, the same threads, interleaved.

Each peer first tries its batch sizes and layouts, and then runs with its best. The peers compute on one batch
that is already in memory. dawnwatch is timed as it is used: training includes its input pipeline, and scoring
includes reading and preparing each checkpoint.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from measuring import ROOT, binary, run, write_noise


@dataclass(frozen=True)
class Work:
    model: str
    size: int
    training: bool
    # For scoring, the batch sizes that the peers may choose from.
    batches: tuple[int, ...]
    # Training steps, or validation images, in one timing of dawnwatch on two cores.
    amount: int


WORKS = {
    "score-resnet50": Work("resnet50", 224, False, (1, 8), 200),
    "score-resnet18": Work("resnet18", 224, False, (1, 8), 500),
    "score-resnet56": Work("resnet56", 32, False, (8, 32, 128), 5000),
    "train-resnet56": Work("resnet56", 32, True, (128,), 12),
    "train-resnet50": Work("resnet50", 224, True, (16,), 4),
}
VARIANTS = {"PyTorch": ("channels_last", "contiguous"), "ONNX Runtime": ("",), "OpenVINO": ("streams", "latency")}
# Images per second, and peak memory in MB.
Sample = tuple[float, float]


class Comparison:
    def __init__(self, work: Work, folder: Path, options: argparse.Namespace) -> None:
        self.work, self.folder, self.options = work, folder, options
        self.hardware = ["--threads", options.threads, "--device", options.device, "--model_dir", folder / "run"]
        batch, images = (work.batches[0], 10) if work.training else (2, work.amount)
        data = write_noise(folder / "data", work.size, 10 * batch, images)
        self.train = [binary("trainer"), *self.hardware, "--data_dir", data, "--model", work.model]
        self.train += ["--image_size", work.size, "--train_batch_size", batch, "--base_learning_rate", 0.001]
        self.flops = self.peer({"peer": "export", "batch": 2}, 0)[0] * (3 if work.training else 1)

    def peer(self, choice: dict[str, Any], seconds: float) -> Sample:
        job = asdict(self.work) | choice | {"seconds": seconds, "onnx": str(self.folder / "model.onnx")}
        job |= {"threads": self.options.threads, "device": self.options.device}
        finished = run([sys.executable, ROOT / "scripts/peer_worker.py", json.dumps(job)])
        return float(finished.output.split()[-1]), finished.peak_mb

    def best_choice(self, peer: str) -> dict[str, Any]:
        choices = [{"peer": peer, "batch": b, "variant": v} for b in self.work.batches for v in VARIANTS[peer]]
        return max(choices, key=lambda choice: self.peer(choice, 1)[0])

    def ours(self) -> Sample:
        run_dir = self.folder / "run"
        shutil.rmtree(run_dir, ignore_errors=True)
        if self.work.training:
            steps = ["--train_steps", self.work.amount + 1, "--save_checkpoints_steps", 10**6, "--log_steps", 1]
            finished = run([*self.train, *steps])
            lines = map(json.loads, (run_dir / "train/journal.jsonl").read_text().splitlines())
            # As for the peers, the first step is a warm-up.
            speeds = [line["images_per_second"] for line in lines if line["event"] == "progress"][1:]
            return len(speeds) / sum(1 / speed for speed in speeds), finished.peak_mb
        run([*self.train, "--train_steps", 2, "--save_checkpoints_steps", 1])
        finished = run([binary("evaluator"), *self.hardware])
        # The first checkpoint fills the image cache.
        score = json.loads((run_dir / "eval/scores/2.json").read_text())
        return score["images"] / score["eval_seconds"], finished.peak_mb

    def samples(self) -> dict[str, list[Sample]]:
        peers = ["PyTorch"] if self.work.training or self.options.device != "cpu" else list(VARIANTS)
        choices = {peer: self.best_choice(peer) for peer in peers}
        print(f"  the peers' best settings: {list(choices.values())}", file=sys.stderr)
        samples: dict[str, list[Sample]] = {name: [] for name in ["dawnwatch", *peers]}
        for _ in range(self.options.rounds):
            samples["dawnwatch"].append(self.ours())
            for peer, choice in choices.items():
                samples[peer].append(self.peer(choice, self.options.seconds))
        return samples


def fma_peak(threads: int, folder: Path) -> float:
    """GFLOP/s of `threads` cores at once."""
    program = folder / "fma_peak"
    run(["cc", "-O3", "-march=native", "-ffp-contract=fast", ROOT / "scripts/fma_peak.c", "-o", program])
    with ThreadPoolExecutor(threads) as pool:
        return max(sum(pool.map(lambda _: float(run([program]).output), range(threads))) for _ in range(3))


def row(name: str, samples: dict[str, list[Sample]], share_per_image: float | None) -> str:
    speed = {who: median(speed for speed, _ in runs) for who, runs in samples.items()}
    fastest = max((peer for peer in speed if peer != "dawnwatch"), key=lambda peer: speed[peer])
    ratios = [ours[0] / theirs[0] for ours, theirs in zip(samples["dawnwatch"], samples[fastest], strict=True)]
    memory = [f"{median(peak for _, peak in samples[who]):.0f}" for who in ("dawnwatch", "PyTorch")]
    cells = [name, *(f"{speed[who]:.1f}" if who in speed else "" for who in ["dawnwatch", *VARIANTS])]
    cells.append(f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})")
    cells += [f"{speed['dawnwatch'] * share_per_image:.0%}" if share_per_image else "", " / ".join(memory)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="the least time of one peer's timing")
    parser.add_argument("--device", choices=["cpu", "wgpu", "cuda"], default="cpu", help="PyTorch's GPU is CUDA")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        peak = fma_peak(options.threads, Path(scratch))
        print(f"Images/s on {options.threads} threads, whose FMA peak is {peak:.0f} GFLOP/s.\n")
        print(f"| Work | dawnwatch | {' | '.join(VARIANTS)} | To the fastest | Of FMA peak | Peak MB, ours / PyTorch |")
        print("|---" * 8 + "|")
        for name in options.work:
            comparison = Comparison(WORKS[name], Path(scratch) / name, options)
            share = comparison.flops / peak / 1e9 if options.device == "cpu" else None
            print(row(name, comparison.samples(), share), flush=True)


if __name__ == "__main__":
    main()
