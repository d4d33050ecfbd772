"""A script under `dawnwatch run` is as it would be alone, and its table survives stops and kills."""

import json
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from conftest import run, table
from watched import SCRIPTS, assert_rows, assert_scored_alike, environment, printed, rows, script, start, watch

RUN = "dawnwatch-runs/resumable-1"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def processes_in(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()) == folder and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def test_the_weights_the_random_numbers_and_the_output_are_as_without_us(tmp_path):
    command = script("resumable", "workers=1")
    output, _ = watch(tmp_path, *command)
    (tmp_path / "checkpoint.pt").unlink()
    assert subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True).stdout == output
    assert_rows(tmp_path / RUN, printed(output))
    assert json.loads((tmp_path / RUN / "eval/scores/6.json").read_text())["engine"] == "trainer"
    for flags in [[], ["--engine=pytorch"]]:
        assert_scored_alike(tmp_path / RUN, *flags)

    data = json.loads((tmp_path / RUN / "_dawnwatch/training.json").read_text())["data"]
    from dawnwatch._worker.unpickling import load

    training_set = load(Path(os.environ["DAWNWATCH_CACHE"], "pickles", data["training_set"], "object.pkl"))
    assert len(training_set) == data["images"] == 96 and training_set[5][0].std() > 0.5


def test_a_resumed_script_goes_on_with_its_table_and_a_new_one_gets_its_own(tmp_path):
    # The first ends within the second epoch, after a save there.
    first, _ = watch(tmp_path, *script("resumable", "save_steps=8", "die_at=10"), status=9)
    assert not (tmp_path / RUN / "DONE").exists()
    second, log = watch(tmp_path, "sh", "-c", shlex.join(map(str, script("resumable"))))
    assert "weights of epoch 1.3333" in log
    assert_rows(tmp_path / RUN, printed(first + second))
    assert [epoch for epoch, _ in rows(tmp_path / RUN)] == [1, 2, 3]

    (tmp_path / "checkpoint.pt").unlink()
    third, _ = watch(tmp_path, "--model_dir", RUN, *script("resumable", "epochs=2"))
    assert_rows(tmp_path / RUN, printed(third))
    assert len(rows(next((tmp_path / RUN).glob("checkpoints.kept-*")))) == 3


def test_a_script_that_goes_back_loses_its_later_rows(tmp_path):
    first, _ = watch(tmp_path, *script("resumable", "epochs=1"))
    early = (tmp_path / "checkpoint.pt").read_bytes()
    watch(tmp_path, *script("resumable", "epochs=4"))
    (tmp_path / "checkpoint.pt").write_bytes(early)
    again, _ = watch(tmp_path, *script("resumable", "epochs=2"))
    assert_rows(tmp_path / RUN, printed(first + again))


def test_the_target_stops_it_after_its_own_save_and_few_checkpoints_are_kept(tmp_path):
    output, _ = watch(tmp_path, "--target=top1=70", "--stop_at_target", *script("resumable", "epochs=50"))
    top1 = list(printed(output)[""].values())
    assert top1[-1] >= 70 > max(top1[:-1])
    assert (
        "does not look for STOP"
        in run("evaluator", "--model_dir", tmp_path / RUN, "--target=1", "--stop_at_target", status=1).stderr
    )

    rest, _ = watch(tmp_path, *script("resumable", "epochs=30"))
    assert min(printed(rest)[""]) == len(top1) + 1
    assert_rows(tmp_path / RUN, printed(output + rest))
    kept = {int(path.stem.partition("-")[2]) // 6 for path in (tmp_path / RUN).glob("model.ckpt-*.pt")}
    lines = table(tmp_path / RUN / "metrics.tsv")
    choices = {name: min if name in ("loss", "ece") else max for name in list(lines[0])[3:]}
    best = {int(choose(lines, key=lambda it: float(it[name]))["epoch"]) for name, choose in choices.items()}
    needed = best | {28, 29, 30}
    assert kept >= needed and len(kept - needed) == 5


def test_kills_lose_no_finished_row_and_leave_no_process(tmp_path):
    chance, output, table = random.Random(0), "", tmp_path / RUN / "results.tsv"
    (scratch := tmp_path / "tmp").mkdir()
    command = script("resumable", "epochs=1000", "pause=0.02", "workers=1")
    for victim in ["script", "run", "evaluator"] * int(os.environ.get("DAWNWATCH_TEST_KILLS", 1)):
        count = len(rows(table.parent)) if table.exists() else 0
        process = start(tmp_path, *command, variables={"TMPDIR": str(scratch)}, stderr=subprocess.DEVNULL)
        wait_until(lambda: table.exists() and len(rows(table.parent)) > count)  # noqa: B023
        time.sleep(chance.uniform(0, 0.4))
        finished, children = rows(table.parent), psutil.Process(process.pid).children()
        trainer = next(child for child in children if child.cmdline()[0] == sys.executable)
        if victim == "evaluator":
            next(child for child in children if "eval" in child.cmdline()).kill()
            wait_until(lambda: len(rows(table.parent)) > len(finished) + 1)  # noqa: B023
        (process if victim == "run" else trainer).kill()
        output += process.communicate()[0]
        assert process.returncode == -signal.SIGKILL
        wait_until(lambda: not processes_in(tmp_path))
        assert rows(table.parent)[: len(finished)] == finished
        assert not list(scratch.glob("dawnwatch*"))
    last = int(max(printed(output)[""])) + 2
    output += watch(tmp_path, *script("resumable", f"epochs={last}", "workers=1"))[0]
    assert_rows(table.parent, printed(output))
    assert len(rows(table.parent)) == last


def test_without_room_in_the_cache_the_rows_still_come(tmp_path):
    (tmp_path / "file").touch()
    output, log = watch(tmp_path, *script("resumable"), variables={"DAWNWATCH_CACHE": str(tmp_path / "file")})
    assert_rows(tmp_path / RUN, printed(output))
    assert "there is no snapshot" in log and "DAWNWATCH_CACHE" in log


def test_each_model_of_a_script_has_the_snapshot_of_their_one_loader(tmp_path):
    code = "from loops import *\nloader = DataLoader(VAL, 16)\n"
    code += "for _ in range(2): fit(lambda model, _, epoch: validate(model, loader, epoch))"
    watch(tmp_path, sys.executable, "-c", code, variables={"PYTHONPATH": str(SCRIPTS)})
    assert_scored_alike(tmp_path / "dawnwatch-runs/python-2")


def test_a_script_without_validation_is_told_of_run(tmp_path):
    code = "import torch\ntorch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()"
    output, log = watch(tmp_path, sys.executable, "-c", code)
    assert "without a validation pass" in log and "dawnwatch.Run" in log and not output
    assert not list(tmp_path.glob("dawnwatch-runs/*"))


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("NAME = 'own'")
    code = "import sitecustomize, sys; print(sitecustomize.NAME, sys.path[1])"
    output, _ = watch(tmp_path, sys.executable, "-c", code, variables={"PYTHONPATH": str(tmp_path)})
    assert output == f"own {tmp_path}\n"
