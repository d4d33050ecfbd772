"""Compares the training loss of cifar10-resnet56, epoch by epoch, with the same recipe in PyTorch.

The PyTorch side follows TensorFlow Model Garden's description, and shares neither weights nor data order with ours.
Runs already in WORK_DIR are kept, so the script can be stopped and started again.
Exits with 1 if the two means differ, in any epoch, by more than the spread between seeds.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from measuring import binary
from networks import CifarResNet
from torch import Tensor, nn
from torchvision import datasets

BATCH = 128
RATE = 0.1
MOMENTUM = 0.9
L2_PENALTY = 2e-4
# Keras widens a normal distribution by this, to make up for cutting it at two deviations.
TRUNCATED_DEVIATION = 0.87962566


def model_garden_network() -> nn.Module:
    network = CifarResNet(56, 10, same_padding=True)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            deviation = (2 / layer.weight[0].numel()) ** 0.5 / TRUNCATED_DEVIATION
            nn.init.trunc_normal_(layer.weight, 0, deviation, -2 * deviation, 2 * deviation)
    nn.init.normal_(network.fc.weight, 0, 0.01)
    nn.init.zeros_(network.fc.bias)
    return network.to(memory_format=torch.channels_last)


def augmented(images: Tensor) -> Tensor:
    """Pads, crops, flips and standardises images that have their channels last."""
    padded = nn.functional.pad(images.float(), (0, 0, 4, 4, 4, 4))
    corners = torch.randint(9, (len(images), 2)).tolist()
    crops = torch.stack([image[y : y + 32, x : x + 32] for image, (y, x) in zip(padded, corners, strict=True)])
    crops = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, crops.flip(2), crops)
    deviation, average = torch.std_mean(crops, (1, 2, 3), correction=0, keepdim=True)
    return ((crops - average) / deviation.clamp(min=3072**-0.5)).permute(0, 3, 1, 2)


def pytorch_epochs(data_dir: Path, seed: int) -> Iterator[float]:
    folder = datasets.ImageFolder(data_dir / "train")
    images = torch.from_numpy(np.stack([image for image, _ in folder]))
    labels = torch.tensor(folder.targets)
    torch.manual_seed(seed)
    network = model_garden_network()
    penalised = [tensor for name, tensor in network.named_parameters() if tensor.ndim > 1 or name == "fc.bias"]
    optimizer = torch.optim.SGD(network.parameters(), RATE, MOMENTUM)
    while True:
        losses = []
        order = torch.randperm(len(images))
        in_whole_batches = len(images) // BATCH * BATCH
        for batch in order[:in_whole_batches].split(BATCH):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(network(augmented(images[batch])), labels[batch])
            penalty = L2_PENALTY * torch.stack([tensor.square().sum() for tensor in penalised]).sum()
            (loss + penalty).backward()
            optimizer.step()
            losses.append(loss.item())
        yield mean(losses)


def pytorch_losses(options: argparse.Namespace, seed: int) -> list[float]:
    record = options.work_dir / f"pytorch-{seed}.json"
    losses: list[float] = json.loads(record.read_text()) if record.exists() else []
    if len(losses) < options.epochs:
        losses = []
        epochs = pytorch_epochs(options.data_dir, seed)
        while len(losses) < options.epochs:
            losses.append(next(epochs))
            record.write_text(json.dumps(losses))
    return losses[: options.epochs]


def our_losses(options: argparse.Namespace, seed: int) -> list[float]:
    model_dir = options.work_dir / f"dawnwatch-{seed}"
    flags = ["--recipe", "cifar10-resnet56", "--data_dir", options.data_dir, "--model_dir", model_dir, "--seed", seed]
    flags += ["--train_epochs", options.epochs, "--log_steps", 1, "--threads", options.threads]
    subprocess.run([binary("trainer"), *map(str, flags)], check=True)
    per_epoch = json.loads((model_dir / "run.json").read_text())["config"]["steps_per_epoch"]
    lines = map(json.loads, (model_dir / "train/journal.jsonl").read_text().splitlines())
    by_step = {line["step"]: line["loss"] for line in lines if line["event"] == "progress"}
    return [mean(by_step[epoch * per_epoch + step + 1] for step in range(per_epoch)) for epoch in range(options.epochs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="CIFAR-10 as train/<class>/ folders")
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pytorch_seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    options.work_dir.mkdir(parents=True, exist_ok=True)
    theirs = [pytorch_losses(options, seed) for seed in range(options.pytorch_seeds)]
    ours = [our_losses(options, seed) for seed in range(options.seeds)]

    print("epoch\tdawnwatch\tPyTorch\tdifference\tspread")
    agrees = True
    for epoch in range(options.epochs):
        our_epoch = [run[epoch] for run in ours]
        their_epoch = [run[epoch] for run in theirs]
        sides = [our_epoch, their_epoch]
        difference = abs(mean(our_epoch) - mean(their_epoch))
        spread = max(max(side) - min(side) for side in sides)
        shown = [" ".join(f"{loss:.3f}" for loss in side) for side in sides]
        print(epoch + 1, *shown, f"{difference:.3f}", f"{spread:.3f}", sep="\t")
        agrees = agrees and difference <= spread
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    main()
