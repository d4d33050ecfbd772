"""A run as `dawnwatch run` stores it, made from logits. Its rows need no network and no images."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

BEGAN = 1_700_000_000
SECONDS_PER_EPOCH = 90
STEPS_PER_EPOCH = 10


def add_pass(
    folder: Path, epoch: int, logits: Any, labels: Any, classes: Sequence[str] | None = None, **more: Any
) -> None:
    """`labels` are classes, or rows of booleans. `more` goes into the record."""
    if not folder.exists():
        folder.mkdir(parents=True)
        (folder / "START").write_text(f"{BEGAN}\n")
        os.utime(folder / "START", (BEGAN, BEGAN))
    weights, is_multi_label = folder / f"model.ckpt-{STEPS_PER_EPOCH * epoch}.pt", labels.ndim == 2
    tensors = {"logits": np.ascontiguousarray(logits, np.float32)}
    tensors["labels"] = np.ascontiguousarray(labels, np.uint8 if is_multi_label else np.int64)
    save_file(tensors, f"{weights}.logits", {"format_version": "1"})
    problem = "multi_label" if is_multi_label else "single_label"
    record = {
        "format_version": 1,
        "epoch": epoch,
        "saved_at": BEGAN + SECONDS_PER_EPOCH * epoch,
        "image_size": 32,
        "classes": classes,
        "validation_set": {"id": "0", "images": len(labels), "problem": problem, "snapshot": None},
        "evaluation": "",
        "model": "Net",
        "metrics": {},
    }
    Path(f"{weights}.json").write_text(json.dumps(record | more))
    weights.touch()


def learning(images: int, classes: int, epochs: int, is_multi_label: bool = False) -> tuple[list[Any], Any]:
    """Each epoch's logits, and the labels. The classes are unbalanced, and neighbours are confused."""
    random = np.random.default_rng(0)
    shares = 1 / np.arange(3, classes + 3) ** 0.5
    labels = random.choice(classes, images, p=shares / shares.sum())
    marks = np.eye(classes, dtype=bool)[labels]
    if is_multi_label:
        marks |= random.random(marks.shape, np.float32) < 2 * shares / shares.sum()
    signal = marks + 0.6 * np.roll(marks, 1, 1).astype(np.float32) - 0.8 * is_multi_label
    noise = random.standard_normal(marks.shape, np.float32)
    strengths = np.log(classes + 5) * np.linspace(0.3, 1.2, epochs, dtype=np.float32)
    passes = [
        np.float32(1 + at / 4) * (np.float32(it) * signal + np.roll(noise, at, 0)) for at, it in enumerate(strengths)
    ]
    return passes, marks if is_multi_label else labels
