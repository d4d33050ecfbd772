"""Times ten ResNet-18 checkpoints over 1,000 JPEG files, from process start to last row, beside a timm loop."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from measuring import ROOT, Background, binary, link_images, run


def timed(command: list[object], lines: int) -> tuple[list[str], float, float]:
    """The first lines of output, the seconds until the last of them, and the peak memory."""
    began, program = time.perf_counter(), Background(command)
    rows = [program.hear() for _ in range(lines)]
    seconds = time.perf_counter() - began
    program.finish()
    return rows, seconds, program.peak_mb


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
        steps = ["--image_size", 224, "--batch_size", 4, "--train_steps", 10, "--save_checkpoints_steps", 1]
        run([binary("trainer"), *common, "--data_dir", folder / "data", "--recipe", "photos", *steps])

        rows, ours, our_memory = timed([binary("evaluator"), *common], 11)
        loop = [sys.executable, ROOT / "scripts/timm_loop.py", folder / "run", images, options.threads]
        accuracies, theirs, their_memory = timed(loop, 10)
    worst = max(abs(float(row.split()[2]) - float(top1)) for row, top1 in zip(rows[1:], accuracies, strict=True))
    print(f"dawnwatch {ours:.0f} s and {our_memory:.0f} MB; timm {theirs:.0f} s and {their_memory:.0f} MB")
    print(f"{theirs / ours:.2f} times as fast; top-1 differs by at most {worst:.2f} points")


if __name__ == "__main__":
    main()
