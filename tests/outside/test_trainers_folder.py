"""A trainer's deletions, searches and uploads, and its images, with an evaluator in its folder."""

import base64
import contextlib
import os
import shutil
import subprocess
import time
import zipfile
from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
import torch
import transformers
from conftest import run, table
from measuring import binary
from safetensors.torch import save_file
from torchvision.datasets import ImageFolder

STATED = ["--network=torchvision:resnet18", "--image_size=16", "--crop_pct=1", "--interpolation=bilinear"]
STATED += ["--mean=0.5", "--std=0.5"]


@pytest.fixture(scope="module")
def save():
    """Saves a network that answers the first class, with other weights each time."""
    network = timm.create_model("resnet18", num_classes=4, channels=(4, 4, 4, 4)).requires_grad_(False)
    network.fc.weight.zero_()
    network.fc.bias.zero_()

    def save(path):
        network.fc.bias[0] += 0.1
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(".new.tmp")
        (save_file if path.suffix == ".safetensors" else torch.save)(network.state_dict(), partial)
        # The evaluator gives a fresh folder a few seconds to be filled.
        os.utime(partial, (time.time() - 10,) * 2)
        partial.rename(path)

    return save


@contextlib.contextmanager
def evaluating(folder, photos, *flags):
    command = [binary("evaluator"), "--model_dir", folder, "--data_dir", photos, *STATED, *map(str, flags)]
    with subprocess.Popen(command) as evaluator:
        try:
            yield evaluator
        finally:
            evaluator.terminate()


def wait_until(holds):
    deadline = time.time() + 60
    while not holds():
        assert time.time() < deadline
        time.sleep(0.005)


def epochs(folder):
    with contextlib.suppress(FileNotFoundError):
        return [int(row["epoch"]) for row in table(folder / "results.tsv")]
    return []


def test_the_trainer_can_delete_its_folder_and_begin_again(tmp_path, photos, save, monkeypatch):
    """Each file takes a moment to delete, as large ones do, which leaves the evaluator time to answer."""
    folder, unlink = tmp_path / "run", os.unlink

    def unlink_slowly(*arguments, **options):
        unlink(*arguments, **options)
        time.sleep(0.003)

    with evaluating(folder, photos, "--poll_interval=0.01") as evaluator:
        for last_epoch in (3, 2) * 2:
            expected = list(range(1, last_epoch + 1))
            for epoch in expected:
                save(folder / f"epoch_{epoch}.pt")
            wait_until(lambda expected=expected: epochs(folder) == expected)
            wait_until(lambda: (folder / "export/best").exists() and (folder / "results.xlsx").exists())
            wait_until(lambda count=last_epoch: f"{count} scored" in (folder / "report.html").read_text())
            time.sleep(0.1)
            with monkeypatch.context() as patch:
                patch.setattr(os, "unlink", unlink_slowly)
                shutil.rmtree(folder)
        assert evaluator.poll() is None


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("epoch_{}.pt", "*.pt"), ("epoch_{}.safetensors", "*.safetensors"), ("checkpoint-{}/model.bin", "checkpoint-*")],
)
def test_a_trainer_that_keeps_its_newest_three_keeps_three(tmp_path, photos, save, name, pattern):
    """Nothing is scored before the fifth is saved, since the table of slices is a pipe that is not written yet."""
    os.mkfifo(tmp_path / "slices.csv")
    folder = tmp_path / "run"
    flags = ["--slices", tmp_path / "slices.csv", "--steps_per_epoch=1", "--train_epochs=7"]
    flags += ["--checkpoint_pattern", name.format(r"(?<step>\d+)")]
    with evaluating(folder, photos, *flags) as evaluator:
        for epoch in range(1, 7):
            save(folder / name.format(epoch))
            if epoch == 5:
                (tmp_path / "slices.csv").write_text("image,side\n0/0.png,left\n")
            if epoch < 5:
                wait_until(lambda epoch=epoch: list(folder.glob(f"_dawnwatch/held/{epoch}-*")))
            else:
                wait_until(lambda epoch=epoch: epoch in epochs(folder) and (folder / "export/best").exists())
            found = sorted(folder.rglob(pattern), key=lambda path: path.stat().st_mtime_ns)
            own = [name.format(kept).split("/")[0] for kept in range(max(1, epoch - 3), epoch + 1)]
            assert [str(path.relative_to(folder)) for path in found] == own
            for path in found[:-3]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        save(folder / name.format(7))
        assert evaluator.wait(60) == 0
    assert epochs(folder) == list(range(1, 8))
    for export in ("best", "final"):
        files = {path.name for path in (folder / "export" / export).iterdir()}
        assert files == {"config.json", "metrics.json", "model.onnx", "model.safetensors"}


