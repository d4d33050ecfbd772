"""The plain way to score checkpoints: python timm_loop.py CHECKPOINTS IMAGES THREADS"""

import sys
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


def main(checkpoints: Path, images: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    transform = timm.data.create_transform(224, interpolation="bilinear", crop_pct=0.875)
    data = ImageFolder(images, transform)
    loader = DataLoader(data, batch_size=16, num_workers=threads, persistent_workers=True)
    network = timm.create_model("resnet18", num_classes=len(data.classes)).eval()
    for path in sorted(checkpoints.glob("*.safetensors"), key=lambda path: int(path.stem.split("-")[-1])):
        network.load_state_dict(load_file(path))
        with torch.inference_mode():
            correct = sum(int((network(batch).argmax(1) == labels).sum()) for batch, labels in loader)
        print(f"{100 * correct / len(data):.2f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
