r"""A plain PyTorch trainer that the evaluator can follow. The numbered comments are all that it needs.

python scripts/example_trainer.py DATA runs/mine --epochs 3 --size 64
evaluator --model_dir runs/mine --data_dir DATA --steps_per_epoch N --network resnet --image_size 64 \
    --crop_pct 0.875 --interpolation bilinear --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225
"""

import argparse
import time
from pathlib import Path

import torch
from torchvision import datasets, models, transforms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="a folder with train/CLASS/IMAGE")
    parser.add_argument("model_dir", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch_size", type=int, default=32)
    options = parser.parse_args()

    # 1. Write the time at which the run begins.
    options.model_dir.mkdir(parents=True, exist_ok=True)
    (options.model_dir / "DONE").unlink(missing_ok=True)
    (options.model_dir / "START").write_text(f"{time.time()}\n")

    crop = [transforms.RandomResizedCrop(options.size, scale=(0.35, 1)), transforms.RandomHorizontalFlip()]
    scale = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    images = datasets.ImageFolder(options.data_dir / "train", transforms.Compose(crop + scale))
    loader = torch.utils.data.DataLoader(images, options.batch_size, shuffle=True, drop_last=True)
    print(f"--steps_per_epoch {len(loader)}")
    model = models.resnet18(num_classes=len(images.classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    for epoch in range(1, options.epochs + 1):
        for batch, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), labels).backward()
            optimizer.step()
        # 2. Save under the number of steps taken, and never stop to evaluate.
        torch.save(model.state_dict(), options.model_dir / f"model.ckpt-{epoch * len(loader)}.pt")

    # 3. Say that the run is over.
    (options.model_dir / "DONE").touch()


if __name__ == "__main__":
    main()
