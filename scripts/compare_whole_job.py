"""Times ten ResNet-18 checkpoints over 1,000 JPEG files, from process start to last row, beside a timm loop."""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from measuring import ROOT, Background, binary, link_images, run


@dataclass(frozen=True)
class Timing:
    rows: list[str]
    seconds: float
    peak_mb: float


def timed(command: list[object], lines: int) -> Timing:
    """Times a command until it has printed this many lines."""
    began = time.perf_counter()
    program = Background(command)
    rows = [program.read_line() for _ in range(lines)]
    seconds = time.perf_counter() - began
    program.finish()
    return Timing(rows, seconds, program.peak_mb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with JPEG photographs, which are repeated if need be")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        link_images(options.photos, folder / "data/train", 100)
        images = link_images(options.photos, folder / "data/val", 1000)
        common = ["--model_dir", folder / "run", "--device", "cpu", "--threads", options.threads]
        steps = ["--image_size", 224, "--train_batch_size", 4, "--train_steps", 10, "--save_checkpoints_steps", 1]
        run([binary("trainer"), *common, "--data_dir", folder / "data", "--recipe", "photos", *steps])

        # A header, and ten rows.
        ours = timed([binary("evaluator"), *common], lines=11)
        loop = [sys.executable, ROOT / "scripts/timm_loop.py", folder / "run", images, options.threads]
        theirs = timed(loop, lines=10)
    our_top1 = [float(row.split()[2]) for row in ours.rows[1:]]
    their_top1 = [float(row) for row in theirs.rows]
    worst = max(abs(our - their) for our, their in zip(our_top1, their_top1, strict=True))
    print(f"dawnwatch {ours.seconds:.0f} s and {ours.peak_mb:.0f} MB; ", end="")
    print(f"timm {theirs.seconds:.0f} s and {theirs.peak_mb:.0f} MB")
    print(f"{theirs.seconds / ours.seconds:.2f} times as fast; top-1 differs by at most {worst:.2f} points")


if __name__ == "__main__":
    main()
