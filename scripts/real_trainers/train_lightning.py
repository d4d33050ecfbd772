"""Trains a shallow torchvision ResNet with an ordinary LightningModule."""

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
from torchvision.models.resnet import BasicBlock, ResNet

Batch = tuple[torch.Tensor, torch.Tensor]


class Classifier(lightning.LightningModule):
    def __init__(self, num_classes: int, lr: float, **more_hyperparameters: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=num_classes)

    def training_step(self, batch: Batch) -> torch.Tensor:
        images, labels = batch
        loss = cross_entropy(self.model(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: Batch) -> None:
        images, labels = batch
        logits = self.model(images)
        self.log("val_loss", cross_entropy(logits, labels))
        self.log("val_acc", (logits.argmax(dim=1) == labels).float().mean())

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            print(f"epoch {self.current_epoch} val_acc {self.trainer.callback_metrics['val_acc']:.6f}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.hparams["lr"], momentum=0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--monitor", action="store_true", help="keep the best and the last checkpoint, and log to CSV")
    parser.add_argument("--swa", action="store_true", help="average the weights, from the second epoch")
    parser.add_argument("--whole", action="store_true", help="use images whole, scaled to ±1, and record no size")
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep-all", action="store_true", help="delete no checkpoint, and log to CSV")
    args = parser.parse_args()
    lightning.seed_everything(args.seed)

    if args.whole:
        recorded = {}
        to_tensor = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
        for_training = [transforms.RandomHorizontalFlip(), *to_tensor]
        for_validation = to_tensor
    else:
        recorded = {"image_size": 64}
        to_tensor = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
        for_training = [transforms.RandomResizedCrop(64, scale=(0.5, 1)), *to_tensor]
        for_validation = [transforms.Resize(73), transforms.CenterCrop(64), *to_tensor]
    train = datasets.ImageFolder(args.data / "train", transforms.Compose(for_training))
    val = datasets.ImageFolder(args.data / "val", transforms.Compose(for_validation))

    options: dict[str, Any] = {}
    if args.monitor:
        options["callbacks"] = [ModelCheckpoint(monitor="val_acc", mode="max", save_last=True)]
        options["logger"] = CSVLogger(".")
    if args.keep_all:
        options |= {"callbacks": [ModelCheckpoint(save_top_k=-1)], "logger": CSVLogger(".")}
    if args.swa:
        options["callbacks"] = [StochasticWeightAveraging(swa_lrs=0.002, swa_epoch_start=2)]
    trainer = lightning.Trainer(max_epochs=args.epochs, accelerator="cpu", enable_progress_bar=False, **options)
    model = Classifier(num_classes=len(train.classes), lr=args.lr, seed=args.seed, **recorded)
    trainer.fit(model, DataLoader(train, batch_size=8, shuffle=True), DataLoader(val, batch_size=16))


if __name__ == "__main__":
    main()
