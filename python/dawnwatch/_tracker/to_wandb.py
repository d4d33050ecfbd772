"""W&B, in a run of its own, since a second writer can overwrite the first one's history.

A run's steps can only rise. So if rows that it has are replaced, as after a rollback, the table goes to a new run.
"""

import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path
from typing import Any

import wandb

from .table import Row, Table

# In the summary: a hash of the rows that the run has.
DIGEST = "dawnwatch_rows"
# These would lead to the trainer's own run.
OF_THE_TRAINER = ["RUN_ID", "RESUME", "NAME", "SERVICE", "SWEEP_ID", "SWEEP_PARAM_PATH", "CONFIG_PATHS", "FORK_FROM"]
# Only the rows are sent, and `latest-run` stays the trainer's.
ONLY_ROWS: dict[str, Any] = {
    "console": "off",
    "silent": True,
    "symlink": False,
    "save_code": False,
    "disable_git": True,
    "disable_job_creation": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


def digests(rows: list[Row]) -> list[str]:
    """Of no row, of the first, of the first two, and so on."""

    def after(digest: str, row: Row) -> str:
        return hashlib.sha256(json.dumps([digest, row]).encode()).hexdigest()[:16]

    return list(itertools.accumulate(rows, after, initial=""))


class Destination:
    def __init__(self, table: Table) -> None:
        for name in OF_THE_TRAINER:
            os.environ.pop(f"WANDB_{name}", None)
        self.table = table
        self.run: Any = None
        self.generation = 0
        # Of the rows that the run has.
        self.digest = ""

    def begin(self) -> None:
        table, trainer = self.table, self.table.trainer.get("wandb", {})
        run_id, name = f"{table.id}{self.generation}", trainer.get("name") or table.name
        mode = os.environ.get("WANDB_MODE") or ("offline" if trainer.get("offline") else None)
        settings = wandb.Settings(**ONLY_ROWS | ({"mode": mode} if mode else {}))
        self.run = wandb.init(
            id=run_id,
            resume="allow",
            name=f"{name} {table.prefix}",
            job_type="eval",
            project=trainer.get("project"),
            entity=trainer.get("entity"),
            group=trainer.get("group") or os.environ.get("WANDB_RUN_GROUP") or name,
            settings=settings,
        )
        self.digest = self.run.summary.get(DIGEST, "") if self.run.resumed else ""
        folder = Path(self.run.dir).parent
        if self.run.offline:
            # An offline run cannot be resumed. This one gets every row, in place of our earlier tries.
            for earlier in set(folder.parent.glob(f"offline-run-*-{run_id}")) - {folder}:
                shutil.rmtree(earlier, ignore_errors=True)
        table.say(f"the rows go to W&B's run {folder if self.run.offline else self.run.url or run_id}")

    def send(self, rows: list[Row]) -> None:
        if self.run is None:
            self.begin()
        known = digests(rows)
        while self.digest not in known:
            self.finish()
            self.generation += 1
            self.begin()
        began = self.table.started_at or (rows[0].time if rows else 0)
        first = known.index(self.digest)
        for row, digest in zip(rows[first:], known[first + 1 :], strict=True):
            values = {f"{self.table.prefix}/{name}": value for name, value in row.values.items()}
            self.run.log(values | {"_timestamp": row.time, "_runtime": row.time - began}, row.step, commit=True)
            self.run.summary[DIGEST] = self.digest = digest

    def finish(self) -> None:
        run, self.run = self.run, None
        run.finish()
