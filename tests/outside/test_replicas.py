"""A step that replicas divide, against the same shards in PyTorch."""

import itertools
import json

import pytest
import torch
from conftest import run
from safetensors.torch import load_file
from test_pytorch_parity import batch, loaded, photographs, standardised
from torchvision import transforms

RATE = 0.5


def sharded_step(first, images, labels, shards):
    """Batch norm sees one shard at a time, and the running statistics are averaged."""
    networks = [loaded("resnet20", first).double() for _ in shards]
    outputs = [
        (network(images[shard].double()), labels[shard]) for network, shard in zip(networks, shards, strict=True)
    ]
    logits, labels = map(torch.cat, zip(*outputs, strict=True))
    loss = torch.nn.functional.cross_entropy(logits, labels)
    loss.backward()
    after = {}
    for copies in zip(*(network.named_parameters() for network in networks), strict=True):
        after[copies[0][0]] = copies[0][1].detach() - RATE * sum(tensor.grad for _, tensor in copies)
    for copies in zip(*(network.named_buffers() for network in networks), strict=True):
        after[copies[0][0]] = sum(one * len(shard) for (_, one), shard in zip(copies, shards, strict=True)) / len(
            images
        )
    return after, loss.item(), (logits.argmax(1) == labels).double().mean().item()


def test_two_replicas_take_pytorchs_sharded_step(tmp_path):
    data = photographs(tmp_path / "data", 24)
    for path in data.glob("*/*/*.png"):
        if int(path.stem) >= 5:
            path.unlink()
    # The warm-up's first rate is zero, so checkpoint 1 holds the first weights.
    flags = ["--model=resnet20", "--image_size=24", "--train_epochs=2", "--train_batch_size=5", "--augmentation=none"]
    flags += ["--base_learning_rate", RATE * 128 / 5, "--lr_schedule=1:1", "--weight_decay=0", "--momentum=0"]
    run("trainer", "--data_dir", data, "--model_dir", tmp_path, "--cpu_replicas=2", *flags)
    first, ours = tmp_path / "model.ckpt-1.safetensors", load_file(tmp_path / "model.ckpt-2.safetensors")
    before, (images, labels) = load_file(first), batch(data, transforms.ToTensor(), standardised)

    def error(after):
        return max((ours[n] - after[n]).norm() / (before[n] - after[n]).norm() for n in ours if "batches" not in n)

    # Which two images the first replica had is the shuffle's secret.
    pairs = itertools.combinations(range(5), 2)
    splits = [[list(pair), [index for index in range(5) if index not in pair]] for pair in pairs] + [[list(range(5))]]
    steps = sorted((sharded_step(first, images, labels, shards) for shards in splits), key=lambda step: error(step[0]))
    print(f"the nearest step is off by {error(steps[0][0]):.1e} of its movement, the next by {error(steps[1][0]):.2f}")
    assert error(steps[0][0]) < 0.01 and error(steps[1][0]) > 0.1
    line = [json.loads(line) for line in (tmp_path / "train/journal.jsonl").read_text().splitlines() if "loss" in line][
        1
    ]
    assert [line["loss"], line["top1"]] == pytest.approx(steps[0][1:], abs=1e-5)
