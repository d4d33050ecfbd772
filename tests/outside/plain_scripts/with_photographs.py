"""A script with augmentation on the folder `data`, in one of several usual styles. It saves each epoch's weights."""

import sys

import numpy as np
import torch
from common import report
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler
from torchvision import datasets, transforms

style = sys.argv[1]
torch.manual_seed(0)
augmenting = [transforms.RandomResizedCrop(32, (0.7, 1)), transforms.RandomHorizontalFlip()]
plain = [transforms.Resize((32, 32))]
to_input = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]


class InBytes(Dataset):
    """Its pixels are normalised after the loader."""

    def __init__(self, folder, steps):
        self.rows, self.aug = datasets.ImageFolder(folder).samples, transforms.Compose(steps)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        path, label = self.rows[index]
        return {"id": index, "image": np.array(self.aug(Image.open(path).convert("RGB"))), "label": label}


def unpack(batch):
    if style != "bytes":
        return batch
    return (batch["image"].permute(0, 3, 1, 2) / 255 - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.3, batch[
        "label"
    ]


if style == "bytes":
    train_loader = DataLoader(InBytes("data/train", augmenting), 16, shuffle=True)
    val_loader = DataLoader(InBytes("data/val", plain), 32)
else:
    train_set = datasets.ImageFolder("data/train", transforms.Compose(augmenting + to_input))
    val_set = datasets.ImageFolder("data/val", transforms.Compose(plain + to_input))
    train_loader = DataLoader(Subset(train_set, range(1, len(train_set))), 16, shuffle=True)
    val_loader = DataLoader(val_set, 32, sampler=SubsetRandomSampler(range(1, len(val_set))))


def build():
    def unit(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.GELU()]

    return nn.Sequential(*unit(3, 16), *unit(16, 32), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 6))


net = build()
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for epoch in range(1, 7):
    net.train()
    for batch in train_loader:
        images, labels = unpack(batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    net.eval()
    correct = seen = 0
    with torch.no_grad():
        for batch in val_loader:
            images, labels = unpack(batch)
            correct, seen = correct + (net(images).argmax(1) == labels).sum().item(), seen + len(labels)
    report(epoch, correct, seen)
    torch.save(net, f"whole-{epoch}.pt")
