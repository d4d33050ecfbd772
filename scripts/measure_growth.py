"""Measures how the evaluator's costs grow: with a run's checkpoints, with each layout's images, and with a config.

Linux only. The network is tiny, so that little but the growth is left.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from data_layouts import LAYOUTS
from measuring import PREPROCESSING, binary
from PIL import Image
from safetensors.numpy import save

CLASSES = 4


def tiny_resnet(seed: int) -> bytes:
    shapes: dict[str, tuple[int, ...]] = {"fc.weight": (CLASSES, 4), "fc.bias": (CLASSES,)}
    for prefix, number, kernel in [("", 1, (3, 7, 7)), ("layer1.0.", 1, (4, 3, 3)), ("layer1.0.", 2, (4, 3, 3))]:
        shapes[f"{prefix}conv{number}.weight"] = (4, *kernel)
        shapes |= {f"{prefix}bn{number}.{part}": (4,) for part in ("weight", "bias", "running_mean", "running_var")}
    random = np.random.default_rng(seed)
    return save({name: random.random(shape, np.float32) for name, shape in shapes.items()})


def write_images(folder: Path, count: int) -> Path:
    random = np.random.default_rng(0)
    for index in range(count):
        path = folder / f"class{index % CLASSES}/{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (48, 48, 3), np.uint8)).save(path)
    return folder


def cost(*flags: object) -> tuple[float, float]:
    """CPU seconds and peak megabytes. GNU time starts it, since a child's peak includes its parent's size."""
    stated = ["--network=resnet", "--image_size=32", *PREPROCESSING]
    command = ["time", "--format=%U %S %M", binary("evaluator"), "--device=cpu", *stated, *flags]
    log = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=True).stderr
    user, system, kilobytes = map(float, log.splitlines()[-1].split())
    return user + system, kilobytes / 1024


def cost_of_run(folder: Path, checkpoints: int) -> tuple[float, float]:
    start = int(time.time()) - 2 * checkpoints
    files = {"START": str(start).encode()} | {
        f"epoch_{n}.safetensors": tiny_resnet(n) for n in range(1, checkpoints + 1)
    }
    (folder / "run").mkdir()
    for seconds, (name, content) in enumerate(files.items(), start):
        (folder / "run" / name).write_bytes(content)
        os.utime(folder / "run" / name, (seconds, seconds))
    return cost("--model_dir", folder / "run", "--data_dir", write_images(folder / "val", 8), "--once")


def peak_of_layouts(folder: Path, images: int) -> dict[str, float]:
    (folder / "model.safetensors").write_bytes(tiny_resnet(0))
    part = write_images(folder / "folders/val", images)
    for name, write in LAYOUTS.items():
        write(part, folder / name)
    flags = ["--checkpoint", folder / "model.safetensors", "--cache_mb=1"]
    return {name: cost(*flags, "--data_dir", folder / name)[1] for name in ["folders", *LAYOUTS]}


def peak_with_config(folder: Path, megabytes: int) -> float:
    (folder / "model.safetensors").write_bytes(tiny_resnet(0))
    (folder / "config.json").write_text('{"history": [' + "0," * (megabytes * 500_000) + "0]}")
    return cost("--checkpoint", folder, "--data_dir", write_images(folder / "val", 8))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, nargs="*", default=[300, 3000, 30000])
    parser.add_argument("--images", type=int, nargs="*", default=[10000, 100000])
    options = parser.parse_args()
    for count in options.checkpoints:
        with tempfile.TemporaryDirectory() as scratch:
            seconds, peak = cost_of_run(Path(scratch), count)
            print(f"{count:,} checkpoints: {seconds:.2f} s of CPU, {peak:.0f} MB", flush=True)
    for count in options.images:
        with tempfile.TemporaryDirectory() as scratch:
            peaks = peak_of_layouts(Path(scratch), count)
            print(f"{count:,} images:", ", ".join(f"{name} {peak:.1f} MB" for name, peak in peaks.items()), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        print(f"a config.json of 50 MB: {peak_with_config(Path(scratch), 50):.0f} MB")


if __name__ == "__main__":
    main()
