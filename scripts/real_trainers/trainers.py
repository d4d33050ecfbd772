"""Where each trainer writes, and how to read the accuracies that it measured itself."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Trainer:
    """The patterns are relative to the trainer's working directory."""

    run_folder: str
    checkpoints: tuple[str, ...]
    # What the hours count from. None is the start of the process.
    first_record: str | None
    # From the working directory and the trainer's output so far: each epoch's top-1, in percent.
    read_top1: Callable[[Path, str], list[float]]
    records_data: bool
    records_plan: bool
    names_network: bool = True


def from_summary(folder: Path, _output: str) -> list[float]:
    top1 = []
    for path in folder.glob("output/train/*/summary.csv"):
        # The last line may be half written.
        lines = path.read_text().split("\n")[:-1]
        top1 += [float(row["eval_top1"]) for row in csv.DictReader(lines)]
    return top1


def printed(pattern: str, scale: float = 1) -> Callable[[Path, str], list[float]]:
    return lambda _folder, output: [scale * float(number) for number in re.findall(pattern, output)]


TIMM = Trainer(
    run_folder="output/train/*",
    checkpoints=("output/train/*/last.pth.tar", "output/train/*/checkpoint-*.pth.tar"),
    first_record="output/train/*/args.yaml",
    read_top1=from_summary,
    records_data=True,
    records_plan=True,
)
HUGGING_FACE = Trainer(
    run_folder="trainer_output",
    checkpoints=("trainer_output/checkpoint-*/model.safetensors",),
    first_record="trainer_output",
    read_top1=printed(r"'eval_accuracy': '?([\d.]+)'?,", scale=100),
    records_data=False,
    records_plan=True,
)
LIGHTNING = Trainer(
    run_folder="lightning_logs/version_0",
    checkpoints=("lightning_logs/version_0/checkpoints/*.ckpt",),
    first_record="lightning_logs/version_0/hparams.yaml",
    read_top1=printed(r"epoch \d+ val_acc ([\d.]+)\n", scale=100),
    records_data=False,
    records_plan=False,
    names_network=False,
)
TORCHVISION = Trainer(
    run_folder="output",
    checkpoints=("output/model_*.pth", "output/checkpoint.pth"),
    first_record="output",
    read_top1=printed(r"Test: +Acc@1 ([\d.]+) Acc@5"),
    records_data=True,
    records_plan=True,
)
IMAGENET_EXAMPLE = Trainer(
    run_folder=".",
    checkpoints=("checkpoint.pth.tar",),
    first_record=None,
    read_top1=printed(r" \* +Acc@1 ([\d.]+) Acc@5"),
    records_data=False,
    records_plan=False,
)
