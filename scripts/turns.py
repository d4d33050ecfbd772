"""Fair timing on a noisy machine: the contestants take turns on its cores, a fraction of a second each."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

TURN_SECONDS = 0.25


def family(pid: int) -> list[int]:
    """A process and, on Linux, its children: mpirun's ranks do not stop when it does."""
    with suppress(OSError):
        return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
    return [pid]


@dataclass
class Contestant:
    processes: Sequence[subprocess.Popen[str]]
    is_done: Callable[[], bool]
    # In Unix seconds.
    turns: list[tuple[float, float]] = field(default_factory=list)

    def send(self, number: signal.Signals) -> None:
        for process in self.processes:
            if process.returncode is None:
                for member in family(process.pid):
                    with suppress(ProcessLookupError):
                        os.kill(member, number)

    def seconds(self, began: float, ended: float) -> float:
        """How much of this span was its own."""
        return sum(max(0.0, min(ended, end) - max(began, start)) for start, end in self.turns)


def race(starts: Mapping[str, Callable[[], Contestant]]) -> dict[str, Contestant]:
    """Starts each contestant in its first turn, and leaves it stopped after its last."""
    contestants: dict[str, Contestant] = {}
    running = list(starts)
    while running:
        for name in list(running):
            began = time.time()
            if name not in contestants:
                contestants[name] = starts[name]()
            contestant = contestants[name]
            contestant.send(signal.SIGCONT)
            time.sleep(TURN_SECONDS)
            if contestant.is_done():
                running.remove(name)
            contestant.send(signal.SIGSTOP)
            contestant.turns.append((began, time.time()))
    return contestants
