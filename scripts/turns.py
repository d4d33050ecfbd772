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


def with_children(pid: int) -> list[int]:
    """A process and, on Linux, its children. They need their own signals: mpirun's ranks do not pause when it does."""
    with suppress(OSError):
        return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
    return [pid]


@dataclass
class Contestant:
    processes: Sequence[subprocess.Popen[str]]
    is_done: Callable[[], bool]
    # When each of its turns began and ended, in Unix seconds.
    turns: list[tuple[float, float]] = field(default_factory=list)

    def send_signal(self, number: signal.Signals) -> None:
        for process in self.processes:
            if process.returncode is not None:
                continue
            for pid in with_children(process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def seconds_running(self, began: float, ended: float) -> float:
        """How long it ran between these two Unix times, without the time that it was paused."""
        return sum(max(0.0, min(ended, end) - max(began, start)) for start, end in self.turns)


def run_in_turns(starts: Mapping[str, Callable[[], Contestant]]) -> dict[str, Contestant]:
    """Starts each contestant in its first turn, and leaves it stopped after its last."""
    contestants: dict[str, Contestant] = {}
    running = list(starts)
    while running:
        for name in list(running):
            began = time.time()
            if name not in contestants:
                contestants[name] = starts[name]()
            contestant = contestants[name]
            contestant.send_signal(signal.SIGCONT)
            time.sleep(TURN_SECONDS)
            if contestant.is_done():
                running.remove(name)
            contestant.send_signal(signal.SIGSTOP)
            contestant.turns.append((began, time.time()))
    return contestants