def test_nothing_is_written_among_the_images(tmp_path, photos, save):
    for part in ("train", "eval"):
        shutil.copytree(photos / "val", tmp_path / part)
    before = sorted((tmp_path / "eval").rglob("*"))
    for epoch in (1, 2):
        save(tmp_path / f"epoch_{epoch}.pt")
        for data in (tmp_path, tmp_path / "eval"):
            run("evaluator", "--model_dir", tmp_path, "--data_dir", data, "--once", *STATED)
    assert epochs(tmp_path) == [1, 2]
    assert "2 scored" in run("evaluator", "--mode=report", tmp_path).stdout

    refused = run("evaluator", "--model_dir", tmp_path / "eval/run", "--data_dir", tmp_path, *STATED, status=1)
    assert "--output_dir" in refused.stderr
    assert "--model_dir of its own" in run("trainer", "--model_dir", tmp_path, "--data_dir", tmp_path, status=1).stderr
    assert sorted((tmp_path / "eval").rglob("*")) == before
    assert ImageFolder(tmp_path / "eval").classes == ["0", "1", "2", "3"]


def uploaded_by_trainer(folder, monkeypatch):
    """The files that `Trainer.push_to_hub` picks. The hub's client is stopped before it sends any."""
    picked = []
    prepare = huggingface_hub.HfApi._prepare_upload_folder_additions

    def upload_folder(api, *, folder_path, ignore_patterns, **_):
        patterns = ignore_patterns + huggingface_hub.utils.DEFAULT_IGNORE_PATTERNS
        picked.extend(prepare(api, folder_path, "", ignore_patterns=patterns))

    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", upload_folder)
    trainer = transformers.Trainer.__new__(transformers.Trainer)
    trainer.args = SimpleNamespace(output_dir=str(folder), should_save=True, hub_token=None, hub_revision=None)
    trainer.args.hub_model_id = trainer.hub_model_id = "nobody/nothing"
    trainer.callback_handler = SimpleNamespace(on_push_begin=lambda *_: None)
    trainer.state = trainer.control = trainer.model = None
    for method in ("save_model", "create_model_card", "_finish_current_push"):
        setattr(trainer, method, lambda *_, **__: None)
    trainer.is_world_process_zero = lambda: True
    trainer.push_to_hub(token=False)
    return {addition.path_in_repo for addition in picked}


def content(path):
    if path.suffix != ".xlsx":
        return path.read_bytes()
    with zipfile.ZipFile(path) as workbook:
        return b"".join(map(workbook.read, workbook.namelist()))


def test_no_picture_path_or_held_checkpoint_is_uploaded_or_added(tmp_path, photos, save, monkeypatch):
    data = shutil.copytree(photos, tmp_path / "secret place/photos")
    for image in list(data.rglob("*.png")):
        image.rename(image.with_stem(f"secret patient {image.stem}"))
    folder = tmp_path / "secret project/output"
    save(folder / "checkpoint-1/model.safetensors")
    flags = ["--model_dir", folder, "--data_dir", data, "--steps_per_epoch=1", *STATED]
    run("evaluator", *flags, "--once")
    for name in ("by_hand.html", "by_hand.xlsx"):
        run("evaluator", "--mode=report", folder, "--output", folder / name)
    save(folder / "checkpoint-2/model.safetensors")
    assert "still holds 1 checkpoint" in run("evaluator", *flags, "--slices=absent.csv", status=1).stderr

    jpeg = base64.b64encode(b"\xff\xd8\xff\xe0\x00\x10")
    private = content(folder / "_dawnwatch/mistakes.html")
    assert jpeg in private and b"secret patient" in private and os.fsencode(data) in private
    uploaded = uploaded_by_trainer(folder, monkeypatch)
    assert {"report.html", "results.xlsx", "by_hand.html", "eval/scores/1.json"} <= uploaded
    weights = content(folder / "checkpoint-2/model.safetensors")
    for name in uploaded:
        assert not [secret[:20] for secret in (jpeg, b"secret", weights) if secret in content(folder / name)], name

    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    added = subprocess.run(["git", "add", "--all", "--dry-run"], cwd=folder, check=True, capture_output=True).stdout
    assert b"report.html" in added and b"_dawnwatch" not in added
