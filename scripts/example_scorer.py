r"""A scorer for --eval_command: any torchvision classifier's state dict, on a folder of classes.

evaluator --model_dir runs/mine --steps_per_epoch N --image_size 224 \
    --eval_command 'python example_scorer.py alexnet DATA/val'
"""

import argparse
import json
from pathlib import Path
from typing import TypedDict

import torch
from torchvision import datasets, models, transforms


class Score(TypedDict):
    images: int
    top1_correct: int
    top5_correct: int
    loss: float


def score(architecture: str, folder: Path, checkpoint: Path, size: int) -> Score:
    crop = [transforms.Resize(int(size / 0.875)), transforms.CenterCrop(size)]
    scale = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    images = datasets.ImageFolder(folder, transforms.Compose(crop + scale))
    model = models.get_model(architecture, num_classes=len(images.classes)).eval()
    model.load_state_dict(torch.load(checkpoint, map_location="cpu", weights_only=True))

    result = Score(images=len(images), top1_correct=0, top5_correct=0, loss=0.0)
    with torch.inference_mode():
        for batch, labels in torch.utils.data.DataLoader(images, batch_size=64):
            logits = model(batch)
            hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
            result["top1_correct"] += int(hits[:, 0].sum())
            result["top5_correct"] += int(hits.sum())
            result["loss"] += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item() / len(images)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture")
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkpoint", type=Path, help="added by the evaluator")
    parser.add_argument("size", type=int, help="added by the evaluator")
    options = parser.parse_args()
    print(json.dumps(score(options.architecture, options.folder, options.checkpoint, options.size)))


if __name__ == "__main__":
    main()
