"""`dawnwatch.Run` inside a script: what it must not disturb, and how the script may start and end."""

import argparse
import collections
import copy
import io
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import dawnwatch
import numpy as np
import psutil
import pytest
import torch
from small_runs import CLASSES, PLAIN, Colours, assert_rows, new_run, train, validate, write_colours
from torch import nn
from torchvision import transforms


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"))


class Hoarder(Colours):
    """With what `copy.deepcopy` refuses, and a forward pass that leaves traces."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(3)
        self.outputs, self.lock, self.batches = [], threading.Lock(), (batch for batch in range(3))
        self.tally = argparse.Namespace(calls=0)
        self.norm.register_forward_hook(lambda _layer, _inputs, output: setattr(self, "features", output))

    def forward(self, images):
        warnings.warn("of the user's own", stacklevel=1)
        self.draws = random.random(), np.random.rand(), torch.rand(1)
        self.tally.calls += 1
        self.norm(images)
        self.outputs.append(super().forward(self.features))
        return self.outputs[-1]


@pytest.mark.filterwarnings("ignore:of the user's own")
def test_a_save_leaves_no_trace_and_raises_nothing(tmp_path, val):
    def traces():
        weights = [tensor.tolist() for tensor in model.state_dict().values()]
        draws = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        attributes = {name: id(value) for name, value in vars(model).items()}
        kept = len(model.outputs), model.tally.calls, len(model.norm._forward_hooks)
        return weights, draws, torch.get_rng_state().tolist(), attributes, kept, model.norm.training

    model = Hoarder()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    odd = {"note": "best", "none": None, "matrix": torch.eye(2), "nan": float("nan"), 3: [1], "lr": np.float32(0.1)}
    with new_run(tmp_path, model, val) as current:
        train(model, optimizer, val)
        expected = validate(model.eval(), val)
        odd |= {"val_acc": np.array([expected[0]]), "val_loss": torch.tensor(expected[1], requires_grad=True)}
        model.train()
        before = traces()
        with warnings.catch_warnings(), torch.inference_mode(), torch.autocast("cpu"):
            warnings.simplefilter("error")
            current.save(1, metrics=odd)
        assert traces() == before
    assert_rows(tmp_path, {1: expected})
    metrics = torch.load(tmp_path / "model.ckpt-1.pt")["dawnwatch"]["metrics"]
    assert (metrics["val_acc"], metrics["val_loss"]) == pytest.approx(expected)


def test_an_evaluator_that_fails_does_not_end_the_training(tmp_path, val, monkeypatch, capsys):
    model = Colours()
    with new_run(tmp_path, model, val, flags=["--no_such_flag"]) as current:
        current.save(1)
    assert "not every checkpoint has its row" in capsys.readouterr().err

    closed = io.StringIO()
    closed.close()
    with new_run(tmp_path, model, val) as current:
        with monkeypatch.context() as patch:
            patch.setenv("PATH", "")
            patch.setattr(sys, "stderr", closed)
            current.save(2)
        current.save(3)
        (evaluator,) = [child for child in psutil.Process().children() if "--supervised" in child.cmdline()]
        evaluator.kill()
        while evaluator.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        current.save(4)
    assert_rows(tmp_path, dict.fromkeys([1, 2, 3, 4], validate(model, val)))


class Best:
    def __init__(self, loss):
        self.loss = loss


class Progress:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_resume_reads_what_save_wrote_but_runs_no_code(tmp_path, val):
    def parts(**state):
        model = Colours()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 4))
        return model, {"optimizer": optimizer, "scheduler": scheduler, "progress": Progress(**state)}

    plain = {
        "recent": collections.deque([np.float32(1), np.int64(2), np.bool_(True)], 3),
        "losses": collections.defaultdict(list, val=[np.float16(0.5)]),
        "args": argparse.Namespace(out=Path("out"), dtype=torch.bfloat16, device=torch.device("cpu"), seen={1}),
    }
    draws = np.random.default_rng(1)
    model, first = parts(**plain, best=Best(0.5), draws=draws, old_draws=np.random.RandomState(1), counts=np.arange(3))
    with new_run(tmp_path, model, val) as current:
        current.resume(**first)
        train(model, first["optimizer"], val)
        first["scheduler"].step()
        current.save(1)
    model, second = parts()
    assert new_run(tmp_path, model, val).resume(**second) == 1
    assert second["optimizer"].param_groups[0]["lr"] == 0.1 * np.cos(1 / 4)
    state = second["progress"].state
    assert {name: state[name] for name in plain} == plain and state["counts"].tolist() == [0, 1, 2]
    assert state["best"].loss == 0.5 and state["draws"].random() == draws.random()

    torch.save({"state": Planted(tmp_path / "ran")}, tmp_path / "train/resume.pt")
    with pytest.raises(ValueError, match="mkdir, which could run any code"):
        new_run(tmp_path, model, val).resume(**second)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("status", "is_done"), [(0, True), (None, True), ("diverged", False)])
def test_an_exit_inside_the_block_keeps_the_last_row(tmp_path, val, status, is_done):
    model = Colours()
    with pytest.raises(SystemExit) as leaving, new_run(tmp_path, model, val) as current:
        current.save(1)
        sys.exit(status)
    assert leaving.value.code == status and (tmp_path / "DONE").exists() == is_done
    assert_rows(tmp_path, {1: validate(model, val)})


def test_only_a_script_that_starts_from_the_runs_weights_continues_its_table(tmp_path, val):
    def script(epochs, own_checkpoint=None):
        torch.manual_seed(0)
        model = Colours()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        with new_run(tmp_path, model, val) as current:
            if own_checkpoint:
                model.load_state_dict(own_checkpoint)
            for epoch in epochs:
                for _ in range(4):
                    train(model, optimizer, val)
                current.save(epoch)
        at_end = copy.deepcopy(model.state_dict())
        train(model, optimizer, val)
        return at_end, model.state_dict(), [row["epoch"] for row in dawnwatch.results(tmp_path)]

    at_end, *_ = script([1, 2])
    _, within_an_epoch, epochs = script([3], at_end)
    assert epochs == [1, 2, 3]
    assert script([4], within_an_epoch)[2] == [1, 2, 3, 4]
    table = (tmp_path / "results.tsv").read_text()

    assert script([5])[2] == [5]
    assert table in [path.read_text() for path in tmp_path.rglob("*") if ".tsv" in path.name]
    (kept,) = tmp_path.glob("checkpoints.kept-*")
    subprocess.run(["dawnwatch", "eval", kept, "--once"], check=True)
    assert [row["epoch"] for row in dawnwatch.results(kept)] == [1, 2, 3, 4]


WITH_A_POOL = """
import multiprocessing, os, sys, time
from small_runs import Colours, new_run

