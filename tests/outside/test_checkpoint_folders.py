"""Finding the checkpoints of Accelerate, Lightning, Keras and torch.distributed, as those libraries write them."""

import copy
import os
import re
import runpy
import shlex
import subprocess
import sys
import time

import accelerate
import lightning
import pytest
import torch
import torch.distributed.checkpoint
from conftest import run, table
from labelled_photos import LABELS, NAMES, STATED, fitted_resnet, named_as_birds
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from measuring import binary
from test_recorded_runs import score
from torch.nn.functional import cross_entropy
from torch_side import inputs

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def network(photos):
    return fitted_resnet(photos)


@pytest.fixture(scope="module")
def birds(photos, tmp_path_factory):
    return named_as_birds(photos, tmp_path_factory.mktemp("birds"))


def epochs(folder):
    return [row["epoch"] for row in table(folder / "results.tsv")]


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("epoch_{index}", [], {1: "1", 2: "2"}),
        ("step_{step}", ["--steps_per_epoch=4"], {2: "0.5", 4: "1"}),
        (None, [], {0: "", 1: ""}),
        (None, [r"--checkpoint_pattern=checkpoints/checkpoint_(?<epoch0>\d+)/model.safetensors"], {1: "1", 2: "2"}),
    ],
)
def test_accelerates_folders(tmp_path, photos, network, name, flags, expected):
    folder = tmp_path / "outputs/run"
    project = accelerate.utils.ProjectConfiguration(project_dir=str(folder), automatic_checkpoint_naming=not name)
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    model = copy.deepcopy(network)
    model, _optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    losses = []
    for index in range(2):
        model.fc.bias[index] += 1
        losses.append(cross_entropy(model(inputs(photos)), LABELS).item())
        accelerator.save_state(name and folder / name.format(index=index, step=2 * index + 2))
    above = folder if flags else tmp_path
    log = run("evaluator", "--model_dir", above, "--data_dir", photos, *STATED, *flags, "--once").stderr
    assert "trainer: Accelerate" in log
    assert epochs(folder) == list(expected.values())
    assert [score(folder, key)["loss"] for key in expected] == pytest.approx(losses, abs=1e-3)


class Classifier(lightning.LightningModule):
    def __init__(self, network, classes):
        super().__init__()
        self.save_hyperparameters(ignore="network")
        self.network = copy.deepcopy(network).requires_grad_()

    def training_step(self, batch):
        return cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        logits = self.network(batch[0])
        self.log_dict(
            {"val/loss": cross_entropy(logits, batch[1]), "val/acc": (logits.argmax(1) == batch[1]).float().mean()}
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def fit(folder, photos, network, *callbacks):
    """Two epochs of two steps. Returns the run's folder."""
    images = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs(photos), LABELS), batch_size=4)
    options = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(logger=CSVLogger(folder), max_epochs=2, callbacks=list(callbacks), **options)
    trainer.fit(Classifier(network, NAMES), images, images)
    return folder / "lightning_logs/version_0"


@pytest.mark.parametrize(
    "name", ["{epoch}-{val/loss:.2f}", "{val/acc:.0f}-{val/loss:.0f}-{epoch}", "best-{val/acc:.1f}"]
)
def test_a_metric_with_a_slash_in_lightnings_name(tmp_path, photos, birds, network, name):
    """The classes are in the order of its hyperparameters."""
    folder = fit(tmp_path, photos, network, ModelCheckpoint(filename=name, monitor="val/acc", save_top_k=-1))
    run("evaluator", "--model_dir", tmp_path, "--data_dir", birds, *STATED, "--once")
    assert epochs(folder) == ["1", "2"]
    ours = score(folder, 4)
    theirs = (folder / "metrics.csv").read_text().split()[-1].split(",")
    assert 100 * ours["top1_correct"] / 8 == ours["trainer_top1"] == 100 * float(theirs[2])
    assert ours["loss"] == pytest.approx(float(theirs[3]), abs=1e-3)


def test_an_unusable_metrics_file_is_named(tmp_path, photos, birds, network):
    folder = fit(tmp_path, photos, network, ModelCheckpoint(save_top_k=-1))
    sound = (folder / "metrics.csv").read_text()
    for text, cause in [
        (sound.replace("step", "iteration"), "it has no header with the column `step`"),
        (sound.replace(",", ";").replace(".", ","), "line 2 has `1,0` under val/acc"),
        (sound.replace("\n0,", "\n0,0,"), "line 2 has 5 cells"),
        (sound.replace("val/acc", "val/f1"), "no column is named like a validation top-1"),
    ]:
        (folder / "metrics.csv").write_text(text)
        flags = ["--data_dir", birds, *STATED, "--once", "--output_dir", tmp_path / str(len(cause))]
        assert run("evaluator", "--model_dir", folder, *flags).stderr.count(f"metrics.csv: {cause}") == 1


def test_lightnings_average_is_not_in_a_file_of_weights_only(tmp_path, photos, birds, network):
    folder = fit(tmp_path, photos, network, WeightAveraging(), ModelCheckpoint(filename="bare", save_weights_only=True))
    assert "current_model_state" not in torch.load(folder / "checkpoints/bare.ckpt", weights_only=False)
    # As LightningCLI records it. Nothing else shows the callback.
    config = "trainer:\n  callbacks:\n  - class_path: lightning.pytorch.callbacks.WeightAveraging\n"
    (folder / "config.yaml").write_text(config)
    flags = ["--model_dir", folder, "--data_dir", birds, *STATED, "--once"]
    assert "saves only the raw weights" in run("evaluator", *flags, status=1).stderr
    run("evaluator", *flags, "--weights=raw", "--eval_name=raw")
    assert len(table(folder / "results_raw.tsv")) == 1
    (folder / "config.yaml").unlink()
    assert (
        "weights: raw (assumed"
        in subprocess.run([binary("evaluator"), *map(str, flags)], capture_output=True, text=True).stderr
    )


def test_kerass_names(tmp_path):
    """A command stands in for the scoring, which would have to describe the network first."""
    import keras

    for name in ("numbered/model.{epoch:02d}.keras", "bare/best.keras"):
        saver = keras.callbacks.ModelCheckpoint(tmp_path / name)
        saver.set_model(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]))
        for index in (11, 24):
            saver.on_epoch_end(index, {})
    command = """sh -c 'echo {\\"images\\": 1, \\"top1_correct\\": 1, \\"top5_correct\\": 1}'"""
    for folder, expected in [("numbered", ["12", "25"]), ("bare", [""])]:
        run("evaluator", "--model_dir", tmp_path / folder, "--eval_command", command, "--image_size=8", "--once")
        assert epochs(tmp_path / folder) == expected


def test_the_remedy_for_a_distributed_checkpoint_works(tmp_path, photos, network, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.distributed.checkpoint.save({"model": network.state_dict()}, checkpoint_id="run/step_10", no_dist=True)
    for path in tmp_path.glob("run/*/*"):
        os.utime(path, (time.time() - 60,) * 2)
    for flags in (["--checkpoint=run/step_10"], ["--model_dir=run"], ["--model_dir=run", "--once"]):
        log = run("evaluator", *flags, "--data_dir", photos, status=1).stderr
        assert "run/step_10 is a sharded checkpoint" in log
    module, *arguments = shlex.split(re.search("`python -m (.*?)`", log)[1])
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    runpy.run_module(module, run_name="__main__")
    assert "\t100.00\t" in run("evaluator", "--checkpoint=whole.pt", "--data_dir", photos, *STATED).stdout
