"""The evaluator that a `Run` starts beside the training."""

import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from ._command import command
from ._descriptors import keep_from_children
from ._messages import show

# Finished, finished with rows lost or unconfirmed, and finished short of the target. Its log has said which.
FINISHED = (0, 3, 5)
SECONDS_TO_END = 10


def relay(source: IO[str], stream: str) -> None:
    with source:
        for line in source:
            show(line, stream)


class Evaluator:
    def __init__(self, model_dir: Path, flags: Sequence[str]) -> None:
        # It ends when the pipe to its input closes, however this process ends. Ctrl-C is the training's to answer.
        self.process = subprocess.Popen(
            [command(), "evaluator", f"--model_dir={model_dir}", "--supervised", "--python", sys.executable, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        assert self.process.stdin
        self.lifeline = self.process.stdin
        keep_from_children(self.lifeline)
        streams = [(self.process.stdout, "stdout"), (self.process.stderr, "stderr")]
        self.relays = [threading.Thread(target=relay, args=pair, daemon=True) for pair in streams]
        try:
            for thread in self.relays:
                thread.start()
        except RuntimeError:
            # Newer Pythons start no thread while they exit.
            self.relays = []

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def was_killed(self) -> bool:
        return (self.process.poll() or 0) < 0

    def wait(self) -> bool:
        """Whether it has scored all that there is."""
        try:
            if not self.relays:
                # Or `communicate` would close it.
                self.process.stdin = None
                for text, stream in zip(self.process.communicate(), ("stdout", "stderr"), strict=True):
                    show(text, stream)
            return self.process.wait() in FINISHED
        finally:
            self.stop()

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.lifeline.close()
        for thread in self.relays:
            # A command that it started may still have the pipe.
            thread.join(SECONDS_TO_END)
