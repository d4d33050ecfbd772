"""`--tracker`, against a real MLflow server on the loopback interface, and W&B's client in offline mode."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import dawnwatch
import pytest
from conftest import run, table
from given_logits import BEGAN, SECONDS_PER_EPOCH, add_pass, learning
from watched import SCRIPTS, watch

PYTHON = os.environ.get("DAWNWATCH_TEST_TRACKERS")
pytestmark = pytest.mark.skipif(not PYTHON, reason="DAWNWATCH_TEST_TRACKERS names no Python with mlflow and wandb")

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture(scope="module", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
            patch.delenv(name)
        for name, value in (NO_TELEMETRY | {"WANDB_MODE": "offline", "no_proxy": "127.0.0.1"}).items():
            patch.setenv(name, value)
        yield


def wait_for(condition, seconds=180):
    deadline = time.time() + seconds
    while not condition():
        assert time.time() < deadline
        time.sleep(0.1)


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.address = folder, f"http://127.0.0.1:{self.port}"

    def start(self):
        flags = [f"--backend-store-uri=sqlite:///{self.folder}/mlflow.db", f"--port={self.port}", "--workers=1"]
        variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        options = {"cwd": self.folder, "env": variables, "start_new_session": True, "stdout": subprocess.DEVNULL}
        self.process = subprocess.Popen([PYTHON, "-m", "mlflow", "server", "--host=127.0.0.1", *flags], **options)
        wait_for(self.answers)

    def answers(self):
        assert self.process.poll() is None
        with suppress(OSError):
            return self.ask("experiments/get", experiment_id=0)

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ask(self, path, body=None, **query):
        address, content = (
            f"{self.address}/api/2.0/mlflow/{path}?{urlencode(query)}",
            body and json.dumps(body).encode(),
        )
        request = urllib.request.Request(address, content, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as answer:
            return json.load(answer)

    def runs(self, experiment="0"):
        return [it["info"] for it in self.ask("runs/search", {"experiment_ids": [experiment]}).get("runs", [])]

    def history(self, run_id, key):
        found = self.ask("metrics/get-history", run_id=run_id, metric_key=key, max_results=1000).get("metrics", [])
        return sorted((int(it["step"]), int(it["timestamp"]) / 1000, it["value"]) for it in found)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("mlflow"))
    server.start()
    yield server
    server.kill()


def wandb_runs(folder):
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    return json.loads(subprocess.check_output([PYTHON, Path(__file__).with_name("wandb_files.py"), *files]))


@contextmanager
def evaluator(folder, log, *flags):
    """It is killed at the end."""
    command = ["dawnwatch", "eval", folder, f"--python={PYTHON}", "--poll_interval=0.1", *flags]
    with log.open("a") as file, subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


def test_each_row_arrives_once_through_an_outage_and_a_kill(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.address)
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_RUN_GROUP", "monday")
    monkeypatch.setenv("WANDB_RUN_ID", "trainers")
    (passes, labels), folder, log = learning(200, 6, 6), tmp_path / "first", tmp_path / "log"

    def add(*epochs):
        for epoch in epochs:
            add_pass(folder, epoch, passes[epoch - 1], labels)
        wait_for(lambda: (folder / "results.tsv").exists() and len(table(folder / "results.tsv")) == epochs[-1], 30)

    def sent():
        return [step for it in server.runs() for step, _, _ in server.history(it["run_id"], "dawnwatch/top1")]

    with evaluator(folder, log):
        add(1)
    assert not server.runs() and not (tmp_path / "wandb").exists()
    with evaluator(folder, log, "--tracker=mlflow,wandb"):
        add(2)
        wait_for(lambda: sent() == [10, 20] and "W&B's run" in log.read_text())
        server.kill()
        add(3)
        wait_for(lambda: "mlflow takes no rows" in log.read_text())
        add(4)
        server.start()
        wait_for(lambda: sent() == [10, 20, 30, 40])
        add(5)
    add_pass(folder, 6, passes[5], labels)
    (folder / "DONE").write_text("60\n")
    with evaluator(folder, log, "--tracker=mlflow", "--tracker=wandb") as process:
        assert process.wait(180) == 0
    assert "may lack" not in log.read_text()

    rows, (in_mlflow,), (in_wandb,) = dawnwatch.results(folder), server.runs(), wandb_runs(tmp_path)
    assert (in_mlflow["run_name"], in_mlflow["status"], in_wandb["group"]) == ("first", "FINISHED", "monday")
    assert not list(tmp_path.glob("wandb/*trainers")) and not list(tmp_path.glob("wandb/latest-run"))
    for name in ["epoch", "hours", *(name for name in rows[0] if rows[0].get(f"{name}_interval"))]:
        expected = [(row["step"], BEGAN + SECONDS_PER_EPOCH * row["epoch"], row[name]) for row in rows]
        assert server.history(in_mlflow["run_id"], f"dawnwatch/{name}") == expected
        assert [(it["step"], it["_timestamp"], it[f"dawnwatch/{name}"]) for it in in_wandb["history"]] == expected


def test_a_watched_scripts_rows_join_its_mlflow_run_and_its_wandb_group(server, tmp_path):
    output, log = watch(tmp_path, "--tracker=mlflow,wandb", PYTHON, SCRIPTS / "with_trackers.py", server.address)
    run_id, rows = output.partition("mlflow run ")[2].split()[0], dawnwatch.results(tmp_path / "dawnwatch-runs")
    assert f"the trainer's run, {run_id}" in log and "may lack" not in log
    assert [(step, value) for step, _, value in server.history(run_id, "dawnwatch/f1_macro")] == [
        (row["step"], row["f1_macro"]) for row in rows
    ]
    assert len(rows) == len(server.history(run_id, "own")) == 3
    own, ours = sorted(wandb_runs(tmp_path), key=lambda it: it["name"])
    assert [it["own"] for it in own["history"]] == [1, 2, 3]
    assert (ours["name"], ours["project"], ours["group"]) == ("first dawnwatch", "leaves", "monday")
    assert [it["dawnwatch/top1"] for it in ours["history"]] == [row["top1"] for row in rows]


@pytest.mark.parametrize(("python", "cause"), [("python", "pip install mlflow"), ("/no/python", "does not start")])
def test_a_client_that_is_missing_is_named_and_costs_no_row(tmp_path, python, cause):
    (logits,), labels = learning(20, 3, 1)
    add_pass(tmp_path / "run", 1, logits, labels)
    log = run("evaluator", "--model_dir", tmp_path / "run", "--once", "--tracker=mlflow", f"--python={python}").stderr
    assert cause in log and len(table(tmp_path / "run/results.tsv")) == 1
