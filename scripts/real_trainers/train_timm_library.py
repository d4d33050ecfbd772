"""Trains with timm's own loaders, saver and summary, for where its train.py, which no package holds, is not at hand.

The flags, the output folder and the order of the writes are those of train.py.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from timm import create_model, utils
from timm.data import create_dataset, create_loader, resolve_data_config
from torch.nn.functional import cross_entropy


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--num-classes", type=int)
    parser.add_argument("--img-size", type=int)
    parser.add_argument("--crop-pct", type=float)
    parser.add_argument("--mean", type=float, nargs="+")
    parser.add_argument("--std", type=float, nargs="+")
    parser.add_argument("--interpolation", default="")
    parser.add_argument("--scale", type=float, nargs="+", default=[0.08, 1.0])
    parser.add_argument("--color-jitter", type=float, default=0.4)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--warmup-epochs", type=int, choices=[0], default=0)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--checkpoint-hist", type=int, default=10)
    parser.add_argument("--model-ema", action="store_true")
    parser.add_argument("--model-ema-decay", type=float, default=0.9998)
    parser.add_argument("--seed", type=int, default=42)
    # Settings of train.py that a reader of args.yaml may look for.
    parser.set_defaults(dataset="", train_split="train", val_split="validation", class_map="", gp=None, input_size=None)
    parser.set_defaults(sched="cosine", cooldown_epochs=0, eval_metric="top1", model_ema_force_cpu=False)
    return parser.parse_args()


def make_loader(args: argparse.Namespace, config: dict[str, Any], is_training: bool) -> Any:
    split = args.train_split if is_training else args.val_split
    return create_loader(
        create_dataset(args.dataset, root=args.data_dir, split=split, is_training=is_training),
        batch_size=args.batch_size,
        is_training=is_training,
        scale=args.scale,
        color_jitter=args.color_jitter,
        num_workers=args.workers,
        device=torch.device("cpu"),
        **config,
    )


def train_one_epoch(model: Any, average: Any, loader: Any, optimizer: torch.optim.Optimizer) -> dict[str, float]:
    model.train()
    losses = utils.AverageMeter()
    for images, labels in loader:
        loss = cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.update(loss.item(), len(labels))
        if average:
            average.update(model)
    return {"loss": losses.avg}


def validate(model: Any, loader: Any) -> dict[str, float]:
    model.eval()
    with torch.no_grad():
        batches = [(model(images), labels) for images, labels in loader]
    logits, labels = (torch.cat(part) for part in zip(*batches, strict=True))
    top1, top5 = utils.accuracy(logits, labels, topk=(1, 5))
    return {"loss": cross_entropy(logits, labels).item(), "top1": top1.item(), "top5": top5.item()}


def main() -> None:
    args = parse_args()
    utils.random_seed(args.seed)
    model = create_model(args.model, num_classes=args.num_classes)
    average = utils.ModelEmaV3(model, decay=args.model_ema_decay) if args.model_ema else None
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, nesterov=True)
    config = resolve_data_config(vars(args), model=model)
    train_loader = make_loader(args, config, is_training=True)
    val_loader = make_loader(args, config, is_training=False)

    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{args.model}-{config['input_size'][-1]}"
    output = Path(utils.get_outdir("./output/train", name))
    saver = utils.CheckpointSaver(
        model, optimizer, args=args, model_ema=average, checkpoint_dir=str(output), max_history=args.checkpoint_hist
    )
    (output / "args.yaml").write_text(yaml.safe_dump(vars(args), default_flow_style=False))
    for epoch in range(args.epochs):
        trained = train_one_epoch(model, average, train_loader, optimizer)
        validated = validate(average.module if average else model, val_loader)
        utils.update_summary(epoch, trained, validated, output / "summary.csv", lr=args.lr, write_header=epoch == 0)
        saver.save_checkpoint(epoch, metric=validated["top1"])


if __name__ == "__main__":
    main()
