"""What the benchmark scripts share."""

import atexit
import json
import os
import select
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from turns import Contestant, run_in_turns

ROOT = Path(__file__).resolve().parent.parent
# With a size, they leave nothing to be assumed for bare weights, whose scores would otherwise get no row.
PREPROCESSING = ["--crop_pct=1", "--interpolation=bilinear", "--mean=0.485,0.456,0.406", "--std=0.229,0.224,0.225"]


@dataclass(frozen=True)
class Finished:
    output: str
    log: str
    seconds: float
    peak_mb: float


def binary(name: str) -> Path:
    path = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release" / name
    if not path.exists():
        sys.exit(f"{path} is missing; run `cargo build --release` first")
    return path


class Background:
    """A child process, read and written by lines. It ends with the script, and its failure ends the script."""

    def __init__(self, command: Sequence[object]) -> None:
        self.name = command[0]
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.peak_mb = 0.0
        words = [str(word) for word in command]
        self.process = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log, text=True
        )
        atexit.register(self.process.kill)

    def write_line(self, line: object) -> None:
        print(line, file=self.process.stdin, flush=True)

    def has_output(self) -> bool:
        """Also true once it has ended."""
        assert self.process.stdout
        return bool(select.select([self.process.stdout], [], [], 0)[0])

    def read_line(self) -> str:
        assert self.process.stdout
        line: str = self.process.stdout.readline()
        if not line:
            self.finish()
        return line

    def own_peak_mb(self) -> float:
        """So far, and without its children. It needs Linux."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 2**10

    def finish(self, kill: bool = False) -> str:
        """Waits for its end, and returns the rest of its output."""
        assert self.process.stdin and self.process.stdout
        os.kill(self.process.pid, signal.SIGKILL if kill else signal.SIGCONT)
        self.process.stdin.close()
        output: str = self.process.stdout.read()
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        self.peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        if self.process.returncode != 0 and not kill:
            self.log.seek(0)
            sys.exit(f"{self.name} failed:\n{self.log.read()}")
        return output


def run(command: Sequence[object]) -> Finished:
    began = time.perf_counter()
    program = Background(command)
    output = program.finish()
    seconds = time.perf_counter() - began
    program.log.seek(0)
    return Finished(output, program.log.read(), seconds, program.peak_mb)


class Training:
    """A run of the trainer, timed from the end of its first step to the end of its last."""

    def __init__(
        self,
        model_dir: Path,
        flags: Sequence[object],
        evaluator_flags: Sequence[object] = (),
        launcher: Sequence[object] = (),
    ) -> None:
        self.model_dir = model_dir
        self.flags = flags
        self.evaluator_flags = evaluator_flags
        self.launcher = launcher

    def start(self) -> Contestant:
        shutil.rmtree(self.model_dir, ignore_errors=True)
        common = ["--model_dir", self.model_dir]
        self.trainer = Background([*self.launcher, binary("trainer"), *common, "--log_steps", 1, *self.flags])
        self.evaluators: list[Background] = []
        if self.evaluator_flags:
            self.evaluators.append(Background([binary("evaluator"), *common, *self.evaluator_flags]))
        return Contestant([program.process for program in [self.trainer, *self.evaluators]], self.trainer.has_output)

    def steps_per_second(self, contestant: Contestant) -> float:
        """Also ends the processes."""
        self.trainer.finish()
        for evaluator in self.evaluators:
            evaluator.finish(kill=True)
        began = float((self.model_dir / "START").read_text())
        lines = map(json.loads, (self.model_dir / "train/journal.jsonl").read_text().splitlines())
        ends = [began + line["train_seconds"] for line in lines if line["event"] == "progress"]
        return (len(ends) - 1) / contestant.seconds_running(ends[0], ends[-1])


def seconds_per_step(trainings: Mapping[str, Training]) -> dict[str, float]:
    finished = run_in_turns({name: training.start for name, training in trainings.items()})
    return {name: 1 / training.steps_per_second(finished[name]) for name, training in trainings.items()}


def hold_back_checkpoints(model_dir: Path, steps: range) -> list[Path]:
    """Makes a run look unfinished, with these checkpoints moved beside it."""
    (model_dir / "DONE").unlink()
    (model_dir / "train/journal.jsonl").unlink()
    moved = []
    for step in steps:
        name = f"model.ckpt-{step}.safetensors"
        (model_dir / name).rename(model_dir.parent / name)
        moved.append(model_dir.parent / name)
    return moved


def link_images(source: Path, folder: Path, count: int) -> Path:
    """Ten classes of `count` files in all, which repeat the JPEG or PNG files under `source`."""
    # The list is kept short, because a child's peak memory includes what this process held when it started the child.
    found = (Path(root, name) for root, _, names in os.walk(source.resolve()) for name in sorted(names))
    files = list(islice((path for path in found if path.suffix.lower() in (".jpg", ".jpeg", ".png")), 2000))
    if not files:
        sys.exit(f"{source} holds no JPEG or PNG files")
    for label in range(10):
        (folder / str(label)).mkdir(parents=True)
    for index, path in enumerate(islice(cycle(files), count)):
        (folder / f"{index % 10}/{index}{path.suffix}").symlink_to(path)
    return folder


def write_noise(folder: Path, size: int, train_images: int, validation_images: int) -> Path:
    """An IDX data set of random pixels in ten classes."""
    folder.mkdir(parents=True)
    for part, count in (("train", train_images), ("t10k", validation_images)):
        with (folder / f"{part}-images-idx3-ubyte").open("wb") as images:
            images.write(struct.pack(">4I", 0x803, count, size, size))
            images.writelines(os.urandom(size * size) for _ in range(count))
        labels = bytes(9 - index % 10 for index in range(count))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels)
    return folder
