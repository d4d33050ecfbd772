"""Plants wrong labels in CIFAR-10, and gives the audit's average precision beside cleanlab's on five folds.

It needs `pip install cleanlab`. The runs are kept in the work folder, so a second call trains nothing.
"""

import argparse
import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cifar_files
import numpy as np
from cifar_files import Part
from measuring import binary, run
from scipy.special import softmax
from sklearn.metrics import average_precision_score

WRONG_SHARE = 0.1
FOLDS = 5


@dataclass
class Bench:
    work: Path
    flags: list[str]

    def train(self, name: str, train: Part, test: Part, *eval_flags: str) -> Path:
        data, folder = cifar_files.write(self.work / f"{name}-data", train, test), self.work / name
        run([binary("dawnwatch"), "train", folder, "--data_dir", data, "--recipe=cifar10-fast", *self.flags])
        run([binary("dawnwatch"), "eval", folder, "--once", "--skip_export", *eval_flags])
        return folder

    def last_logits(self, name: str, train: Part, test: Part) -> Any:
        (file,) = self.train(name, train, test, "--latest_only").glob("_dawnwatch/logits/*/*.npz")
        return np.load(file)["logits"]

    def by_cleanlab(self, name: str, train: Part) -> Any:
        from cleanlab.rank import get_label_quality_scores

        everything = np.arange(len(train.labels))
        probabilities = np.zeros((len(everything), 10))
        for fold in range(FOLDS):
            inside, outside = everything[everything % FOLDS != fold], everything[fold::FOLDS]
            logits = self.last_logits(f"{name}-fold-{fold}", train.chosen(inside), train.chosen(outside))
            probabilities[outside] = softmax(logits, axis=1)
        methods = ["self_confidence", "normalized_margin"]
        return {method: -get_label_quality_scores(train.labels, probabilities, method=method) for method in methods}

    def by_audit(self, name: str, train: Part, test: Part) -> Any:
        folder = self.train(name, train, test)
        run([binary("dawnwatch"), "audit", folder])
        with (folder / "audit/labels.tsv").open() as table:
            rows = [row for row in csv.DictReader(table, delimiter="\t") if row["part"] == "training"]
        return [float(row["score"]) for row in sorted(rows, key=lambda row: int(row["image"]))]


def planted(bench: Bench, train: Part) -> dict[str, Any]:
    random = np.random.default_rng(0)
    is_wrong = random.permutation(len(train.labels)) < WRONG_SHARE * len(train.labels)
    logits = bench.last_logits("clean", train, train).copy()
    logits[np.arange(len(logits)), train.labels] = -np.inf
    wrong = {"next-best": logits.argmax(1), "random": (train.labels + random.integers(1, 10, len(logits))) % 10}
    return {name: np.where(is_wrong, labels, train.labels) for name, labels in wrong.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path, help="a folder with CIFAR-10's binary files")
    parser.add_argument("work", type=Path)
    parser.add_argument(
        "--cifar10n", type=Path, help="CIFAR-10_human.pt (Wei et al., 2022), in place of planted labels"
    )
    args, training_flags = parser.parse_known_args()
    bench, (train, test) = Bench(args.work, training_flags), cifar_files.read(args.cifar10)
    if args.cifar10n:
        import torch

        labels = torch.load(args.cifar10n, weights_only=False)["aggre_label"]
        scores = bench.by_audit("cifar10n", Part(train.pixels, labels), test)
        print(f"CIFAR-10N: {average_precision_score(labels != train.labels, scores):.3f}")
        return
    for name, labels in planted(bench, train).items():
        noisy = Part(train.pixels, labels)
        for method, scores in {
            "dawnwatch": bench.by_audit(name, noisy, test),
            **bench.by_cleanlab(name, noisy),
        }.items():
            print(f"{name}, by {method}: {average_precision_score(labels != train.labels, scores):.3f}")


if __name__ == "__main__":
    main()