with new_run(sys.argv[1], Colours(), sys.argv[2]) as run:
    run.save(1)
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[120])
    child.start()
    if os.fork() == 0:
        sys.exit(0)
    os.wait()
    os.write(1, b"forked %d" % child.pid + os.linesep.encode())
    time.sleep(120)
"""


def test_a_folder_has_one_script_whose_children_keep_nothing_alive(tmp_path, val):
    command = [sys.executable, "-c", WITH_A_POOL, tmp_path, val]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True) as script:
        try:
            forked = int(next(line for line in script.stdout if line.startswith("forked")).split()[1])
            (evaluator,) = [child for child in psutil.Process(script.pid).children() if child.pid != forked]
            with pytest.raises(FileExistsError, match="another script"), new_run(tmp_path, Colours(), val):
                pass
            assert not (tmp_path / "DONE").exists()
        finally:
            script.kill()
    try:
        deadline = time.monotonic() + 30
        while evaluator.is_running() and evaluator.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        with new_run(tmp_path, Colours(), val) as current:
            current.save(1)
    finally:
        os.kill(forked, signal.SIGKILL)


@pytest.mark.parametrize(
    ("mean", "std"),
    [(0.5, 0.25), ((0.5,), np.float32(0.75)), (torch.tensor(0.5), torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1))],
)
def test_normalize_takes_what_torchvision_takes(tmp_path, val, mean, std):
    model, transform = Colours(), transforms.Compose([PLAIN, transforms.Normalize(mean, std)])
    model.head.weight.data /= 8
    with new_run(tmp_path, model, val, transform) as current:
        current.save(1)
    assert_rows(tmp_path, {1: validate(model, val, transform)})


@pytest.mark.parametrize(("mean", "cause"), [(127.5, "scale of 0 to 1"), (torch.zeros(3, 8, 8), "192 numbers")])
def test_any_other_normalize_is_refused_at_the_start(tmp_path, val, mean, cause):
    with pytest.raises(ValueError, match=cause):
        new_run(tmp_path, Colours(), val, transforms.Compose([PLAIN, transforms.Normalize(mean, 1)]))


def test_classes_must_name_the_folders(tmp_path, val):
    for folder in (val, val.parent):
        with pytest.raises(ValueError, match=r"\(rouge, vert, bleu\) name none of the folders"):
            new_run(tmp_path / "run", Colours(), folder, classes=["rouge", "vert", "bleu"])

    # Being `val_dir` is what calls it validation.
    (tmp_path / "holdout").mkdir()
    lines = ["image,label"]
    for path in sorted(val.glob("*/*")):
        (tmp_path / f"holdout/{len(lines)}.png").write_bytes(path.read_bytes())
        lines.append(f"{len(lines)}.png,{path.parent.name}")
    (tmp_path / "holdout/labels.csv").write_text("\n".join(lines))
    model = Colours()
    expected = validate(model, val)
    model.load_state_dict({name: tensor.flip(0) for name, tensor in model.state_dict().items()})
    for name, folder in [("folders", val), ("table", tmp_path / "holdout")]:
        with new_run(tmp_path / name, model, folder, classes=CLASSES[::-1]) as current:
            current.save(1)
        assert_rows(tmp_path / name, {1: expected})
