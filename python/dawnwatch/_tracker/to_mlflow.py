"""MLflow. What the server has is the only record of what was sent, so a kill at any moment repeats nothing."""

import os
import re
from typing import Any

import mlflow
from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from .table import Row, Table

TAG = "dawnwatch.table"
MOST_IN_A_BATCH = 1000
# A request that the client repeats by itself may be stored twice, and would hold up the evaluator's end for minutes.
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class Destination:
    def __init__(self, table: Table) -> None:
        os.environ.update(IMPATIENT | dict(os.environ))
        self.table = table
        self.client: Any = None
        self.run_id, self.is_own_run = "", False
        # By key: the steps, times and values that the server has. A failure empties it.
        self.stored: dict[str, set[tuple[int, int, float]]] = {}

    def trainers_run(self) -> str | None:
        # Lightning's logger names the folder of the checkpoints after its run.
        in_path = re.findall(r"\b[0-9a-f]{32}\b", self.table.folder)[-1:]
        named = [self.table.trainer.get("mlflow", {}).get("run_id"), os.environ.get("MLFLOW_RUN_ID")]
        for run_id in filter(None, named + in_path):
            try:
                if self.client.get_run(run_id).info.lifecycle_stage == "active":
                    return str(run_id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        return None

    def own_run(self) -> str:
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            known = self.client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else self.client.create_experiment(name)
        table = self.table
        began = int(1000 * table.started_at) if table.started_at else None
        found = self.client.search_runs([experiment], f"tags.`{TAG}` = '{table.id}'")
        name = table.name + table.prefix.removeprefix("dawnwatch")
        run = found[0] if found else self.client.create_run(experiment, began, {TAG: table.id}, name)
        return str(run.info.run_id)

    def connect(self) -> None:
        address = os.environ.get("MLFLOW_TRACKING_URI") or self.table.trainer.get("mlflow", {}).get("address")
        self.client = mlflow.MlflowClient(address)
        joined = self.trainers_run()
        self.run_id, self.is_own_run = joined or self.own_run(), joined is None
        whose = "a run of their own" if self.is_own_run else "the trainer's run"
        self.table.say(f"the rows go to {whose}, {self.run_id}, in MLflow at {self.client.tracking_uri}")

    def send(self, rows: list[Row]) -> None:
        if not self.run_id:
            self.connect()
        stored, self.stored, missing = self.stored, {}, []
        for row in rows:
            for name, value in row.values.items():
                key, point = f"{self.table.prefix}/{name}", (row.step, round(1000 * row.time), value)
                if key not in stored:
                    history = self.client.get_metric_history(self.run_id, key)
                    stored[key] = {(it.step, it.timestamp, it.value) for it in history}
                if point not in stored[key]:
                    stored[key].add(point)
                    missing.append(Metric(key, value, point[1], row.step))
        for start in range(0, len(missing), MOST_IN_A_BATCH):
            self.client.log_batch(self.run_id, missing[start : start + MOST_IN_A_BATCH], synchronous=True)
        self.stored = stored

    def finish(self) -> None:
        if self.is_own_run:
            self.client.set_terminated(self.run_id)
