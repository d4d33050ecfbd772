"""Measures what a second evaluator, rank or replica gains, and what summing the gradients costs.

Needs two idle cores, Open MPI, and a build with `--features mpi`. Each figure is a median over the rounds.
"""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from measuring import Background, Training, binary, run, seconds_per_step
from turns import Contestant, run_in_turns

MPIRUN = ["mpirun", "--allow-run-as-root", "--bind-to", "none"]
MPIRUN += ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo", "-n"]


def start_evaluators(folder: Path, count: int) -> Contestant:
    output = folder / f"by{count}"
    shutil.rmtree(output, ignore_errors=True)
    flags = ["--model_dir", folder / "run", "--output_dir", output, "--threads", 1]
    if count > 1:
        flags.append("--shared")
    processes = [Background([binary("evaluator"), *flags]).process for _ in range(count)]
    return Contestant(processes, lambda: all(process.poll() is not None for process in processes))


def evaluators(folder: Path, options: argparse.Namespace) -> None:
    flags = ["--data_dir", options.cifar, "--model_dir", folder / "run", "--image_size", 32, "--train_steps", 24]
    run([binary("trainer"), *flags, "--save_checkpoints_steps", 3])
    print("| Eight ResNet-20 checkpoints | One evaluator | Two | Ratio |\n|---|---|---|---|")
    for number in range(1, options.rounds + 1):
        finished = run_in_turns({str(count): partial(start_evaluators, folder, count) for count in (1, 2)})
        one, two = (contestant.seconds_running(0, float("inf")) for contestant in finished.values())
        tables = {(folder / f"by{count}/results.tsv").read_text() for count in (1, 2)}
        assert [table.count("\n") for table in tables] == [9], "the tables should be whole, and equal"
        print(f"| Round {number} | {one:.1f} s | {two:.1f} s | {one / two:.2f} |", flush=True)


def replicas(folder: Path, options: argparse.Namespace) -> None:
    flags = ["--recipe", "cifar10-resnet56", "--data_dir", options.cifar, "--train_steps", 12]
    ways = {
        "One rank": Training(folder / "one", [*flags, "--threads", 1], launcher=[*MPIRUN, 1]),
        "Two ranks": Training(folder / "two", [*flags, "--threads", 1], launcher=[*MPIRUN, 2]),
        "Two CPU replicas": Training(folder / "replicas", [*flags, "--threads", 2, "--cpu_replicas", 2]),
        "One replica, two threads": Training(folder / "threads", [*flags, "--threads", 2]),
    }
    rounds = [seconds_per_step(ways) for _ in range(options.rounds)]
    print("| ResNet-56, batch 128 | Images/s | To one rank (range) |\n|---|---|---|")
    for name in ways:
        ratios = [times["One rank"] / times[name] for times in rounds]
        speed = median(128 / times[name] for times in rounds)
        print(f"| {name} | {speed:.0f} | {median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f}) |", flush=True)


def all_reduce(folder: Path, options: argparse.Namespace) -> None:
    """With tiny images, most of a step is spent summing the gradients."""
    flags = ["--recipe", "imagenet-resnet50", "--use_synthetic_data", "--image_size", 32, "--train_steps", 20]
    jobs = {
        str(ranks): Training(
            folder / str(ranks), [*flags, "--threads", 1, "--train_batch_size", 2 * ranks], launcher=[*MPIRUN, ranks]
        )
        for ranks in (1, 2)
    }
    rounds = [seconds_per_step(jobs) for _ in range(options.rounds)]
    extra = median(times["2"] - times["1"] for times in rounds)
    print(f"Summing ResNet-50's gradients between two ranks adds {extra * 1e3:.0f} ms to a step")


def main() -> None:
    parts = {part.__name__: part for part in (evaluators, replicas, all_reduce)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path, help="CIFAR-10, in any format")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
