"""Measures the evaluator's own costs: how soon it starts, what idling takes, and what many checkpoints add.

Linux only. 10,000 checkpoints need 11 GB in the temporary directory.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from measuring import binary, hold_back_checkpoints, run, write_noise


def train(folder: Path, checkpoints: int) -> Path:
    """A finished run of tiny steps, each one saved."""
    data = write_noise(folder / "data", size=8, train_images=20, validation_images=100)
    model_dir = folder / "run"
    flags = ["--train_batch_size", 2, "--train_steps", checkpoints, "--save_checkpoints_steps", 1]
    run([binary("trainer"), "--data_dir", data, "--model_dir", model_dir, "--base_learning_rate", 0.001, *flags])
    return model_dir


def start_evaluator(model_dir: Path) -> subprocess.Popen[str]:
    command = [binary("evaluator"), "--model_dir", model_dir]
    return subprocess.Popen(
        [str(word) for word in command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )


def cpu_seconds(process: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{process}/task").glob("*/schedstat")) / 1e9


def peak_mb(process: int) -> float:
    return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measure(folder: Path, count: int, arrivals: int = 20) -> str:
    """A backlog of `count` checkpoints, a pause, and then checkpoints that arrive one by one."""
    model_dir = train(folder, count + arrivals + 1)
    held = hold_back_checkpoints(model_dir, range(count + 1, count + arrivals + 2))
    evaluator = start_evaluator(model_dir)
    try:
        assert evaluator.stdout
        evaluator.stdout.readline()
        times = []
        memory = []
        for number in range(1, count + 1):
            evaluator.stdout.readline()
            times.append(time.perf_counter())
            if number in (10, count):
                memory.append(peak_mb(evaluator.pid))
        time.sleep(1)
        before = cpu_seconds(evaluator.pid)
        time.sleep(20)
        idle = (cpu_seconds(evaluator.pid) - before) / 20
        delays = []
        for step, path in enumerate(held[:-1], count + 1):
            time.sleep(0.3)
            arrived = time.time()
            os.rename(path, model_dir / path.name)
            evaluator.stdout.readline()
            delays.append(json.loads((model_dir / f"eval/scores/{step}.json").read_text())["evaluated_at"] - arrived)
    finally:
        evaluator.kill()
        evaluator.wait()
    return (
        f"| {count:,} | {(times[-1] - times[0]) / (count - 1) * 1e3:.1f} ms | {memory[0]:.1f} → {memory[1]:.1f} MB "
        f"| {idle:.2%} | {median(delays) * 1e3:.1f} ms, {max(delays) * 1e3:.1f} ms |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, nargs="+", default=[100, 1000, 10000], help="each above 10")
    counts = parser.parse_args().checkpoints
    print("| Checkpoints | Time for each | Peak memory, 10th → last | Of a core when idle | Start: median, worst |")
    print("|---" * 5 + "|")
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(Path(scratch), count), flush=True)


if __name__ == "__main__":
    main()
