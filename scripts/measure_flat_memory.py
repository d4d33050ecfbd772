"""The evaluator's peak memory early and late in a run of many checkpoints, for compare_peers.py's timm networks."""

import argparse
import os
import tempfile
from pathlib import Path

from compare_peers import WORKS, flops_per_image, job_for, scoring_flags, write_later_checkpoints
from measuring import Background, binary, write_noise

EARLY = 10
IMAGES = 10


def measure(name: str, folder: Path, checkpoints: int) -> str:
    work = WORKS[name]
    flops_per_image(work, job_for(work, folder, os.cpu_count() or 1))
    (folder / "run").mkdir()
    # An evaluator compares a checkpoint only with the last few.
    kinds = [folder / f"kind_{number}.{work.form}" for number in range(EARLY)]
    write_later_checkpoints(folder / f"model.{work.form}", kinds)
    for step in range(1, checkpoints + 1):
        os.link(kinds[step % EARLY], folder / f"run/epoch_{step}.{work.form}")
    data = write_noise(folder / "data", work.size, IMAGES, IMAGES)
    flags = ["--model_dir", folder / "run", "--data_dir", data, "--image_size", work.size, "--settle_secs", 0]
    evaluator = Background([binary("evaluator"), *flags, *scoring_flags(work)])
    # The header.
    evaluator.read_line()
    peaks = []
    for _ in range(checkpoints):
        evaluator.read_line()
        peaks.append(evaluator.own_peak_mb())
    evaluator.finish(kill=True)
    return f"| {name} | {peaks[EARLY - 1]:.0f} | {peaks[-1]:.0f} |"


def main() -> None:
    names = [name for name, work in WORKS.items() if work.form != "own"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=names, default=names)
    parser.add_argument("--checkpoints", type=int, default=200, help=f"at least {EARLY}")
    options = parser.parse_args()
    print(f"| Work | Peak MB after {EARLY} | After {options.checkpoints} |\n|---|---|---|")
    for name in options.work:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(name, Path(scratch) / name, options.checkpoints), flush=True)


if __name__ == "__main__":
    main()
