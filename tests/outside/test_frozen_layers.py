"""Fine-tunes whose first layers are frozen, and models that are described without a copy of their weights."""

from itertools import pairwise

import pytest
import timm
import torch
from conftest import predict, run, table, worst_difference
from dawnwatch import _description
from small_runs import Colours, assert_rows, new_run, train, validate, write_colours
from torch import nn
from torch_side import AS_INPUTS, inputs, lively

VIT = {"img_size": 64, "patch_size": 8, "depth": 3}


@pytest.mark.parametrize(
    ("name", "options", "stages"),
    [("resnet18", {}, ["fc", "layer4", "conv1"]), ("vit_tiny_patch16_224", VIT, ["head", "blocks.2", "cls_token"])],
)
def test_a_fine_tune_that_thaws_by_stages_has_the_logits_of_whole_passes(tmp_path, photos, name, options, stages):
    images, labels = inputs(photos), torch.arange(8) // 2
    network, expected = lively(timm.create_model(name, num_classes=4, **options), images), []
    (tmp_path / "network.py").write_text(
        f"import timm\ndef build(): return timm.create_model({name!r}, num_classes=4, **{options})"
    )
    (tmp_path / "run").mkdir()
    for stage in [stages[0]] * 2 + [stages[1]] * 2 + [stages[2]]:
        for key, weight in network.named_parameters():
            weight.requires_grad |= key.startswith(stage)
        nn.functional.cross_entropy(network(images), labels).backward()
        torch.optim.SGD(network.parameters(), 0.002).step()
        network.zero_grad()
        expected.append(network(images).detach())
        torch.save(network.state_dict(), tmp_path / f"run/epoch-{len(expected)}.pt")
    flags = [
        "--data_dir",
        photos,
        *AS_INPUTS,
        f"--network={tmp_path}/network.py:build" if options else "--network=resnet",
    ]
    log = run("evaluator", "--model_dir", tmp_path / "run", "--once", "--save_predictions", *flags).stderr
    assert log.count("the first layers are frozen") == 2, log
    rows = [table(path) for path in sorted(tmp_path.glob("run/eval/predictions-*.tsv"))]
    assert all(worst_difference(*pair) < 1e-3 for pair in zip(rows, expected, strict=True))
    assert all((a - b).abs().max() > 3e-3 for a, b in pairwise(expected))
    assert rows[3] == predict(tmp_path, tmp_path / "run/epoch-4.pt", *flags)


class Wide(Colours):
    """Its two inner layers are large enough to get stand-ins."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner = nn.Sequential(nn.Linear(3, 256), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
        self.back = nn.Linear(256, 3)

    def forward(self, images):
        return super().forward(images) + self.back(self.inner(images.mean((2, 3))))


class Clamped(Wide):
    def forward(self, images):
        self.inner[1].weight.data.clamp_(-0.03, 0.03)
        return super().forward(images)


class Branching(Wide):
    def forward(self, images):
        return super().forward(images) * (2 if self.inner[1].weight.abs().sum() > 1 else 1)


class Unsaved(Wide):
    def __init__(self):
        super().__init__()
        self.inner[1].requires_grad_(False)
        self.inner[1].register_state_dict_post_hook(drop_weight)


def drop_weight(_module, state, prefix, _metadata):
    del state[f"{prefix}weight"]


@pytest.mark.parametrize("kind", [Wide, Clamped, Branching, Unsaved])
def test_weights_are_copied_only_where_their_values_matter(tmp_path, monkeypatch, kind):
    val, model, expected, copies = write_colours(tmp_path), kind(), {}, []
    copy_of = _description.copy_of
    monkeypatch.setattr(_description, "copy_of", lambda *given: copies.append(len(given[1])) or copy_of(*given))
    with new_run(tmp_path / "run", model, val) as current:
        for epoch in (1, 2):
            train(model, torch.optim.SGD(model.parameters(), 0.05), val)
            expected[epoch] = validate(model, val)
            current.save(epoch)
    assert_rows(tmp_path / "run", expected)
    assert set(copies) == ({2} if kind is Wide else {2, 0})
    assert len(list(tmp_path.glob("run/eval.network/graph-*"))) == (2 if kind is Branching else 1)
