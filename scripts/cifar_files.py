"""CIFAR-10 in its binary format, so that a check can plant faults in a copy."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

RECORD_BYTES = 1 + 3 * 32 * 32


@dataclass(frozen=True)
class Part:
    # As `[images, 3, 32, 32]`.
    pixels: NDArray[np.uint8]
    labels: NDArray[np.int64]

    def chosen(self, indices: NDArray[np.int64]) -> "Part":
        return Part(self.pixels[indices], self.labels[indices])


def read_part(files: list[Path]) -> Part:
    records = np.concatenate([np.fromfile(file, np.uint8).reshape(-1, RECORD_BYTES) for file in files])
    return Part(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0].astype(np.int64))


def read(folder: Path) -> tuple[Part, Part]:
    """The training images and the test images."""
    return read_part(sorted(folder.rglob("data_batch_*.bin"))), read_part(list(folder.rglob("test_batch.bin")))


def write(folder: Path, train: Part, test: Part) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in [("data_batch_1.bin", train), ("test_batch.bin", test)]:
        np.hstack([part.labels[:, None].astype(np.uint8), part.pixels.reshape(len(part.labels), -1)]).tofile(
            folder / name
        )
    return folder
