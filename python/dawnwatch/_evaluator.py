"""The evaluator that a `Run` starts beside the training."""

import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from ._command import command

# Finished, finished with a checkpoint lost, and finished short of the target.
FINISHED = (0, 3, 5)


def relay(source: IO[str], stream: str) -> None:
    """Through Python's own streams, which are the only ones that a notebook shows."""
    for line in source:
        print(line, end="", file=getattr(sys, stream), flush=True)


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
        streams = [(self.process.stdout, "stdout"), (self.process.stderr, "stderr")]
        self.relays = [threading.Thread(target=relay, args=pair, daemon=True) for pair in streams]
        for thread in self.relays:
            thread.start()

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def wait(self) -> bool:
        """Whether it has scored all that there is."""
        try:
            return self.process.wait() in FINISHED
        finally:
            self.stop()

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()
        for thread in self.relays:
            thread.join()
        for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
            if pipe:
                pipe.close()
