"""A script on the folder `data` whose data set or sampler is unusual in one way."""

import random
import sys

import torch
from common import report
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler, SubsetRandomSampler, WeightedRandomSampler
from torchvision import datasets, transforms

style = sys.argv[1]
torch.manual_seed(0)
training_rows, validation_rows = (datasets.ImageFolder(f"data/{part}").samples for part in ("train", "val"))
to_input = transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])


class Photos(Dataset):
    def __init__(self, rows, is_train=False):
        self.rows, self.is_train = rows, is_train
        self.order = random.sample(range(len(rows)), len(rows))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.is_train:
            index = {"permuted": self.order[index], "drawn": random.choice(self.order)}.get(style, index)
        path, label = self.rows[index]
        image = Image.open(path).convert("RGB")
        if self.is_train and style == "switch" and random.random() < 0.5:
            image = ImageOps.flip(image)
        return to_input(image), label


class FirstOnes(Sampler):
    def __iter__(self):
        return iter(range(len(training_rows)))

    def __len__(self):
        return len(training_rows)


both = Photos(training_rows + validation_rows)
weights = [1] * len(training_rows) + [0] * len(validation_rows)
if sampler := {"weighted": WeightedRandomSampler(weights, 64), "sampler": FirstOnes()}.get(style):
    train_loader = DataLoader(both, 16, sampler=sampler)
    val_loader = DataLoader(both, 32, sampler=SubsetRandomSampler(range(len(training_rows), len(both))))
elif style == "mode":
    train_loader, val_loader = DataLoader(both, 16), DataLoader(both, 32)
else:
    train_loader = DataLoader(Photos(training_rows, is_train=True), 16, shuffle=True)
    val_loader = DataLoader(Photos(validation_rows), 32)

net = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(392, 6))
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for epoch in (1, 2):
    if style == "mode":
        both.rows = training_rows
    for images, labels in train_loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net.train()(images), labels).backward()
        optimizer.step()
    if style == "mode":
        both.rows = validation_rows
    correct = 0
    with torch.no_grad():
        for images, labels in val_loader:
            correct += (net.eval()(images).argmax(1) == labels).sum().item()
    report(epoch, correct, len(validation_rows))
