"""Writes CIFAR-10's binary files as PNG files in train/CLASS/ and test/CLASS/, for scripts that need image files."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

RECORD_BYTES = 1 + 3 * 32 * 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="cifar-10-batches-bin")
    parser.add_argument("target", type=Path)
    options = parser.parse_args()
    classes = (options.source / "batches.meta.txt").read_text().split()
    for part, pattern in [("train", "data_batch_*.bin"), ("test", "test_batch.bin")]:
        files = [np.fromfile(path, np.uint8) for path in sorted(options.source.glob(pattern))]
        for number, record in enumerate(np.concatenate(files).reshape(-1, RECORD_BYTES)):
            folder = options.target / part / classes[record[0]]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(record[1:].reshape(3, 32, 32).transpose(1, 2, 0)).save(folder / f"{number:05}.png")


if __name__ == "__main__":
    main()
