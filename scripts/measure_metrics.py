"""Measures what the metrics and the stored logits cost: beside scoring ResNet-56, and for ImageNet's validation set.

Each figure is of a whole evaluator that is given a run's logits, so it also has reading them, the tables and the page.
"""

import argparse
import json
import multiprocessing
import tempfile
from pathlib import Path
from statistics import median

from measuring import Finished, binary, run

EPOCHS, TRIES = 20, 3


def write(folder: Path, images: int, classes: int, epochs: int, is_multi_label: bool) -> None:
    from given_logits import add_pass, learning

    passes, labels = learning(images, classes, epochs, is_multi_label)
    for epoch, logits in enumerate(passes, 1):
        add_pass(folder, epoch, logits, labels)


def evaluate(scratch: Path, *shape: int) -> tuple[Finished, float]:
    """Also returns the megabytes that it stores for a checkpoint."""
    folder = Path(tempfile.mkdtemp(dir=scratch)) / "run"
    # A child's peak memory would otherwise begin at this process's.
    writer = multiprocessing.Process(target=write, args=(folder, *shape))
    writer.start()
    writer.join()
    finished = run([binary("evaluator"), "--model_dir", folder, "--once"])
    stored = [*folder.glob("_dawnwatch/logits/*/10.npz"), folder / "eval/scores/10.json"]
    return finished, sum(path.stat().st_size for path in stored) / 1e6


def seconds_to_score(scratch: Path, cifar: Path) -> float:
    folder = scratch / "resnet56"
    flags = ["--recipe=cifar10-resnet56", f"--train_steps={TRIES + 1}", "--save_checkpoints_steps=1"]
    run([binary("trainer"), "--data_dir", cifar, "--model_dir", folder, *flags])
    run([binary("evaluator"), "--model_dir", folder, "--once", "--skip_export"])
    scores = [json.loads(path.read_text()) for path in folder.glob("eval/scores/*.json")]
    return float(median(score["eval_seconds"] for score in scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        scoring = seconds_to_score(scratch, parser.parse_args().cifar10)
        each = median(evaluate(scratch, 10_000, 10, EPOCHS, False)[0].seconds for _ in range(TRIES)) / EPOCHS
        print(f"CIFAR-10: {each:.3f} s for a checkpoint, {each / (scoring - each):.1%} of ResNet-56's {scoring:.1f} s")
        for kind, is_multi_label in [("single-label", False), ("multi-label", True)]:
            tries = [evaluate(scratch, 50_000, 1000, 1, is_multi_label) for _ in range(TRIES)]
            seconds, peak = median(it.seconds for it, _ in tries), max(it.peak_mb for it, _ in tries)
            print(
                f"50,000 images of 1,000 classes, {kind}: {seconds:.1f} s, {peak:.0f} MB, {tries[0][1]:.1f} MB stored"
            )


if __name__ == "__main__":
    main()
