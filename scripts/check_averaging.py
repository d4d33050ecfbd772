"""Checks on CIFAR-10 how much sooner `--average` reaches what a run reaches, and what it exports.

The runs are kept in the work folder, so a second call trains nothing.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from measuring import binary, run

STEPS = ["--recipe=small", "--model=resnet20"]
SCHEDULES = {
    "fast": ["--recipe=cifar10-fast"],
    "step": [*STEPS, "--phases=0:16", "--train_epochs=40", "--lr_schedule=1:1,0.1:20,0.01:30"],
    "step-resized": [*STEPS, "--train_epochs=20", "--lr_schedule=1:1,0.1:10,0.01:15"],
}
SHARES = [0.5, 0.6, 0.7, 0.8]


def work_until(points: list[Any], target: float) -> float:
    """In pixels trained on, which stand for time on a machine that is doing nothing else."""
    work, epoch = 0.0, 0.0
    for point in points:
        work, epoch = work + (point["epoch"] - epoch) * point["image_size"] ** 2, point["epoch"]
        if point["top1"] >= target:
            return float(work)
    return float("inf")


def savings(report: Any) -> list[float]:
    """For each target, the share of the run's work up to it that the average saves."""
    points = report["points"]
    targets = [max(point["top1"] for point in points[: round(share * len(points))]) for share in SHARES]
    return [1 - work_until(report["average"]["points"], it) / work_until(points, it) for it in targets]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path, help="a folder with CIFAR-10's binary files")
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dtype", default="fp32", help="what cifar10-fast is trained in")
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=["fast", "step"])
    args = parser.parse_args()
    dawnwatch, saved = binary("dawnwatch"), {name: list[float]() for name in args.schedules}
    for name in args.schedules:
        for seed in range(args.seeds):
            folder, dtype = args.work / f"{name}-{seed}", args.dtype if name == "fast" else "fp32"
            run(
                [
                    dawnwatch,
                    "train",
                    folder,
                    "--data_dir",
                    args.cifar10,
                    "--seed",
                    seed,
                    "--dtype",
                    dtype,
                    *SCHEDULES[name],
                ]
            )
            run([dawnwatch, "eval", folder, "--once", "--average"])
            (report,) = json.loads(run([dawnwatch, "report", folder, "--format=json"]).output)
            saved[name] += savings(report)
            exported = run([dawnwatch, "eval", "--checkpoint", folder / "export/best", "--data_dir", args.cifar10])
            top1, best = float(exported.output.splitlines()[1].split()[2]), report["best"]["top1"]
            shares = ", ".join(f"{share:.0%}" for share in savings(report))
            print(f"{folder.name}: sooner by {shares}; the export scores {top1:.2f}, the best checkpoint {best:.2f}")
            assert top1 >= report["best"]["top1_interval"][0]
    for name, shares_saved in [*saved.items(), ("all", sum(saved.values(), []))]:  # noqa: RUF017
        print(f"{name}: {statistics.median(shares_saved):.1%} sooner in the median")


if __name__ == "__main__":
    main()
