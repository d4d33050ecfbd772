"""Checks the verdict on real seeds of one small recipe, which it trains on Fashion-MNIST.

Each sweep deals the seeds out at random into equal recipes, so no winner should be named. Then one recipe is given six
seeds whose mistakes are put right, until it is better by three deviations, and should be found.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from given_logits import add_pass
from measuring import binary, run

# How many recipes a sweep has, and how many seeds each.
EQUAL_SWEEPS = [(2, 6), (2, 3), (4, 3), (6, 2), (4, 6), (12, 2)]


def train(folder: Path, data: Path, seeds: int) -> list[Any]:
    """Each seed's last logits, with their labels."""
    found = []
    for seed in range(seeds):
        flags = ["--model", "resnet20", "--image_size", 14, "--train_steps", 150, "--seed", seed, "--skip_export"]
        run([binary("dawnwatch"), "train_and_eval", folder / str(seed), "--data_dir", data, *flags])
        found.append(np.load(next((folder / str(seed)).glob("_dawnwatch/logits/*/*.npz"))))
    return found


def scored(folder: Path, logits: list[Any], labels: Any) -> list[Path]:
    for seed, each in enumerate(logits):
        add_pass(folder / str(seed), 1, each, labels)
        (folder / f"{seed}/DONE").touch()
    run([binary("dawnwatch"), "eval", folder, "--once"])
    # Only the scores decide between recipes, and the logits take long to read.
    for path in folder.glob("*/_dawnwatch/logits"):
        shutil.rmtree(path)
    return [folder / str(seed) for seed in range(len(logits))]


def winner(recipes: list[list[Path]]) -> int | None:
    for number, seeds in enumerate(recipes):
        for seed, path in enumerate(seeds):
            settings = {"format_version": 1, "shown": {"recipe": str(number)}, "seeds": {"seed": str(seed)}}
            (path / "eval/hyperparameters.json").write_text(json.dumps(settings))
    paths = [path for seeds in recipes for path in seeds]
    verdict = json.loads(run([binary("dawnwatch"), "report", *paths, "--format=json"]).output)[0]["verdict"]
    assert verdict["compares"] == "recipes"
    return paths.index(Path(verdict["leader"])) // len(recipes[0]) if verdict["is_clear"] else None


def improved(logits: Any, labels: Any, images: int) -> Any:
    better, wrong = logits.copy(), np.flatnonzero(logits.argmax(1) != labels)[:images]
    better[wrong, labels[wrong]] = logits[wrong].max(1) + 1
    return better


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--seeds", type=int, default=24)
    parser.add_argument("--sweeps", type=int, default=1000)
    args = parser.parse_args()
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        seeds = train(Path(scratch, "trained"), args.data_dir, args.seeds)
        logits, labels = [seed["logits"] for seed in seeds], seeds[0]["labels"]
        hits = np.array([(each.argmax(1) == labels).sum() for each in logits])
        print(f"top-1 {100 * hits.mean() / len(labels):.2f}%, deviation {100 * hits.std(ddof=1) / len(labels):.2f}")
        plain = scored(Path(scratch, "plain"), logits, labels)
        gain = round(3 * hits.std(ddof=1))
        better = scored(Path(scratch, "better"), [improved(each, labels, gain) for each in logits], labels)

        def share_won(recipes: int, each: int, first: list[Path]) -> float:
            won = 0
            for _ in range(args.sweeps):
                dealt = random.permutation(args.seeds)[: recipes * each].reshape(recipes, each)
                found = winner([[(plain if at else first)[seed] for seed in row] for at, row in enumerate(dealt)])
                won += found is not None if first is plain else found == 0
            return won / int(args.sweeps)

        for recipes, each in [sweep for sweep in EQUAL_SWEEPS if sweep[0] * sweep[1] <= args.seeds]:
            line = f"{recipes} recipes of {each} seeds: a winner among equals in {share_won(recipes, each, plain):.1%}"
            print(line + (f", the better one found in {share_won(recipes, each, better):.1%}" if each == 6 else ""))


if __name__ == "__main__":
    main()
