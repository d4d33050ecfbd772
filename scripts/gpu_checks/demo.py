"""The demo beside an evaluator on the same device, through a kill and a resume."""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .bench import Bench, Failure, Network, checked_log, read_score

CHECKPOINTS = 6
LOWEST_TOP1 = 90
# Of the demo's thousand validation images.
MOST_IMAGES_APART = 5


@contextmanager
def started(bench: Bench, log: Path, *words: object) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as file:
        process = subprocess.Popen(bench.command(*words), stdout=subprocess.DEVNULL, stderr=file)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def check_demo(bench: Bench, tiny_network: Network | None) -> dict[str, Any]:
    """A tiny network takes the demo's place on a software driver, and is not expected to learn."""
    folder = bench.new_folder()
    run = folder / "run"
    train = ["train", run, *bench.on_one_device]
    if tiny_network:
        train += ["--init_checkpoint", bench.weights(tiny_network), "--image_size", tiny_network.size]
        train += ["--train_batch_size", tiny_network.training_batch, "--optimizer", "sgd"]
        train += ["--train_steps", 10 * CHECKPOINTS, "--save_checkpoints_steps", 10]
    with started(bench, folder / "evaluator.log", "eval", run, *bench.on_device) as evaluator:
        with started(bench, folder / "trainer.log", *train) as trainer:
            while not any(run.glob("model.ckpt-*.safetensors")) and trainer.poll() is None:
                time.sleep(min(0.002, bench.seconds_left()))
            checked_log(trainer.poll() or 0, (folder / "trainer.log").read_text())
        resumed = re.search(r"resuming from step (\d+)", bench.run(*train))
        if not resumed:
            raise Failure("the trainer ended before it could be killed, or did not resume")
        while evaluator.poll() is None:
            time.sleep(min(0.1, bench.seconds_left()))
        checked_log(evaluator.returncode, (folder / "evaluator.log").read_text())

    steps = sorted(int(path.stem.removeprefix("model.ckpt-")) for path in run.glob("model.ckpt-*.safetensors"))
    rows = (run / "results.tsv").read_text().splitlines()[1:]
    if not len(rows) == len(steps) == CHECKPOINTS:
        raise Failure(f"{len(steps)} checkpoints have {len(rows)} rows, and there should be {CHECKPOINTS}")
    last = read_score(run, steps[-1], "burn")
    bench.run("eval", run, "--device", "cpu", "--eval_name", "cpu", "--latest_only")
    on_cpu = json.loads((run / f"eval_cpu/scores/{steps[-1]}.json").read_text())
    top1 = 100 * last["top1_correct"] / last["images"]
    if abs(last["top1_correct"] - on_cpu["top1_correct"]) > MOST_IMAGES_APART:
        raise Failure(f"{last['top1_correct']} images are right, and {on_cpu['top1_correct']} on the CPU")
    if top1 < LOWEST_TOP1 and not tiny_network:
        raise Failure(f"top-1 is {top1:.1f}%, and should be {LOWEST_TOP1}% or more")
    return {"summary": f"resumed from step {resumed[1]}, top-1 {top1:.1f}%", "top1": top1}
