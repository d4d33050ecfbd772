"""Tiny networks that have really been trained, and runs of them whose numbers PyTorch has measured."""

import argparse
import functools
import os
import random
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from conftest import shared, table
from measuring import binary
from PIL import Image
from real_trainers.photos import Photos, write_photos
from torch.nn.functional import cross_entropy
from torchvision import transforms

CLASSES = Photos.classes
EPOCHS = 3
VAL_IMAGES_PER_CLASS = 50
SUMMARY_HEADER = "epoch,eval_loss,eval_top1\n"
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALVES = ((0.5,) * 3, (0.5,) * 3)


@dataclass(frozen=True)
class Way:
    """A preprocessing."""

    size: int = 32
    crop: float | str = 0.875
    filter: str = "bilinear"
    moments: tuple = IMAGENET

    def __call__(self, image):
        if self.filter == "opencv_linear":
            assert self.crop == "squash"
            image = cv2.resize(np.asarray(image), (self.size, self.size))
        else:
            sides = (self.size, self.size) if self.crop == "squash" else int(self.size / self.crop)
            image = transforms.Resize(sides, transforms.InterpolationMode(self.filter))(image)
            image = transforms.CenterCrop(self.size)(image)
        return transforms.Normalize(*self.moments)(transforms.ToTensor()(image))

    def flags(self):
        mean, std = (",".join(map(str, channels)) for channels in self.moments)
        way = f"--image_size={self.size} --crop_pct={self.crop} --interpolation={self.filter}"
        return ["--network=resnet", *way.split(), f"--mean={mean}", f"--std={std}"]

    def timm_arguments(self):
        mean, std = map(list, self.moments)
        return {"img_size": self.size, "crop_pct": self.crop, "interpolation": self.filter, "mean": mean, "std": std}


@dataclass(frozen=True)
class Trainer:
    """How one run validates."""

    way: Way = Way()
    seed: int = 0
    # The places of its validation images among all those that there are.
    images: tuple = tuple(index for index in range(len(CLASSES) * VAL_IMAGES_PER_CLASS) if index % 2 == 0)
    # The label that it gives each class.
    labels: tuple = tuple(range(len(CLASSES)))
    is_bf16: bool = False


class Workshop:
    def __init__(self, folder):
        self.folder = folder
        photos = Photos("all", train=60, val=VAL_IMAGES_PER_CLASS, shorter_side=(66, 80))
        write_photos(photos, shared("imagenet-sample/val"), folder / "all")
        self.files = {split: sorted(folder.glob(f"all/{split}/*/*.jpg")) for split in ("train", "val")}
        for method in ("inputs", "weights", "logits", "data"):
            setattr(self, method, functools.cache(getattr(self, method)))

    def labels(self, split):
        return torch.tensor([CLASSES.index(path.parent.name) for path in self.files[split]])

    def inputs(self, split, way):
        return torch.stack([way(Image.open(path)) for path in self.files[split]])

    @staticmethod
    def network():
        return timm.create_model("resnet18", num_classes=len(CLASSES), channels=(8, 8, 16, 16), layers=(1, 1, 1, 1))

    def weights(self, seed, moments):
        """After each epoch."""
        torch.manual_seed(seed)
        network, saved = self.network(), []
        inputs, labels = self.inputs("train", Way(moments=moments)), self.labels("train")
        optimizer = torch.optim.SGD(network.parameters(), lr=0.03, momentum=0.9)
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(labels)).split(12):
                optimizer.zero_grad()
                cross_entropy(network(inputs[batch]), labels[batch]).backward()
                optimizer.step()
            saved.append({name: tensor.clone() for name, tensor in network.state_dict().items()})
        return saved

    def logits(self, seed, way, is_bf16):
        network, logits = self.network().eval(), []
        for weights in self.weights(seed, way.moments):
            network.load_state_dict(weights)
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=is_bf16):
                logits.append(network(self.inputs("val", way)).float())
        return logits

    def numbers(self, trainer):
        """Each epoch's top-1, in percent, and its loss."""
        chosen = list(trainer.images)
        labels = self.labels("val")[chosen]
        each = [logits[chosen] for logits in self.logits(trainer.seed, trainer.way, trainer.is_bf16)]
        return [
            (100 * (it.argmax(1) == labels).double().mean().item(), cross_entropy(it, labels).item()) for it in each
        ]

    def right_top1(self, trainer):
        """For each epoch, what its row may say: the trainer's number, or what that would be without bf16."""
        both = zip(self.numbers(trainer), self.numbers(replace(trainer, is_bf16=False)), strict=True)
        return [{f"{top1:.2f}" for top1, _ in pair} for pair in both]

    def data(self, images, name="val"):
        """A folder of classes with those images."""
        folder = self.folder / f"data-{hash(images):x}" / name
        for index in images:
            path = self.files["val"][index]
            (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
            os.link(path, folder / path.parent.name / path.name)
        return folder

    def save(self, trainer, folder, records=("val_acc", "val_loss"), timm_way=None, epochs=range(EPOCHS), **more):
        """As a loop of one's own does, or as timm does if its arguments are given."""
        folder.mkdir(exist_ok=True)
        outputs = torch.tensor(trainer.labels).argsort()
        for epoch in epochs:
            weights = dict(self.weights(trainer.seed, trainer.way.moments)[epoch])
            weights |= {name: weights[name][outputs] for name in ("fc.weight", "fc.bias")}
            top1, loss = self.numbers(trainer)[epoch]
            if timm_way:
                args = argparse.Namespace(model="resnet18", eval_metric="top1", **timm_way.timm_arguments())
                record, name = {"arch": "resnet18", "version": 2, "args": args, "metric": top1}, "checkpoint-{}.pth.tar"
                with open(folder / "summary.csv", "a") as summary:
                    summary.write(f"{'' if epoch else SUMMARY_HEADER}{epoch},{loss},{top1}\n")
            else:
                numbers = {"val_acc": top1 / 100, "val_loss": loss}
                record, name = {key: numbers[key] for key in records}, "epoch_{}.pt"
            record |= {key: values[epoch] for key, values in more.items()}
            number = epoch if timm_way else epoch + 1
            torch.save({"epoch": number, "state_dict": weights, **record}, folder / "unfinished")
            (folder / "unfinished").rename(folder / name.format(number))


def some_images(rng: random.Random, count):
    """Every class has some, though not as many as the next."""
    all_images = range(len(CLASSES) * VAL_IMAGES_PER_CLASS)
    one_of_each = {start + rng.randrange(VAL_IMAGES_PER_CLASS) for start in all_images[::VAL_IMAGES_PER_CLASS]}
    others = rng.sample([index for index in all_images if index not in one_of_each], count - len(one_of_each))
    return tuple(sorted([*one_of_each, *others]))


def command(*flags):
    return [str(word) for word in (binary("dawnwatch"), "eval", "--device=cpu", "--threads=1", *flags)]


def evaluate(*flags):
    return subprocess.run(command(*flags), capture_output=True, text=True, timeout=120)


def top1_by_epoch(path: Path):
    return {int(row["epoch"]): row["top1Accuracy"] for row in table(path)} if path.exists() else {}
