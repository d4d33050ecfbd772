"""No image's logits depend on another's, and none are taken for probabilities."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import predict, run, worst_difference
from PIL import Image
from torch import nn
from torch_side import transformed
from torchvision.transforms import ToTensor

FLAGS = ["--image_size=7", "--crop_pct=1", "--interpolation=bilinear", "--mean=0", "--std=1"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Sixteen dim images, of which one has white corners."""
    folder = tmp_path_factory.mktemp("dim")
    pixels = np.random.default_rng(0).integers(0, 100, (16, 7, 7, 3), np.uint8)
    pixels[5, ::6, ::6] = 255
    for index, image in enumerate(pixels):
        (folder / f"val/{index // 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"val/{index // 4}/{index:02}.png")
    return folder


@pytest.fixture(scope="module")
def images(data):
    torch.manual_seed(0)
    return transformed(data, ToTensor())


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.function(x, *self.layers)


def exported(folder, network, example, has_fixed_batch=False):
    axes = None if has_fixed_batch else {"x": {0: "n"}}
    torch.onnx.export(network, (example,), folder / "model.onnx", dynamo=False, input_names=["x"], dynamic_axes=axes)
    return folder / "model.onnx"


@pytest.mark.parametrize("has_fixed_batch", [False, True])
def test_an_image_with_huge_activations_does_not_spoil_the_next(tmp_path, data, images, has_fixed_batch):
    def forward(x, first, wide, head):
        tokens = first((x + 1e30 * (x - 0.9).relu()).flatten(2).transpose(1, 2))
        if has_fixed_batch:
            # With the images side by side in each token's rows, as `MultiheadAttention` has them.
            return head(wide(tokens.transpose(0, 1).reshape(49 * 8, 384)).tanh().reshape(49, 8, 384).mean(0))
        return head(wide(tokens).tanh().mean(1))

    network = Function(forward, nn.Linear(3, 384), nn.Linear(384, 384), nn.Linear(384, 4))
    rows = predict(tmp_path, exported(tmp_path, network, images[:8], has_fixed_batch), "--data_dir", data, *FLAGS)
    expected = torch.cat([network(batch) for batch in images.split(8)])
    others = [index for index in range(16) if index != 5]
    assert worst_difference([rows[index] for index in others], expected[others]) < 1e-5


def test_a_graph_that_mixes_its_batch_gets_one_image_at_a_time_on_rten(tmp_path, data, images):
    network = Function(lambda x, head: head((x / x.max()).flatten(1).sort(1).values), nn.Linear(147, 4))
    flags = ["--checkpoint", exported(tmp_path, network, images), "--data_dir", data, *FLAGS]
    assert "rten" in run("evaluator", *flags).stderr
    expected = torch.cat([network(image[None]) for image in images])
    assert worst_difference(predict(tmp_path, *flags[1:]), expected) < 1e-5


@pytest.mark.parametrize("ending", [lambda x: x, lambda x: x.clamp(-50, 50)], ids=["a layer", "another operator"])
def test_logits_that_sum_to_one_on_a_blank_image_stay_logits(tmp_path, data, images, ending):
    network = Function(lambda x, head: ending(head(x.flatten(1))), nn.Linear(147, 4))
    network.layers[0].bias.fill_(0.25)
    output = run("evaluator", "--checkpoint", exported(tmp_path, network, images), "--data_dir", data, *FLAGS).stdout
    score = dict(zip(*(line.split("\t") for line in output.splitlines()), strict=True))
    expected = F.cross_entropy(network(images), torch.arange(16) // 4).item()
    assert float(score["loss"]) == pytest.approx(expected, abs=1e-3)


def test_pytorch_refuses_a_network_that_mixes_its_batch(tmp_path, data):
    source = "nn.Sequential(nn.Conv2d(3, 4, 7), nn.BatchNorm2d(4, track_running_stats=False), nn.Flatten())"
    (tmp_path / "net.py").write_text(f"from torch import nn\nnet = {source}")
    torch.save(eval(source).state_dict(), tmp_path / "model.pt")
    flags = ["--data_dir", data, *FLAGS, f"--network={tmp_path}/net.py:net", "--engine=pytorch"]
    log = run("evaluator", "--checkpoint", tmp_path / "model.pt", *flags, status=1).stderr
    assert "depend on the others in its batch" in log
