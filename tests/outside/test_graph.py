"""What real exporters write runs on our kernels, and gives its own framework's logits."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from conftest import predict, run, table, top5, worst_difference
from test_published_models import downloaded
from torch import nn
from torch_side import AS_INPUTS, inputs, lively

SMALL_VIT = {"img_size": 64, "depth": 2}
NETWORKS = {
    "mobilenetv3_small_050": {},
    "test_efficientnet": {},
    "convnext_atto": {"depths": (1, 1, 1, 1), "ls_init_value": 0.5},
    "vit_tiny_patch16_224": SMALL_VIT,
}
EXPORTERS = {
    "traced": {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}},
    # It has no layer norm, GELU or hard-swish, so each is written in pieces.
    "traced at opset 11 with a fixed batch": {"dynamo": False, "opset_version": 11},
    "dynamo with external data and a fixed batch": {"external_data": True, "verbose": False},
}


@pytest.fixture(scope="module")
def images(photos):
    return inputs(photos)


def assert_on_our_kernels(tmp_path, photos, expected, *flags):
    """Of `epoch_1.onnx`."""
    assert np.asarray(expected).std(0).max() > 0.02, "the network should tell images apart"
    run("evaluator", "--model_dir", tmp_path, "--data_dir", photos, "--once", "--save_predictions", *AS_INPUTS, *flags)
    assert json.loads((tmp_path / "eval/scores/1.json").read_text())["engine"] == "kernels"
    assert worst_difference(table(tmp_path / "eval/predictions-1.tsv"), expected) < 1e-3


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", NETWORKS)
def test_pytorchs_exporters(tmp_path, photos, images, name, exporter):
    # Its fused attention needs opset 14.
    timm.layers.set_fused_attn("opset 11" not in exporter)
    network = lively(timm.create_model(name, num_classes=4, **NETWORKS[name]), images)
    timm.layers.set_fused_attn(True)
    torch.onnx.export(network, (images[:3],), tmp_path / "epoch_1.onnx", **EXPORTERS[exporter])
    assert_on_our_kernels(tmp_path, photos, network(images))


def test_a_hugging_face_network_that_computes_its_masks(tmp_path, photos, images):
    sizes = {"image_size": 64, "window_size": 4, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2]}
    network = lively(transformers.SwinForImageClassification(transformers.SwinConfig(num_labels=4, **sizes)), images)
    torch.onnx.export(network, (images[:3],), tmp_path / "epoch_1.onnx", **EXPORTERS["traced"])
    assert_on_our_kernels(tmp_path, photos, network(images).logits)


class RareOperators(nn.Module):
    """Each branch gives a map of 12 channels, or a part of one."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 12, 5, stride=3, padding=(2, 4), dilation=(1, 2), padding_mode="reflect")
        self.layers = nn.ModuleList(
            [
                nn.MaxPool2d(3, 2, ceil_mode=True),
                nn.MaxPool2d((2, 3), (3, 1), (1, 0), dilation=(2, 1)),
                nn.AvgPool2d(3, 2, 1, ceil_mode=True),
                nn.AvgPool2d(4, 3, 2, ceil_mode=True, count_include_pad=False),
                nn.Sequential(nn.ReplicationPad2d((1, 2, 3, 0)), nn.ZeroPad2d((-2, 1, 0, -3))),
                nn.Sequential(nn.GroupNorm(3, 12), nn.PReLU(12)),
                nn.Sequential(nn.Conv2d(12, 12, (1, 4), padding="same", groups=4), nn.Mish()),
                nn.Sequential(nn.Upsample(size=(9, 30), mode="bilinear"), nn.GELU("tanh")),
                nn.Sequential(nn.Upsample(scale_factor=1.5, mode="bicubic", align_corners=True), nn.Softplus()),
                nn.Sequential(nn.Upsample(size=(33, 7)), nn.Softmax(1)),
                nn.Sequential(nn.Flatten(2), nn.Conv1d(12, 12, 5, 2), nn.MaxPool1d(2), nn.Unflatten(2, (-1, 1))),
            ]
        )
        self.register_buffer("mask", torch.rand(22, 22) > 0.5, persistent=False)
        self.head = nn.Linear(12 * 3 * (len(self.layers) + 3), 4)

    def forward(self, x):
        x = self.stem(x)
        maps = [layer(x) for layer in self.layers]
        maps += [
            x.roll(3, 2).flip(3)[:, :, 1::4],
            x.masked_fill(self.mask, -2),
            F.normalize(x, dim=1).repeat(1, 1, 2, 1),
        ]
        parts = [part for map in maps for part in (map.mean((2, 3)), map[:, :, -1, -1], map[:, :, 1].amax(2))]
        return self.head(torch.cat(parts, 1))


