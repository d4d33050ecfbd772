"""Measures what one evaluator saves on a sweep, and what a thousand finished runs cost it. Linux only."""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from measure_watching import cpu_seconds
from measuring import binary, link_images, run

RUNS = 6
EPOCHS = 3
IDLE_SECONDS = 60


def write_timm_runs(folder: Path, data: Path) -> None:
    """ResNet-18, in a process of its own, since a child's peak memory includes its parent's."""
    if os.fork():
        assert os.wait()[1] == 0
        return
    import timm
    import torch

    for seed in range(RUNS):
        (folder / str(seed)).mkdir(parents=True)
        args = Namespace(model="resnet18", data_dir=str(data), epochs=EPOCHS, seed=seed)
        for epoch in range(EPOCHS):
            weights = timm.create_model("resnet18", num_classes=10).state_dict()
            record = {"arch": "resnet18", "version": 2, "epoch": epoch, "args": args, "state_dict": weights}
            torch.save(record, folder / f"{seed}/checkpoint-{epoch}.pth.tar")
    os._exit(0)


def cost_of(groups: Sequence[Sequence[Path]], outputs: Path) -> tuple[float, float]:
    """One evaluator for each group, all at once, beside runs that are live. Their CPU seconds and summed peak MB."""
    shutil.rmtree(outputs, ignore_errors=True)
    last = [run / f"checkpoint-{EPOCHS - 1}.pth.tar" for group in groups for run in group]
    for path in last:
        path.rename(path.with_name("later"))
    commands = [
        [str(binary("dawnwatch")), "eval", *map(str, group), f"--output_dir={outputs / group[0].name}"]
        for group in groups
    ]
    processes = [
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for command in commands
    ]
    while len(list(outputs.rglob("results.tsv"))) < RUNS:
        time.sleep(0.5)
    for path in last:
        path.with_name("later").rename(path)
    endings = [os.wait4(process.pid, 0) for process in processes]
    assert all(status == 0 for _, status, _ in endings)
    assert [table.read_text().count("\n") for table in outputs.rglob("results.tsv")] == [EPOCHS + 1] * RUNS
    return sum(it.ru_utime + it.ru_stime for *_, it in endings), sum(it.ru_maxrss for *_, it in endings) / 1024


def six_runs(folder: Path, photographs: Path, images: int) -> None:
    link_images(photographs, folder / "data/validation", images)
    write_timm_runs(folder / "sweep", folder / "data")
    runs = sorted((folder / "sweep").iterdir())
    six_cpu, six_mb = cost_of([[path] for path in runs], folder / "out")
    one_cpu, one_mb = cost_of([runs], folder / "out")
    print(f"{RUNS} runs of ResNet-18 on {images} images, by one evaluator against {RUNS}:")
    print(f"  CPU time {one_cpu:.1f} s against {six_cpu:.1f} s ({one_cpu / six_cpu:.2f})")
    print(f"  memory {one_mb:.0f} MB against {six_mb:.0f} MB ({one_mb / six_mb:.2f})", flush=True)


def many_runs(folder: Path, count: int, epochs: int = 10) -> None:
    """Runs of `dawnwatch run`, on 1,000 images in ten classes. Each recipe has five seeds."""
    import numpy as np
    from given_logits import add_pass

    random, labels = np.random.default_rng(0), np.arange(1000) % 10
    for number in range(count):
        settings = {"shown": {"lr": str(number // 5)}, "seeds": {"seed": str(number % 5)}}
        for epoch in range(1, epochs + 1):
            logits = 2 * epoch / epochs * np.eye(10)[labels] + random.standard_normal((1000, 10))
            add_pass(folder / f"run-{number}", epoch, logits, labels, settings=settings)
        (folder / f"run-{number}/DONE").touch()
    print(f"{count} finished runs of {epochs} epochs:")
    print(f"  scored in {run([binary('dawnwatch'), 'eval', folder, '--once']).seconds:.1f} s")
    print(f"  listed and reported in {run([binary('dawnwatch'), 'report', folder]).seconds:.1f} s", flush=True)

    for name in ("live-1", "live-2"):
        add_pass(folder / name, 1, logits, labels)
    evaluator = subprocess.Popen(
        [binary("dawnwatch"), "eval", folder], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        began = time.monotonic()
        assert evaluator.stdout and evaluator.stdout.readline()
        print(f"  beside two live runs, the first row comes after {time.monotonic() - began:.1f} s")
        time.sleep(IDLE_SECONDS)
        before = cpu_seconds(evaluator.pid)
        time.sleep(IDLE_SECONDS)
        print(f"  and it idles at {(cpu_seconds(evaluator.pid) - before) / IDLE_SECONDS:.2%} of a core")
    finally:
        evaluator.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photographs", type=Path, help="for the six runs, which are left out without it")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=1000, help="0 leaves those out")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DAWNWATCH_CACHE"] = f"{scratch}/cache"
        if args.photographs:
            six_runs(Path(scratch, "six"), args.photographs, args.images)
        if args.runs:
            many_runs(Path(scratch, "many"), args.runs)


if __name__ == "__main__":
    main()
