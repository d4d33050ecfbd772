"""How often bf16 chooses the same class as f32, with timm's pretrained weights for the benchmark's networks."""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

from measuring import binary, run

MODELS = [
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "convnext_tiny.fb_in1k",
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
]
LEAST_AGREEMENT = 0.98
# Each gives the network another view of every photograph.
CROPS = [1, 0.7]


def choices(model: str, dtype: str, flags: list[object], output: Path) -> list[str]:
    flags = [*flags, "--dtype", dtype, "--python", sys.executable, "--save_predictions", "--output_dir", output]
    if "is not supported" in run([binary("dawnwatch"), "eval", "--checkpoint", f"hf:timm/{model}", *flags]).log:
        sys.exit("this CPU has no bf16; DAWNWATCH_SIMD=emulated-bf16 emulates it")
    with (output / "predictions.tsv").open() as table:
        return [row["top5"].split(",")[0] for row in csv.DictReader(table, delimiter="\t")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="ImageNet's, in class folders")
    parser.add_argument("classes", type=Path, help="a file with all 1,000 folders' names")
    parser.add_argument("--models", nargs="+", default=MODELS)
    args = parser.parse_args()
    shares = []
    with tempfile.TemporaryDirectory() as name:
        views = [["--data_dir", args.photographs, "--classes", args.classes, "--crop_pct", crop] for crop in CROPS]
        for model in args.models:
            exact, rounded = (
                [it for flags in views for it in choices(model, dtype, flags, Path(name))] for dtype in ("fp32", "bf16")
            )
            shares.append(sum(a == b for a, b in zip(exact, rounded, strict=True)) / len(exact))
            print(f"{model}: {shares[-1]:.2%} of {len(exact)}", flush=True)
    sys.exit(min(shares) < LEAST_AGREEMENT)


if __name__ == "__main__":
    main()