@pytest.mark.parametrize("exporter", ["traced", "dynamo with external data and a fixed batch"])
def test_rarer_operators(tmp_path, photos, images, exporter):
    torch.manual_seed(0)
    network = lively(RareOperators(), images)
    torch.onnx.export(network, (images[:3],), tmp_path / "epoch_1.onnx", **EXPORTERS[exporter])
    assert_on_our_kernels(tmp_path, photos, network(images))


KERAS_EXPORT = """
import keras, numpy as np
from keras import layers
keras.utils.set_random_seed(0)
images = keras.Input((64, 64, 3))
x = layers.Conv2D(16, 3, 2, "same", activation="hard_silu")(images)
x = layers.ReLU(6)(layers.BatchNormalization()(layers.DepthwiseConv2D(5, 2)(layers.ZeroPadding2D(((1, 2), (1, 2)))(x))))
x = x * layers.Dense(16, "sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(x))
x = layers.Dense(8, "gelu")(layers.MaxPooling2D(3, 4, "same")(x))
model = keras.Model(images, layers.Dense(4)(layers.Flatten()(x)))
np.save("logits.npy", model.predict(np.load("pixels.npy")))
model.export("epoch_1.onnx", format="onnx")
"""


def test_keras_exporter_with_the_channels_last(tmp_path, photos, images):
    np.save(tmp_path / "pixels.npy", images.permute(0, 2, 3, 1).numpy())
    subprocess.run([sys.executable, "-c", KERAS_EXPORT], cwd=tmp_path, check=True)
    assert_on_our_kernels(tmp_path, photos, np.load(tmp_path / "logits.npy"))


def test_an_operator_that_the_graph_lacks_is_named_once_and_left_to_rten(tmp_path, photos, images):
    layers = [nn.ConvTranspose2d(3, 8, 2, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)]
    network = lively(nn.Sequential(*layers), images)
    torch.onnx.export(network, (images,), tmp_path / "epoch_1.onnx", **EXPORTERS["traced"])
    os.link(tmp_path / "epoch_1.onnx", tmp_path / "epoch_2.onnx")
    flags = ["--once", "--save_predictions", "--dtype=bf16", "--kernels=stock", *AS_INPUTS]
    log = run("evaluator", "--model_dir", tmp_path, "--data_dir", photos, *flags).stderr
    assert log.count("in fp32, because of the operator ConvTranspose") == 1
    score = json.loads((tmp_path / "eval/scores/2.json").read_text())
    assert (score["engine"], score["dtype"]) == ("rten", "fp32")
    assert worst_difference(table(tmp_path / "eval/predictions-2.tsv"), network(images)) < 1e-3


def test_bf16_chooses_the_classes_that_f32_does(tmp_path, sample, monkeypatch):
    """On the CPU's own instructions if it has them, and otherwise on their emulation."""
    downloaded("timm/resnet50.a1_in1k", "config.json")
    monkeypatch.setenv("DAWNWATCH_SIMD", "emulated-bf16")
    flags = ["hf:timm/resnet50.a1_in1k", *sample, "--image_size=160"]
    exact, rounded = (map(top5, predict(tmp_path, *flags, f"--dtype={dtype}")) for dtype in ("f32", "bf16"))
    pairs = list(zip(exact, rounded, strict=True))
    agreement = np.mean([first[0][0] == second[0][0] for first, second in pairs])
    difference = np.mean([abs(first[1][0] - second[1][0]) for first, second in pairs])
    print(f"bf16: top-1 agreement {agreement:.1%}, mean top-logit difference {difference:.4f}")
    assert agreement >= 0.98 and difference > 1e-3
