"""What the benchmark scripts share."""

import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    peak_mb: float


def binary(name: str) -> Path:
    path = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release" / name
    if not path.exists():
        sys.exit(f"{path} is missing; run `cargo build --release` first")
    return path


def run(command: Sequence[object]) -> Finished:
    """Runs a command to its end; a failure ends the script with the command's log."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        log.seek(0)
        if process.returncode != 0:
            sys.exit(f"{command[0]} failed:\n{log.read()}")
        return Finished(output.read(), seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def write_noise(folder: Path, size: int, train_images: int, validation_images: int) -> Path:
    """An IDX data set of random pixels in ten classes."""
    folder.mkdir(parents=True)
    for part, count in (("train", train_images), ("t10k", validation_images)):
        with (folder / f"{part}-images-idx3-ubyte").open("wb") as images:
            images.write(struct.pack(">4I", 0x803, count, size, size))
            images.writelines(os.urandom(size * size) for _ in range(count))
        labels = bytes(9 - index % 10 for index in range(count))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels)
    return folder
