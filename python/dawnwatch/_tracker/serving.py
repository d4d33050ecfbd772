"""Taking rows from the evaluator as lines of JSON, and sending them until the tracker has them."""

import importlib
import json
import os
import re
import signal
import sys
import textwrap
import threading
from typing import Any

from .table import Destination, Row, Table

# The exit statuses. `tracker_process.rs` knows the second.
UNSENT, HOPELESS = 1, 3
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 30.0
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


class Remarks:
    """To the evaluator's log. What a client prints goes nowhere."""

    def __init__(self) -> None:
        self.output = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def say(self, text: str, kind: str = "info") -> None:
        without_passwords = re.sub(r"://[^/@\s]*@", "://", text)
        print(json.dumps({kind: " ".join(without_passwords.split())}), file=self.output, flush=True)


class Inbox:
    def __init__(self) -> None:
        self.rows: dict[int, Row] = {}
        self.has_news = self.has_ended = False
        self.changed = threading.Condition()

    def fill(self) -> None:
        for line in sys.stdin.buffer:
            message = json.loads(line) if line.endswith(b"\n") else {}
            with self.changed:
                for step, row in message.get("rows", {}).items():
                    self.rows.pop(int(step), None)
                    self.rows |= {int(step): Row(int(step), row["time"], row["values"])} if row else {}
                self.has_news, self.has_ended = True, "end" in message
                self.changed.notify()
        # The evaluator is gone. The next one's process must not find this one still sending.
        os._exit(UNSENT)

    def take(self, pause: float | None) -> tuple[list[Row], bool]:
        """After a failure it waits out the pause, unless the evaluator ends."""
        with self.changed:
            self.changed.wait_for(lambda: self.has_ended or (self.has_news and pause is None), pause)
            self.has_news = False
            return [self.rows[step] for step in sorted(self.rows)], self.has_ended


def serve(name: str, table: Table, inbox: Inbox, remarks: Remarks) -> int:
    try:
        module: Any = importlib.import_module(f".to_{name}", __package__)
    except ImportError as error:
        remedy = f"run `pip install {name}`, or give --python one that has it"
        remarks.say(f"--tracker {name} gets no rows: {sys.executable} says {error}; {remedy}", "warning")
        return HOPELESS
    destination: Destination = module.Destination(table)
    pause = None
    while True:
        rows, has_ended = inbox.take(pause)
        try:
            destination.send(rows)
            if has_ended:
                destination.finish()
        except Exception as error:
            if pause is None:
                cause = textwrap.shorten(str(error), 300)
                remarks.say(f"{name} takes no rows: {cause}. They are sent when it does", "warning")
            if has_ended:
                return UNSENT
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS) if pause else FIRST_PAUSE_SECONDS
            continue
        if pause:
            remarks.say(f"{name} has every row again")
        if has_ended:
            return 0
        pause = None


def main(name: str) -> None:
    # Ctrl-C is the evaluator's to answer.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(QUIET | dict(os.environ))
    remarks, inbox = Remarks(), Inbox()
    table = Table(json.loads(sys.stdin.buffer.readline()), remarks.say)
    threading.Thread(target=inbox.fill, daemon=True).start()
    # The thread that reads would hold up a usual exit.
    os._exit(serve(name, table, inbox, remarks))
