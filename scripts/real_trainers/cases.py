"""The training runs that are checked."""

import sys
from dataclasses import dataclass
from pathlib import Path

from .photos import LARGE, MIXED_CASE, PLAIN, TINY, Photos
from .sources import IMAGENET_SCRIPT, TIMM_SCRIPT, TORCHVISION_SCRIPT
from .trainers import HUGGING_FACE, IMAGENET_EXAMPLE, LIGHTNING, TIMM, TORCHVISION, Trainer

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Case:
    name: str
    trainer: Trainer
    # A script of ours has an absolute path. A trainer's own is relative to the folder of trainers.
    script: str
    # {data} is the data's path from the trainer's working directory, which is not the evaluator's.
    flags: str
    photos: Photos = PLAIN
    epochs: int = 3
    # Copies of each validation image for the slow evaluator. The run is repeated with more if they are too few.
    slow_repeats: int = 90

    def command(self, script: Path, data: Path) -> list[str]:
        paths = {"data": f"../{data.name}", "absolute_data": data}
        flags = [word.format_map(paths) for word in self.flags.split()] + ["--epochs", str(self.epochs)]
        if self.script == TIMM_SCRIPT:
            # Older versions have no --device, and take it only from a file.
            return [sys.executable, str(HERE / "run_without_cuda.py"), str(script), f"--config={HERE}/cpu.yaml", *flags]
        return [sys.executable, str(script), *flags]


# The rates, batch sizes and mild augmentation bring the first epoch well above chance, where a wrong mean shows.
TIMM_BASE = (
    "--model resnet18 --num-classes 6 --img-size 64 --batch-size 16 --lr 0.02 --warmup-epochs 0 --scale 0.5 1"
    " --color-jitter 0 --workers 1"
)
TIMM_FLAGS = f"{TIMM_BASE} --data-dir {{data}}"
OWN_PREPROCESSING = "--mean 0.4 0.5 0.6 --std 0.3 0.2 0.25 --crop-pct 0.7 --interpolation bilinear"
# A jump of the rate spoils the last epoch, so that it is only ever in last.pth.tar.
SPOILT_FIFTH_EPOCH = "--sched step --decay-epochs 4 --decay-rate 15"
TORCHVISION_FLAGS = (
    "--data-path {data} --model resnet18 --device cpu --batch-size 8 --workers 0 --lr 0.003 --train-crop-size 64"
    " --val-crop-size 64 --val-resize-size 80 --output-dir output"
)
ADAM = "--opt adamw --lr 0.001"
LIGHTNING_SCRIPT = str(HERE / "train_lightning.py")

CASES = [
    Case("timm", TIMM, TIMM_SCRIPT, TIMM_FLAGS),
    Case("timm-own", TIMM, TIMM_SCRIPT, f"{TIMM_FLAGS} {OWN_PREPROCESSING}", MIXED_CASE),
    Case("timm-ema", TIMM, TIMM_SCRIPT, f"{TIMM_BASE} --data-dir {{absolute_data}} --model-ema --model-ema-decay 0.9"),
    Case("timm-hist", TIMM, TIMM_SCRIPT, f"{TIMM_FLAGS} --checkpoint-hist 2 {SPOILT_FIFTH_EPOCH}", epochs=5),
    Case(
        "timm-library",
        TIMM,
        str(HERE / "train_timm_library.py"),
        f"{TIMM_FLAGS} {OWN_PREPROCESSING} --checkpoint-hist 1 --model-ema --model-ema-decay 0.8",
        MIXED_CASE,
    ),
    Case("hugging-face", HUGGING_FACE, str(HERE / "train_hugging_face.py"), "{data}"),
    Case("lightning", LIGHTNING, LIGHTNING_SCRIPT, "{data}"),
    Case("lightning-monitored", LIGHTNING, LIGHTNING_SCRIPT, "{data} --monitor", epochs=5),
    Case("lightning-swa", LIGHTNING, LIGHTNING_SCRIPT, "{data} --swa"),
    Case("lightning-32", LIGHTNING, LIGHTNING_SCRIPT, "{data} --whole", TINY, slow_repeats=250),
    Case(
        "imagenet-example",
        IMAGENET_EXAMPLE,
        IMAGENET_SCRIPT,
        "{data} -a resnet18 -j 0 -b 4 --lr 0.0003 --seed 0",
        LARGE,
        slow_repeats=64,
    ),
    Case("torchvision", TORCHVISION, TORCHVISION_SCRIPT, TORCHVISION_FLAGS),
    Case("timm-mobilenet", TIMM, TIMM_SCRIPT, f"{TIMM_FLAGS} {ADAM} --model mobilenetv3_small_100 --bn-momentum 0.3"),
    Case("timm-efficientnet", TIMM, TIMM_SCRIPT, f"{TIMM_FLAGS} {ADAM} --model efficientnet_b0 --bn-momentum 0.3"),
    Case(
        "timm-convnext",
        TIMM,
        TIMM_SCRIPT,
        f"{TIMM_FLAGS} {ADAM} --model convnext_atto --model-ema --model-ema-decay 0.8",
    ),
    Case("timm-vit", TIMM, TIMM_SCRIPT, f"{TIMM_FLAGS} {ADAM} --lr 0.0001 --model vit_tiny_patch16_224 --img-size 224"),
    Case("torchvision-densenet", TORCHVISION, TORCHVISION_SCRIPT, f"{TORCHVISION_FLAGS} --model densenet121"),
    Case("hugging-face-vit", HUGGING_FACE, str(HERE / "train_hugging_face.py"), "{data} --vit"),
]
