"""Fine-tunes in PyTorch as this command does, and prints the top-1 accuracy.

trainer --init_checkpoint hf:MODEL --data_dir DATA --image_size SIZE --train_epochs 1

DATA is a folder of small images, with train/ and test/.
"""

import argparse
from pathlib import Path

import timm
import torch
from torchvision import datasets, transforms

BATCH = 128
PEAK_RATE = 0.01


def rate(step: int, steps: int) -> float:
    warm_up_steps = steps // 6
    if step < warm_up_steps:
        return PEAK_RATE * step / warm_up_steps
    if step < int(0.8 * steps):
        return PEAK_RATE
    if step < int(0.95 * steps):
        return PEAK_RATE * 0.1
    return PEAK_RATE * 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=64)
    options = parser.parse_args()
    torch.manual_seed(0)

    resize = [transforms.Resize(options.size, transforms.InterpolationMode.BICUBIC)]
    shift = [transforms.RandomCrop(options.size, padding=options.size // 8), transforms.RandomHorizontalFlip()]
    scale = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    train = datasets.ImageFolder(options.data_dir / "train", transforms.Compose(resize + shift + scale))
    test = datasets.ImageFolder(options.data_dir / "test", transforms.Compose(resize + scale))
    model = timm.create_model(f"hf_hub:{options.model}", pretrained=True, num_classes=len(train.classes))
    model = model.to(memory_format=torch.channels_last)
    decaying = [p for name, p in model.named_parameters() if p.ndim > 1 or name == "fc.bias"]
    others = [p for name, p in model.named_parameters() if p.ndim == 1 and name != "fc.bias"]
    optimizer = torch.optim.SGD(decaying, momentum=0.9, weight_decay=4e-4)
    optimizer.add_param_group({"params": others, "weight_decay": 0})

    loader = torch.utils.data.DataLoader(train, BATCH, shuffle=True, drop_last=True, num_workers=1)
    for step, (images, labels) in enumerate(loader):
        for group in optimizer.param_groups:
            group["lr"] = rate(step, len(loader))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    model.eval()
    with torch.inference_mode():
        batches = torch.utils.data.DataLoader(test, BATCH)
        correct = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in batches)
    print(f"{100 * correct / len(test):.2f}")


if __name__ == "__main__":
    main()
