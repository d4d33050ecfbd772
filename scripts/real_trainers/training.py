"""Runs a trainer and observes what it does. Nothing here comes from the evaluator, or from the files' own times."""

import os
import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from .trainers import Trainer


class Training:
    """Epochs are counted from 1, and times are those of time.monotonic."""

    def __init__(self, trainer: Trainer, command: Sequence[str], folder: Path, bytecode: Path) -> None:
        self.trainer = trainer
        self.folder = folder
        self.log = folder.parent / f"{folder.name}.log"
        self.top1: list[float] = []
        self.validated_at: list[float] = []
        self.saved_at: dict[int, float] = {}
        self.epoch_of_file: dict[Path, int] = {}
        self.file_versions: dict[Path, tuple[int, int]] = {}

        # Without compiled bytecode, importing these frameworks takes longer than the training.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(bytecode), "PYTHONDONTWRITEBYTECODE": ""}
        environment |= {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        # glibc otherwise returns the gradients' memory at every step, which costs a quarter of the time.
        environment |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        self.began_at = None if trainer.first_record else time.monotonic()

    def observe(self) -> None:
        now = time.monotonic()
        if self.began_at is None and self.trainer.first_record and any(self.folder.glob(self.trainer.first_record)):
            self.began_at = now
        # Every trainer gives an epoch's accuracy and then saves it. So the files are looked at first, and one that
        # has changed belongs to the latest accuracy.
        changed = self.changed_checkpoints()
        self.top1 = self.trainer.read_top1(self.folder, self.log.read_text(errors="replace"))
        self.validated_at += [now] * (len(self.top1) - len(self.validated_at))
        for path in changed:
            # Lightning's averaging adds a last epoch, which may have no accuracy.
            named = re.match(r"epoch=(\d+)", path.name)
            epoch = int(named[1]) + 1 if named else len(self.top1)
            self.epoch_of_file[path] = epoch
            self.saved_at[epoch] = now

    def changed_checkpoints(self) -> list[Path]:
        changed = []
        for pattern in self.trainer.checkpoints:
            try:
                found = {path: path.stat() for path in self.folder.glob(pattern)}
            except FileNotFoundError:
                continue
            for path, status in found.items():
                version = (status.st_mtime_ns, status.st_size)
                if self.file_versions.get(path) != version:
                    self.file_versions[path] = version
                    changed.append(path)
        return changed

    def run_folder(self) -> Path:
        return self.folder if self.trainer.run_folder == "." else next(self.folder.glob(self.trainer.run_folder))

    def surviving_epochs(self) -> set[int]:
        return {epoch for path, epoch in self.epoch_of_file.items() if path.exists()}

    def seconds_until_saved(self, epoch: int) -> float:
        assert self.began_at is not None
        return self.saved_at[epoch] - self.began_at

    def seconds_per_epoch(self) -> float:
        return (self.validated_at[-1] - self.validated_at[0]) / (len(self.validated_at) - 1)

    def summary(self) -> str:
        epochs = []
        for epoch in sorted({*self.saved_at, *range(1, len(self.top1) + 1)}):
            top1 = f"{self.top1[epoch - 1]:.2f}" if epoch <= len(self.top1) else "no top-1"
            saved = f"at {self.seconds_until_saved(epoch):.1f} s" if epoch in self.saved_at else "not saved"
            epochs.append(f"{top1} {saved}{' (kept)' if epoch in self.surviving_epochs() else ''}")
        return ", ".join(epochs)
