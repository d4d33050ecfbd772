"""The files that a `Run` writes in its model directory."""

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

FORMAT_VERSION = 1
RESUME = "train/resume.pt"
NETWORK = "eval.network"
LOCK = ".run.lock"
TRACKERS = "_dawnwatch/trackers.json"
# What is not to be published with a trainer's folder, as patterns for a `.gitignore`.
PRIVATE = ("model.ckpt-*.pt", "checkpoints.kept-*/", f"{NETWORK}/", LOCK)


def publish(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """A reader sees the whole file or none of it, even after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Hugging Face's Trainer uploads no file whose name begins so.
    partial = path.with_name(f"_{path.name}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def publish_bytes(path: Path, content: bytes) -> None:
    publish(path, lambda file: file.write(content))


def publish_json(path: Path, fields: dict[str, Any]) -> None:
    publish_bytes(path, json.dumps({"format_version": FORMAT_VERSION, **fields}).encode())


def note_trackers(model_dir: Path) -> None:
    """So that `--tracker` finds the script's own runs."""
    from ._watcher import trackers

    if runs := trackers.in_use():
        publish_bytes((model_dir / TRACKERS).with_name(".gitignore"), b"*\n")
        # A run that the script has ended is still the one that its rows belong to.
        path = model_dir / TRACKERS
        publish_json(path, (json.loads(path.read_bytes()) if path.exists() else {}) | runs)


def write_start(model_dir: Path, began: float) -> None:
    publish_bytes(model_dir / "START", f"{began}\n".encode())
    # The evaluator takes a START whose own time differs for a copy.
    os.utime(model_dir / "START", (began, began))


def checkpoint(model_dir: Path, step: int) -> Path:
    return model_dir / f"model.ckpt-{step}.pt"


def steps(model_dir: Path) -> list[int]:
    found = (re.fullmatch(r"model\.ckpt-(\d+)\.pt", path.name) for path in model_dir.glob("model.ckpt-*"))
    return sorted(int(match[1]) for match in found if match)


def read_checkpoint(model_dir: Path, step: int) -> dict[str, Any]:
    """Nothing if it is damaged, which is the evaluator's to report, or is not ours."""
    from ._loading import load

    try:
        saved = dict(load(checkpoint(model_dir, step), mmap=True))
    except Exception:
        return {}
    return saved if "dawnwatch" in saved else {}


def record(model_dir: Path, step: int) -> dict[str, Any]:
    """What a checkpoint says of itself."""
    return dict(read_checkpoint(model_dir, step).get("dawnwatch", {}))


def steps_from(model_dir: Path, step: int, epoch: float) -> list[int]:
    """The checkpoints that a save takes the place of. With another batch size, only the epoch shows that."""
    earlier = steps(model_dir)
    later: list[int] = []
    while earlier and (earlier[-1] >= step or record(model_dir, earlier[-1]).get("epoch", -1) >= epoch):
        later.append(earlier.pop())
    return later[::-1]


def set_aside(model_dir: Path, old_steps: list[int], others: Sequence[str] = ()) -> Path:
    kept = model_dir / f"checkpoints.kept-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    while kept.exists():
        kept = kept.with_name(f"{kept.name}-again")
    kept.mkdir()
    for step in old_steps:
        checkpoint(model_dir, step).rename(checkpoint(kept, step))
    for name in others:
        if (model_dir / name).exists():
            (kept / name).parent.mkdir(exist_ok=True)
            (model_dir / name).rename(kept / name)
    return kept
