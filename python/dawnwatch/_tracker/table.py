"""The rows that a tracker is to have, and the run that they are of."""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Row(NamedTuple):
    step: int
    # When its checkpoint was saved, in Unix seconds.
    time: float
    values: dict[str, float]


class Table:
    def __init__(self, opening: dict[str, Any], say: Callable[[str], None]) -> None:
        self.say = say
        self.folder: str = opening["folder"]
        self.started_at: float | None = opening["started_at"]
        evaluation = opening["evaluation"]
        # The same after a restart, and for no other table.
        self.id = hashlib.sha256(json.dumps([opening["run_id"], evaluation]).encode()).hexdigest()[:16]
        self.prefix = f"dawnwatch_{evaluation}" if evaluation else "dawnwatch"
        self.name = re.split(r"[/\\]", self.folder.rstrip("/\\"))[-1]
        # What `trackers.in_use` found in the script.
        self.trainer: dict[str, Any] = opening["trainer"] or {}


class Destination(Protocol):
    def send(self, rows: list[Row]) -> None:
        """Makes the tracker have each of these once, whatever became of earlier tries. They are in order."""

    def finish(self) -> None: ...
