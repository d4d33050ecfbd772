"""Networks that compute with more than their weights, against their own validation."""

import runpy

import pytest
import torch
from conftest import run
from small_runs import Colours, assert_rows, new_run, validate, write_colours
from torch import nn

SETTINGS = {"gain": 1.0}


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"))


class Stateful(Colours):
    def __init__(self):
        super().__init__()
        self.blend, self.squares = 0.0, False
        self.register_buffer("offset", torch.zeros(3), persistent=False)
        self.register_buffer("stage", torch.tensor(0))
        self.register_buffer("warmth", torch.tensor(0.0))

    def forward(self, images):
        logits = super().forward(images**2 if self.squares else images) + self.offset
        logits = (1 - self.blend) * logits + self.blend * logits.flip(1)
        assert not logits.isnan().any()
        return logits * SETTINGS["gain"] / (1 + self.stage) * (0.5 if self.warmth > 0.3 else 1)


def test_each_row_follows_the_state_that_its_epoch_had(tmp_path, val, monkeypatch):
    model, expected = Stateful(), {}
    changes = [
        lambda: None,
        lambda: setattr(model, "blend", 0.2),
        lambda: model.offset[0].fill_(0.5),
        lambda: setattr(model, "squares", True),
        lambda: model.stage.add_(1),
        lambda: model.warmth.fill_(0.4),
        lambda: monkeypatch.setitem(SETTINGS, "gain", 3.0),
        lambda: setattr(model, "head", nn.Sequential(model.head, nn.Tanh())),
        lambda: model.head[0].weight.data.mul_(0.5),
    ]
    with new_run(tmp_path, model, val) as current:
        for epoch, change in enumerate(changes, 1):
            change()
            expected[epoch] = validate(model, val)
            current.save(epoch)
    assert len({round(loss, 3) for _, loss in expected.values()}) == len(changes)
    assert_rows(tmp_path, expected)
    # A change of the weights alone needs no new graph.
    assert len(list(tmp_path.glob("eval.network/graph-*"))) == len(changes) - 1
    run("evaluator", "--model_dir", tmp_path, "--rescore", "--python=/no/python")
    assert_rows(tmp_path, expected)


class Branching(Colours):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition

    def forward(self, images):
        return super().forward(images / 4 if self.condition(images) else images)


@pytest.mark.parametrize("condition", [lambda x: x.min() >= 0, lambda x: x.max().item() <= 1])
def test_a_branch_that_all_images_take_is_followed(tmp_path, val, condition):
    model = Branching(condition)
    with new_run(tmp_path, model, val) as current:
        current.save(1)
    assert_rows(tmp_path, {1: validate(model, val)})


def test_a_branch_that_some_images_take_is_scored_in_pytorch(tmp_path, val):
    model = Branching(lambda x: False)
    with new_run(tmp_path, model, val) as current:
        current.save(1)
        # Only the brightest images do, which are not the first.
        model.condition = lambda x: x.max() > 0.9
        current.save(2)
        branched = validate(model, val)
        model.condition = lambda x: False
        current.save(3)
    assert_rows(tmp_path, dict.fromkeys([1, 3], validate(model, val)) | {2: branched})


BUILDER = """
import torch
from layers import GAIN

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.gain = GAIN

    def forward(self, images):
        return self.gain * super().forward((images / 4 if BRANCH else images).mean((2, 3)))
"""


def built(folder, gain, branch):
    (folder / "layers.py").write_text(f"GAIN = {gain}")
    (folder / "net.py").write_text(BUILDER.replace("BRANCH", branch))
    source = BUILDER.replace("BRANCH", branch).replace("from layers import GAIN", f"GAIN = {gain}")
    (folder / "twin.py").write_text(source)
    model = runpy.run_path(folder / "twin.py")["Net"]()
    model.load_state_dict(Colours().head.state_dict())
    return model


def test_a_built_network_keeps_its_branch_and_must_stay_as_built(tmp_path, val, capsys):
    model = built(tmp_path, 1, "images.min() >= 0")
    expected = {1: validate(model, val)}
    with new_run(tmp_path / "run", model, val, network=f"{tmp_path}/net.py:Net") as current:
        current.save(1)
        model.gain = 2
        current.save(2)
    assert_rows(tmp_path / "run", expected)
    log = capsys.readouterr().err
    assert "PyTorch will score" in log and "changed in more than its weights" in log


def test_an_edit_of_an_imported_file_is_never_scored_by_the_old_graph(tmp_path, val):
    flags = ["--model_dir", tmp_path / "run", "--data_dir", val, "--once", "--settle_secs=0", "--image_size=8"]
    flags += ["--crop_pct=1", "--interpolation=bilinear", "--mean=0", "--std=1"]
    (tmp_path / "run").mkdir()
    expected = {}
    for epoch, gain in [(1, 1), (2, 0.25)]:
        model = built(tmp_path, gain, "False")
        expected[epoch] = validate(model, val)
        torch.save(model.state_dict(), tmp_path / f"run/epoch_{epoch}.pt")
        if epoch == 2:
            assert "layers.py has changed" in run("evaluator", *flags, status=1).stderr
        run("evaluator", *flags, f"--network={tmp_path}/net.py:Net")
    assert_rows(tmp_path / "run", expected)
    run("evaluator", *flags, f"--network={tmp_path}/net.py:Net", "--python=/no/python")
