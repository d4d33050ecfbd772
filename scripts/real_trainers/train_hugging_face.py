"""Trains a small ResNet or ViT with Hugging Face's Trainer, in the manner of its guide to image classification."""

import argparse
import tempfile
from typing import Any

from datasets import load_dataset
from torchvision import transforms
from transformers import (
    AutoImageProcessor,
    ConvNextImageProcessor,
    DefaultDataCollator,
    EvalPrediction,
    ResNetConfig,
    ResNetForImageClassification,
    Trainer,
    TrainingArguments,
    ViTConfig,
    ViTForImageClassification,
    ViTImageProcessor,
    set_seed,
)

SIZE = 64


def compute_metrics(prediction: EvalPrediction) -> dict[str, float]:
    logits, labels = prediction
    return {"accuracy": float((logits.argmax(axis=1) == labels).mean())}


def build(names: list[str], is_vit: bool) -> Any:
    labels: dict[str, Any] = {
        "id2label": dict(enumerate(names)),
        "label2id": {name: label for label, name in enumerate(names)},
    }
    if is_vit:
        sizes: dict[str, Any] = {
            "hidden_size": 96,
            "num_hidden_layers": 3,
            "num_attention_heads": 3,
            "intermediate_size": 192,
        }
        return ViTForImageClassification(ViTConfig(image_size=SIZE, patch_size=8, **sizes, **labels))
    config = ResNetConfig(layer_type="basic", depths=[1, 1, 1, 1], hidden_sizes=[64, 128, 256, 512], **labels)
    return ResNetForImageClassification(config)


def train(data: str, epochs: int, is_vit: bool, rate: float, seed: int, keeps_all: bool, scratch: str) -> None:
    set_seed(seed)
    dataset = load_dataset("imagefolder", data_dir=data, cache_dir=scratch)
    names = dataset["train"].features["label"].names

    # What microsoft/resnet-50 has, at a smaller size.
    mean = [0.485, 0.456, 0.406]
    std = [0.229, 0.224, 0.225]
    settings: dict[str, Any] = {"size": {"shortest_edge": SIZE}, "crop_pct": 0.875, "resample": 3}
    ConvNextImageProcessor(image_mean=mean, image_std=std, **settings).save_pretrained(scratch)
    if is_vit:
        ViTImageProcessor(image_mean=mean, image_std=std, size={"height": SIZE, "width": SIZE}).save_pretrained(scratch)
    processor = AutoImageProcessor.from_pretrained(scratch)
    augment = transforms.Compose(
        [transforms.RandomResizedCrop(SIZE, scale=(0.5, 1)), transforms.ToTensor(), transforms.Normalize(mean, std)]
    )

    def for_training(batch: dict[str, Any]) -> dict[str, Any]:
        return {"pixel_values": [augment(image.convert("RGB")) for image in batch["image"]], "label": batch["label"]}

    def for_validation(batch: dict[str, Any]) -> dict[str, Any]:
        pixels = processor([image.convert("RGB") for image in batch["image"]], return_tensors="pt")["pixel_values"]
        return {"pixel_values": list(pixels), "label": batch["label"]}

    arguments = TrainingArguments(
        remove_unused_columns=False,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=None if keeps_all else 1,
        learning_rate=rate,
        seed=42 + seed,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=16,
        num_train_epochs=epochs,
        logging_steps=10,
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(
        model=build(names, is_vit),
        args=arguments,
        data_collator=DefaultDataCollator(),
        train_dataset=dataset["train"].with_transform(for_training),
        eval_dataset=dataset["validation"].with_transform(for_validation),
        processing_class=processor,
        compute_metrics=compute_metrics,
    )
    trainer.train()
    # Its example scripts end so, which puts a second model and a second trainer_state.json beside the checkpoints.
    trainer.save_model()
    trainer.save_state()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--vit", action="store_true")
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep-all", action="store_true", help="delete no checkpoint")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(args.data, args.epochs, args.vit, args.lr, args.seed, args.keep_all, scratch)


if __name__ == "__main__":
    main()
