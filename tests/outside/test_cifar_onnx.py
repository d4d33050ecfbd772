"""A CIFAR-10 network as ONNX, with the flags that the log gives, against PyTorch's own count of correct test images.

The network is trained here for some seconds. Like akamaster/pytorch_resnet_cifar10's, it takes whole images with
ImageNet's mean and deviation. An ONNX file records neither, so the evaluator has to assume both, and
withholds the score until flags confirm them.
"""

import numpy as np
import pytest
import torch
from conftest import advised_flags, run
from PIL import Image
from torch import nn
from torch_side import NORMALIZE


def loaded(split, per_class):
    """Pixels, with the channels first, and labels."""
    classes = [sorted(folder.iterdir())[:per_class] for folder in sorted(split.iterdir())]
    pixels = np.stack([np.asarray(Image.open(path)) for paths in classes for path in paths])
    labels = [label for label, paths in enumerate(classes) for _ in paths]
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor(labels)


@pytest.fixture(scope="module")
def network(cifar):
    torch.manual_seed(0)
    pixels, labels = loaded(cifar / "train", 400)
    images = NORMALIZE(pixels / 255)
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for batch in torch.randint(len(labels), (150, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
    return network.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def held_out(cifar):
    return loaded(cifar / "test", 200)


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory, cifar, held_out):
    """In CIFAR-10's own binary format, so that both sides see the same pixels whatever their JPEG decoders do."""
    folder = tmp_path_factory.mktemp("binary") / "cifar-10-batches-bin"
    folder.mkdir()
    pixels, labels = held_out
    records = torch.cat([labels.byte()[:, None], pixels.flatten(1)], 1).numpy()
    records.tofile(folder / "test_batch.bin")
    for number in range(1, 6):
        records[:1].tofile(folder / f"data_batch_{number}.bin")
    (folder / "batches.meta.txt").write_text("\n".join(sorted(path.name for path in (cifar / "test").iterdir())))
    return folder


@pytest.mark.parametrize("axes", [(0,), (0, 2, 3)], ids=["fixed size", "dynamic size"])
def test_the_assumptions_are_right_once_confirmed(tmp_path, network, held_out, data_dir, axes):
    pixels, labels = held_out
    logits = network(NORMALIZE(pixels / 255))
    correct = (logits.argmax(1) == labels).sum().item()
    assert correct > 0.3 * len(labels), "the network should have learnt something"

    path, shapes = tmp_path / "net.onnx", (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)
    torch.onnx.export(network, (torch.zeros(2, 3, 32, 32),), path, dynamic_shapes=shapes, verbose=False)
    flags = ["--checkpoint", path, "--data_dir", data_dir]
    assumed = run("evaluator", *flags, status=3)
    assert assumed.stdout == ""
    header, values = run("evaluator", *flags, *advised_flags(assumed.stderr)).stdout.splitlines()
    score = dict(zip(header.split("\t"), map(float, values.split("\t")), strict=True))
    assert (score["image_size"], score["images"]) == (32, len(labels))
    assert round(score["top1Accuracy"] / 100 * len(labels)) == correct
    # A crop costs so weak a network almost no accuracy, but it shows in the loss.
    assert score["loss"] == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), abs=2e-4)
