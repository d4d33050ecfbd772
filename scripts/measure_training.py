"""Measures what training pays for input, checkpoints and an evaluator, and how its memory grows with the data."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

from measuring import Training, binary, link_images, run, seconds_per_step, write_noise

NO_CHECKPOINTS = ["--save_checkpoints_steps", 10**6]


def input_cost(folder: Path, options: argparse.Namespace) -> None:
    link_images(options.photos, folder / "photos/train", 2000)
    link_images(options.photos, folder / "photos/val", 10)
    photos = ["--recipe", "photos", "--image_size", 224, "--train_batch_size", 16, "--num_label_classes", 10]
    print("| Training, every image decoded anew | Slower than on noise by |\n|---|---|")
    for name, data, flags in [
        ("ResNet-56", options.cifar, ["--recipe", "cifar10-resnet56", "--train_steps", 30]),
        ("ResNet-18", folder / "photos", [*photos, "--train_steps", 20]),
        ("ResNet-50", folder / "photos", [*photos, "--train_steps", 6, "--model", "resnet50"]),
    ]:
        real = Training(folder / "real", [*flags, "--data_dir", data, "--cache_mb", 0])
        times = seconds_per_step({"real": real, "noise": Training(folder / "noise", [*flags, "--use_synthetic_data"])})
        print(f"| {name} | {times['real'] / times['noise'] - 1:.1%} |", flush=True)


def checkpoint_cost(folder: Path, _: argparse.Namespace) -> None:
    """Saving after every step makes the cost large enough to measure."""
    print("| Model | Training time lost to one checkpoint | Of an epoch |\n|---|---|---|")
    for name, epoch_steps, flags in [
        ("ResNet-56, 50,000 images", 390, ["--recipe", "cifar10-resnet56", "--train_steps", 25]),
        (
            "ResNet-18, 2,000 images",
            125,
            ["--recipe", "photos", "--image_size", 224, "--train_batch_size", 16, "--train_steps", 15],
        ),
    ]:
        flags = [*flags, "--use_synthetic_data"]
        saving = Training(folder / "saving", [*flags, "--save_checkpoints_steps", 1])
        times = seconds_per_step({"saving": saving, "plain": Training(folder / "plain", [*flags, *NO_CHECKPOINTS])})
        lost = times["saving"] - times["plain"]
        print(f"| {name} | {lost * 1e3:.0f} ms | {lost / (epoch_steps * times['plain']):.2%} |", flush=True)


def evaluator_cost(folder: Path, options: argparse.Namespace) -> None:
    """Trains on 8,000 images for each 1,600 scored, which is the proportion of CIFAR's 50,000 and 10,000."""
    flags = ["--data_dir", options.cifar, "--recipe", "cifar10-fast", "--image_size", 16]
    flags += ["--train_steps", 112, "--save_checkpoints_steps", 16]
    scoring = ["--eval_batch_size", 100, "--eval_steps", 16]
    trainings = {"alone": Training(folder / "alone", flags)}
    trainings |= {str(nice): Training(folder / str(nice), flags, [*scoring, "--nice", nice]) for nice in (0, 5, 10, 19)}
    times = seconds_per_step(trainings)
    print("| `--nice` | Training is slower by | Of six checkpoints, scored when the seventh is saved |\n|---|---|---|")
    for nice in list(trainings)[1:]:
        last = (folder / nice / "model.ckpt-112.safetensors").stat().st_mtime
        scored = sum(path.stat().st_mtime < last for path in (folder / nice).glob("eval/scores/*.json"))
        print(f"| {nice} | {times[nice] / times['alone'] - 1:.1%} | {scored} |")


def memory_growth(folder: Path, options: argparse.Namespace) -> None:
    """Each run reads more images than the cache holds."""

    def files(count: int) -> Path:
        link_images(options.cifar, folder / f"files{count}/train", count)
        link_images(options.cifar, folder / f"files{count}/val", count // 5)
        return folder / f"files{count}"

    def idx(count: int) -> Path:
        return write_noise(folder / f"idx{count}", 32, count, count // 5)

    print("| Peak MB | Trainer, 50,000 → 500,000 images | Evaluator, 10,000 → 100,000 |\n|---|---|---|")
    makers: dict[str, Callable[[int], Path]] = {"Image files": files, "IDX": idx}
    for name, make in makers.items():
        trainer_peaks = []
        evaluator_peaks = []
        for count in (50_000, 500_000):
            common = ["--model_dir", folder / f"run-{name}-{count}", "--cache_mb", 8]
            flags = ["--data_dir", make(count), "--image_size", 16, "--train_steps", 40]
            trainer = run([binary("trainer"), *common, *flags])
            evaluator = run([binary("evaluator"), *common])
            trainer_peaks.append(f"{trainer.peak_mb:.0f}")
            evaluator_peaks.append(f"{evaluator.peak_mb:.0f}")
        print(f"| {name} | {' → '.join(trainer_peaks)} | {' → '.join(evaluator_peaks)} |", flush=True)


PARTS = {"input": input_cost, "checkpoints": checkpoint_cost, "evaluator": evaluator_cost, "memory": memory_growth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, required=True, help="CIFAR-10 as cifar_folders.py writes it")
    parser.add_argument("--photos", type=Path, required=True, help="a folder with JPEG photographs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch), options)
        print()


if __name__ == "__main__":
    main()
