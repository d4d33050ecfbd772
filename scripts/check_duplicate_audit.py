"""Plants copies of training images among CIFAR-10's test images, and counts those that the audit lists first.

The run must have been trained on CIFAR-10. It is copied, and stays as it is.
"""

import argparse
import csv
import io
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cifar_files
import numpy as np
from cifar_files import Part
from measuring import binary, run
from PIL import Image, ImageOps

FIRST = 500
EACH = 50
Change = Callable[[Image.Image, np.random.Generator], Image.Image]


def reencoded(image: Image.Image, random: np.random.Generator) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(random.integers(30, 91)))
    return Image.open(file)


def shifted(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """By one to four pixels on each axis."""
    down, across = 4 + random.integers(1, 5, 2) * random.choice([-1, 1], 2)
    padded = np.pad(np.asarray(image), [(4, 4), (4, 4), (0, 0)], "reflect")
    return Image.fromarray(padded[down : down + 32, across : across + 32])


CHANGES: dict[str, Change] = {
    "identical": lambda image, _: image,
    "re-encoded": reencoded,
    "shifted": shifted,
    "flipped": lambda image, _: ImageOps.mirror(image),
}


def planted(train: Part, test: Part, changes: dict[str, Change], seed: int) -> tuple[Part, dict[tuple[int, int], str]]:
    """The new test images, and the kind of each pair of a test image and a training image."""
    random, pixels, labels, kinds = np.random.default_rng(seed), test.pixels.copy(), test.labels.copy(), {}
    places, sources = (random.permutation(len(part.labels)).tolist() for part in (test, train))
    for kind, place, source in zip(list(changes) * EACH, places, sources, strict=False):
        image = changes[kind](Image.fromarray(train.pixels[source].transpose(1, 2, 0)), random)
        pixels[place], labels[place] = np.asarray(image).transpose(2, 0, 1), train.labels[source]
        kinds[place, source] = kind
    return Part(pixels, labels), kinds


def audited(trained: Path, data: Path, work: Path) -> list[dict[str, Any]]:
    """With only the last checkpoint."""
    work.mkdir()
    last = max(trained.glob("model.ckpt-*"), key=lambda path: int(path.stem.partition("-")[2]))
    for path in (trained / "run.json", trained / "START", last):
        shutil.copy2(path, work)
    run([binary("dawnwatch"), "eval", work, "--data_dir", data, "--once", "--skip_export"])
    print(run([binary("dawnwatch"), "audit", work]).output, end="")
    with (work / "audit/duplicates.tsv").open() as table:
        return list(csv.DictReader(table, delimiter="\t"))[:FIRST]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path, help="a folder with CIFAR-10's binary files")
    parser.add_argument("run", type=Path)
    parser.add_argument(
        "--cifair", type=Path, help="duplicates_cifar10.csv (Barz and Denzler, 2020), in place of planted copies"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.cifair:
            with args.cifair.open() as table:
                judged = {row["TestID"]: row["Judgment"] for row in csv.DictReader(table)}
            rows = audited(args.run, args.cifar10, Path(scratch, "run"))
            found, wanted = Counter(judged.get(row["image"]) for row in rows), Counter(judged.values())
            for name, kinds in [("exact and near-duplicates", "01"), ("with the very similar ones", "012")]:
                count, total = (sum(counts[it] for it in kinds) for counts in (found, wanted))
                print(f"{name}: {count} of {total} in the first {FIRST}")
            return
        train, test = cifar_files.read(args.cifar10)
        test, pairs = planted(train, test, CHANGES, seed=0)
        rows = audited(args.run, cifar_files.write(Path(scratch, "data"), train, test), Path(scratch, "run"))
        found = Counter(pairs.get((int(row["image"]), int(row["training_image"]))) for row in rows)
        print(", ".join(f"{found[kind]} of {EACH} {kind}" for kind in CHANGES), f"in the first {FIRST}")


if __name__ == "__main__":
    main()
