"""The callbacks in their trainers' own folders, against those trainers' validation."""

import subprocess

import lightning
import pytest
import torch
import transformers
from conftest import run
from dawnwatch import hugging_face
from dawnwatch.lightning import Callback
from lightning.pytorch import callbacks
from small_runs import PLAIN, Colours, assert_rows, numbers, tensors, write_colours
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"))


def assert_recorded(path, expected, prefix):
    metrics = torch.load(path)["dawnwatch"]["metrics"]
    assert (100 * metrics[f"{prefix}_accuracy"], metrics[f"{prefix}_loss"]) == pytest.approx(expected, abs=1e-4)


def test_the_trainers_output_dir_gives_every_row_and_uploads_none_of_our_weights(tmp_path, val):
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=3)
    transformers.set_seed(0)
    model, expected = transformers.ResNetForImageClassification(config), {}

    def collate(pairs):
        images, labels = zip(*pairs, strict=True)
        return {**processor(list(images), return_tensors="pt"), "labels": torch.tensor(labels)}

    def metrics(prediction):
        top1, _ = expected[len(expected) + 1] = numbers(*map(torch.from_numpy, prediction))
        return {"accuracy": top1 / 100}

    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 2, "num_train_epochs": 6}
    arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.05, use_cpu=True, disable_tqdm=True, **options)
    images, callback = datasets.ImageFolder(val), hugging_face.Callback(tmp_path, val_dir=val)
    trainer = transformers.Trainer(
        model, arguments, collate, images, images, processor, compute_metrics=metrics, callbacks=[callback]
    )
    (tmp_path / ".gitignore").write_text("notes.txt")
    trainer.train()
    assert len(expected) == 6
    assert_rows(tmp_path, expected)
    assert_recorded(tmp_path / "model.ckpt-12.pt", expected[6], "eval")
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-10", "checkpoint-12"]

    # What the Trainer leaves beside our checkpoints says nothing of them.
    trainer.save_model()
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    run("evaluator", "--model_dir", tmp_path, "--rescore")
    assert_rows(tmp_path, expected)

    # The Hub applies git's rules.
    (tmp_path / "notes.txt").touch()
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    listed = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=tmp_path, text=True)
    assert "model.safetensors" in listed.split()
    assert not any(name in listed for name in ("model.ckpt", "eval.network", "notes.txt"))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.BatchNorm2d(3), Colours())
        self.validated, self.training_step_outputs = {}, []

    def forward(self, images):
        return self.network(images) / (10 + self.current_epoch)

    def training_step(self, batch, _index):
        self.training_step_outputs.append(torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))
        return self.training_step_outputs[-1]

    def validation_step(self, batch, _index):
        top1, loss = self.validated[self.current_epoch + 1] = numbers(self(batch[0]), batch[1])
        self.log_dict({"val_accuracy": top1 / 100, "val_loss": loss})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def fit(folder, val, averaging, is_ours_first=True, **options):
    lightning.seed_everything(0)
    module, images = Module(), TensorDataset(*tensors(val))
    both = [Callback(folder, val_dir=val, transform=PLAIN), averaging][:: 1 if is_ours_first else -1]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=3, default_root_dir=folder, callbacks=both, **quiet, **options)
    trainer.fit(module, DataLoader(images, 4), DataLoader(images, 12))
    return module.validated


@pytest.mark.filterwarnings("ignore")
def test_lightning_rows_are_of_the_averaged_weights(tmp_path, val):
    expected = fit(tmp_path / "first", val, callbacks.WeightAveraging())
    assert_rows(tmp_path / "first", expected)
    assert_recorded(tmp_path / "first/model.ckpt-9.pt", expected[3], "val")
    assert [path.name for path in tmp_path.glob("first/checkpoints/*")] == ["epoch=2-step=9.ckpt"]
    assert abs(fit(tmp_path / "raw", val, callbacks.Callback())[3][1] - expected[3][1]) > 0.002

    fit(tmp_path / "seldom", val, callbacks.WeightAveraging(), check_val_every_n_epoch=2)
    assert_rows(tmp_path / "seldom", expected)
    assert_rows(tmp_path / "last", fit(tmp_path / "last", val, callbacks.EMAWeightAveraging(decay=0.8), False))


@pytest.mark.filterwarnings("ignore")
def test_stochastic_weight_averaging_keeps_its_extra_epoch(tmp_path, val):
    expected = fit(tmp_path, val, callbacks.StochasticWeightAveraging(0.5, swa_epoch_start=1))
    assert len(expected) == 4
    assert_rows(tmp_path, expected)
