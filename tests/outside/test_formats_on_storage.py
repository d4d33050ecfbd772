"""Every checkpoint format with its side files, and every layout of data, on every kind of storage."""

import shutil

import onnx
import pytest
import torch
import transformers
from conftest import predict, run, table, unpacked, worst_difference
from data_layouts import LAYOUTS
from PIL import Image
from s3_server import S3Server
from torch_side import lively

FORMATS = ["safetensors", "shards", "pytorch", "onnx", "onnx-external-data", "tflite"]
STORAGE = ["disk", "s3", "gs"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's weed is not installed")
    server = S3Server(tmp_path_factory.mktemp("s3"))
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.process.kill()
        server.process.wait()


@pytest.fixture
def place(request, monkeypatch, tmp_path):
    """Puts a folder on the kind of storage that the test is for, and returns its address."""
    if request.param == "disk":
        return str
    server = request.getfixturevalue("server")
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    for name, value in (server.environment() | {"DAWNWATCH_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)

    def upload(folder):
        server.upload(folder, tmp_path.name)
        return f"{request.param}://runs/{tmp_path.name}"

    return upload


class Logits(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images).logits


def misalign(folder):
    """As PyTorch leaves the external tensors that follow a mask of an odd length."""
    model, data = onnx.load(folder / "model.onnx", load_external_data=False), folder / "model.onnx.data"
    offsets = [entry for tensor in model.graph.initializer for entry in tensor.external_data if entry.key == "offset"]
    assert offsets
    for offset in offsets:
        offset.value = str(int(offset.value) + 1)
    data.write_bytes(b"\0" + data.read_bytes())
    (folder / "model.onnx").write_bytes(model.SerializeToString())


@pytest.fixture(scope="module")
def runs(photos, tmp_path_factory):
    """A run of one checkpoint in each format, and their logits. Only the side files tell the preprocessing."""
    root = tmp_path_factory.mktemp("formats")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32, 64], depths=[1, 1], num_labels=4)
    processor = transformers.ConvNextImageProcessorPil(
        size={"shortest_edge": 48},
        crop_pct=0.75,
        resample=3,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    originals = [Image.open(path) for path in sorted(photos.glob("val/*/*"))]
    images = processor(originals, return_tensors="pt").pixel_values
    network = lively(transformers.ResNetForImageClassification(config), images)
    folders = {name: root / name / "checkpoint-5" for name in FORMATS}
    for folder in folders.values():
        config.save_pretrained(folder)
        processor.save_pretrained(folder)
        (folder / "trainer_state.json").write_text('{"epoch": 2.0}')
    network.save_pretrained(folders["safetensors"])
    network.save_pretrained(folders["shards"], max_shard_size="16KB")
    torch.save(network.state_dict(), folders["pytorch"] / "pytorch_model.bin")
    for name in ("onnx", "onnx-external-data"):
        torch.onnx.export(Logits(network).eval(), (images,), folders[name] / "model.onnx", external_data=name != "onnx")
    misalign(folders["onnx-external-data"])
    lite = folders["tflite"] / "model.tflite"
    run("evaluator", "--mode=export", "--checkpoint", folders["safetensors"], "--output", lite)
    return root, network(images).logits


@pytest.mark.parametrize("place", STORAGE, indirect=True)
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_pytorchs_logits(tmp_path, photos, runs, name, place):
    root, logits = runs
    model_dir = place(root / name)
    assert worst_difference(predict(tmp_path, f"{model_dir}/checkpoint-5", "--data_dir", photos), logits) < 1e-3
    flags = ["--data_dir", photos, "--output_dir", tmp_path, "--once", "--save_predictions"]
    run("evaluator", "--model_dir", model_dir, *flags)
    assert [row["epoch"] for row in table(tmp_path / "results.tsv")] == ["2"]
    assert worst_difference(table(tmp_path / "eval/predictions-5.tsv"), logits) < 1e-3


@pytest.fixture(scope="module")
def tensorflow(tmp_path_factory):
    tf = unpacked("tf-resnet18-run", tmp_path_factory)
    for path in (tf / "model_dir").iterdir():
        if not path.name.startswith("model.ckpt-1251."):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return tf


@pytest.mark.parametrize("place", STORAGE, indirect=True)
def test_a_tensorflow_bundle_gives_tensorflows_accuracy(tmp_path, tensorflow, place):
    flags = ["--mode=eval", "--use_fast_lr", "--train_batch_size=1024", "--once", "--output_dir", tmp_path]
    run("evaluator", "--model_dir", place(tensorflow / "model_dir"), "--data_dir", tensorflow / "data", *flags)
    expected = [row for row in table(tensorflow / "expected-accuracy.tsv") if row["trained_at"] == row["scored_at"]]
    assert [row["top1Accuracy"] for row in table(tmp_path / "results.tsv")] == [expected[0]["top1Accuracy"]]


@pytest.mark.parametrize("place", ["s3"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_read_from_a_bucket(tmp_path, photos, runs, layout, place):
    root, logits = runs
    LAYOUTS[layout](photos / "val", tmp_path / "data")
    rows = predict(tmp_path, root / "safetensors/checkpoint-5", "--data_dir", place(tmp_path / "data"))
    assert worst_difference(rows, logits) < 1e-3
