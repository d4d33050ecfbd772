"""Tensors as tools leave them, and networks with other inputs and outputs, against PyTorch."""

import copy
import json
import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from ai_edge_litert import schema_py_generated as tflite
from conftest import predict, run, worst_difference
from flatbuffers import Builder
from torch import nn
from torch_side import AS_INPUTS, CROP, NORMALIZE, RESNET, inputs, lively, prepared
from torchvision import transforms

LABELS = torch.arange(8) // 2


def small_resnet(images, **options):
    return lively(timm.create_model("resnet18", **{"num_classes": 4} | options, channels=(8, 16, 24, 32)), images)


@pytest.fixture(scope="module")
def images(photos):
    return inputs(photos)


@pytest.fixture(scope="module")
def network(images):
    return small_resnet(images)


def exported(path, network, example):
    torch.onnx.export(network, (example,), path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    return path


def saved(path, network):
    torch.save(network.state_dict(), path)
    return path


def stated(checkpoint, data):
    """Only bare weights leave their network open."""
    return ["--data_dir", data, *AS_INPUTS, *([RESNET] if checkpoint.suffix == ".pt" else [])]


def scored(checkpoint, data, *flags):
    header, row = run("evaluator", "--checkpoint", checkpoint, *stated(checkpoint, data), *flags).stdout.splitlines()
    return dict(zip(header.split("\t"), map(float, row.split("\t")), strict=True))


def assert_logits(tmp_path, checkpoint, data, expected, *flags, tolerance=1e-3):
    assert expected.std(0).max() > 20 * tolerance, "the network should tell images apart"
    assert worst_difference(predict(tmp_path, checkpoint, *stated(checkpoint, data), *flags), expected) < tolerance


class Then(nn.Module):
    def __init__(self, network, after=lambda x: x, before=lambda x: x):
        super().__init__()
        self.network, self.after, self.before = network, after, before

    def forward(self, x):
        return self.after(self.network(self.before(x)))


ENDINGS = {
    "softmax": lambda x: x.softmax(1),
    "softmax spelled out": lambda x: x.exp() / x.exp().sum(1, keepdim=True),
    "log softmax": lambda x: x.log_softmax(1),
    "pooled shape": lambda x: x[:, :, None, None],
    "softmax in a pooled shape": lambda x: x.softmax(1)[:, :, None, None],
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_loss_is_pytorchs_however_the_graph_ends(tmp_path, photos, images, network, ending):
    path = exported(tmp_path / "model.onnx", Then(network, ENDINGS[ending]).eval(), images)
    assert scored(path, photos)["loss"] == pytest.approx(F.cross_entropy(network(images), LABELS).item(), abs=1e-3)


def test_a_graph_that_takes_bytes_gets_them(tmp_path, photos, images, network):
    pixels = prepared(photos, transforms.PILToTensor()).permute(0, 2, 3, 1)
    mean, std = (torch.tensor(values)[:, None, None] for values in (NORMALIZE.mean, NORMALIZE.std))
    whole = Then(network, before=lambda x: (x.permute(0, 3, 1, 2).float() / 255 - mean) / std).eval()
    rows = predict(tmp_path, exported(tmp_path / "model.onnx", whole, pixels), "--data_dir", photos, *CROP)
    assert network(images).std(0).max() > 0.02, "the network should tell images apart"
    assert worst_difference(rows, network(images)) < 1e-3


@pytest.mark.parametrize("name", ["model.pt", "model.onnx"])
def test_one_channel_gets_grey_images(tmp_path, photos, name):
    grey = prepared(photos, transforms.ToTensor(), transforms.Grayscale(), transforms.Normalize([0.5], [0.25]))
    network = small_resnet(grey, in_chans=1)
    path = saved(tmp_path / name, network) if name == "model.pt" else exported(tmp_path / name, network, grey)
    assert_logits(tmp_path, path, photos, network(grey), "--mean=0.5", "--std=0.25", tolerance=3e-3)


@pytest.mark.parametrize("kind", ["weights", "onnx", "onnx with a sigmoid"])
def test_one_logit_is_two_classes(tmp_path, photos, kind):
    for name in "01":
        shutil.copytree(photos / "val" / name, tmp_path / "data/val" / name)
    images = inputs(tmp_path / "data")
    network = small_resnet(images, num_classes=1)
    if kind == "weights":
        path = saved(tmp_path / "model.pt", network)
    else:
        ending = (lambda x: x.sigmoid()[:, 0]) if "sigmoid" in kind else (lambda x: x)
        path = exported(tmp_path / "model.onnx", Then(network, ending).eval(), images)
    logits, labels = network(images)[:, 0], LABELS[:4].float()
    (tmp_path / "classes.txt").write_text("0\n1\n")
    for flags in ([], ["--classes", tmp_path / "classes.txt"]):
        score = scored(path, tmp_path / "data", *flags)
        assert score["loss"] == pytest.approx(F.binary_cross_entropy_with_logits(logits, labels).item(), abs=1e-3)
        assert score["top1Accuracy"] == 100 * ((logits > 0) == labels).float().mean()


def compile_blocks(network):
    for stage in (network.layer1, network.layer3):
        for index, block in enumerate(stage):
            stage[index] = torch.compile(block)


def count_operations(network):
    """As `thop.profile` leaves a network."""
    for module in network.modules():
        module.register_buffer("total_ops", torch.zeros(1, dtype=torch.float64))
        module.register_buffer("total_params", torch.zeros(1, dtype=torch.float64))


def end_in_log_softmax(network):
    network.fc = nn.Sequential(network.fc, nn.LogSoftmax(1))


@pytest.mark.parametrize("change", [compile_blocks, count_operations, end_in_log_softmax])
def test_tensors_as_tools_leave_them(tmp_path, photos, images, network, change):
    changed = copy.deepcopy(network)
    change(changed)
    assert changed.state_dict().keys() != network.state_dict().keys()
    assert_logits(tmp_path, saved(tmp_path / "model.pt", changed), photos, network(images))


def test_shards_are_one_checkpoint_and_a_missing_one_is_named(tmp_path, photos, images):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=4)
    network = lively(transformers.ResNetForImageClassification(config), images)
    folder = tmp_path / "run/checkpoint-5"
    network.save_pretrained(folder, max_shard_size="8KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 1
    assert_logits(tmp_path, folder, photos, network(images).logits)
    flags = ["--model_dir", folder.parent, "--data_dir", photos, *AS_INPUTS, "--steps_per_epoch=5", "--once"]
    assert "1 checkpoint scored" in run("evaluator", *flags).stderr
    shards[1].unlink()
    assert shards[1].name in run("evaluator", "--checkpoint", folder, "--data_dir", photos, status=1).stderr


def test_a_tflite_file_is_recorded_as_computed_in_fp32(tmp_path, photos, network):
    weights = saved(tmp_path / "weights", network)
    run(
        "evaluator",
        "--mode=export",
        "--checkpoint",
        weights,
        *AS_INPUTS,
        "--output",
        tmp_path / "epoch_1.tflite",
    )
    log = run(
        "evaluator",
        "--model_dir",
        tmp_path,
        "--data_dir",
        photos,
        "--once",
        "--dtype=bf16",
        "--kernels=stock",
        "--checkpoint_pattern=epoch_(?<epoch>\\d+)\\.tflite",
    ).stderr
    assert "--dtype bf16 is unused" in log
    score = json.loads((tmp_path / "eval/scores/1.json").read_text())
    assert score["conditions"]["method"]["scored_by"]["dtype"] == "fp32" and "bf16" not in json.dumps(score)


def test_a_tflite_operator_that_we_lack_is_not_called_damage(tmp_path, photos, network):
    path = tmp_path / "model.tflite"
    run(
        "evaluator",
        "--mode=export",
        "--checkpoint",
        saved(tmp_path / "model.pt", network),
        "--image_size=64",
        "--output",
        path,
    )
    model = tflite.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    model.operatorCodes[0].builtinCode = model.operatorCodes[0].deprecatedBuiltinCode = tflite.BuiltinOperator.TANH
    builder = Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())
    log = run("evaluator", "--checkpoint", path, "--data_dir", photos, status=1).stderr
    assert "an operator" in log and "--eval_command" in log and "damaged" not in log and "corrupt" not in log
