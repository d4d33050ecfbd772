"""An ordinary training script, for `measure_watched_run.py`. It knows nothing of dawnwatch.

It prints the time after each validation, and at the end its weights' hash and its peak memory in MB.
"""

import argparse
import hashlib
import resource
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, models, transforms

BATCH = 16
TRANSFORM = transforms.Compose(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


class Shifted(Dataset[tuple[torch.Tensor, int]]):
    """Many different images from a few photographs, which are decoded once."""

    def __init__(self, folder: str, count: int) -> None:
        self.photographs = list(datasets.ImageFolder(folder, TRANSFORM))
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        shift, place = divmod(index, len(self.photographs))
        image, label = self.photographs[place]
        return image.roll(divmod(shift, image.shape[2]), (1, 2)), label


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--shifted", type=int, help="validate a tiny network on so many images")
    options = parser.parse_args()

    torch.manual_seed(0)
    train_loader = DataLoader(datasets.ImageFolder(options.train, TRANSFORM), BATCH, shuffle=True)
    if options.shifted:
        val_loader = DataLoader(Shifted(options.val, options.shifted), BATCH)
        model: nn.Module = nn.Sequential(nn.Conv2d(3, 4, 2, 16), nn.ReLU(), nn.Flatten(), nn.Linear(784, 10))
    else:
        val_loader = DataLoader(datasets.ImageFolder(options.val, TRANSFORM), BATCH)
        model = models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(options.epochs):
        model.train()
        for images, labels in train_loader:
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(images), labels))
            optimizer.step()
        model.eval()
        with torch.no_grad():
            correct = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in val_loader)
        print("validated", time.time(), correct, flush=True)

    weights = hashlib.sha256()
    for tensor in model.state_dict().values():
        weights.update(tensor.numpy().tobytes())
    print(weights.hexdigest(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, flush=True)


if __name__ == "__main__":
    main()
