"""Runs the evaluator, and notes when its rows appear."""

import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from measuring import binary


@dataclass(frozen=True)
class Row:
    epoch: float
    hours: str
    top1: float


def parse_rows(text: str) -> list[Row]:
    whole_lines = text.split("\n")[:-1]
    fields = [line.split("\t") for line in whole_lines if not line.startswith("epoch\t")]
    return [Row(float(epoch), hours, float(top1)) for epoch, hours, top1, _ in fields]


def read_rows(path: Path) -> list[Row]:
    try:
        return parse_rows(path.read_text())
    except FileNotFoundError:
        return []


class Evaluation:
    """It runs in `folder`, and leaves its output there as NAME.out and NAME.err."""

    def __init__(self, name: str, flags: Sequence[str], folder: Path) -> None:
        self.stdout = folder / f"{name}.out"
        self.stderr = folder / f"{name}.err"
        self.rows: list[Row] = []
        self.row_times: list[float] = []
        self.was_stopped = False
        with self.stdout.open("w") as stdout, self.stderr.open("w") as stderr:
            command = [str(binary("evaluator").resolve()), *flags]
            self.process = subprocess.Popen(command, cwd=folder, stdout=stdout, stderr=stderr)

    def observe(self) -> None:
        now = time.monotonic()
        self.rows = parse_rows(self.stdout.read_text())
        self.row_times += [now] * (len(self.rows) - len(self.row_times))

    def is_running(self) -> bool:
        return self.process.poll() is None

    def stop(self) -> None:
        if self.is_running():
            self.was_stopped = True
            self.process.terminate()
            try:
                self.process.wait(30)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()

    def log(self) -> list[str]:
        return self.stderr.read_text(errors="replace").splitlines()

    def last_message(self) -> str:
        lines = self.log()
        return lines[-1] if lines else "no message"
