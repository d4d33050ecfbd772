"""Runs one case: the trainer once, with an evaluator for each mode."""

import json
import math
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from . import checks
from .cases import Case
from .evaluation import Evaluation, Row, read_rows
from .photos import repeat_validation
from .training import Training

POLL_SECONDS = 0.05
# How long an evaluator is left after the rows that were waited for, in case it gives one too many.
GRACE_SECONDS = 3
SLOW_EPOCHS_PER_ROW = 3
UNCONFIRMED = 3


class Mode(StrEnum):
    BESIDE = "beside"
    SLOW = "slow"
    AFTERWARDS = "afterwards"
    WRONG_MEAN = "wrong_mean"
    PYTORCH = "pytorch"


@dataclass(frozen=True)
class Outcome:
    case: str
    mode: Mode
    rows: int
    faults: list[str]
    note: str = ""


class Trial:
    """The trainer works in `root`/CASE, and the evaluators in `root`."""

    def __init__(self, case: Case, modes: Sequence[Mode], root: Path, repeats: int) -> None:
        self.case = case
        self.modes = modes
        self.root = root
        self.repeats = repeats
        self.evaluations: dict[Mode, Evaluation] = {}

    def output_dir(self, mode: Mode) -> str | None:
        """Only one evaluator can write to the run's own folder."""
        first = next(candidate for candidate in Mode if candidate in self.modes)
        return None if mode == first else f"{self.case.name}.{mode}"

    def flags(self, mode: Mode) -> list[str]:
        flags = ["--model_dir", self.case.name]
        if mode == Mode.SLOW:
            flags += ["--data_dir", f"{self.case.name}.data", "--threads", "1", "--cache_mb", "0"]
        elif not self.case.trainer.records_data:
            flags += ["--data_dir", self.case.photos.name]
        if mode == Mode.AFTERWARDS:
            flags += ["--once"]
        if mode == Mode.WRONG_MEAN:
            flags += ["--mean", "0.9", "0.1", "0.9"]
        if mode == Mode.PYTORCH:
            flags += ["--engine", "pytorch"]
        # An installed evaluator finds the Python beside it.
        flags += ["--python", sys.executable]
        if output_dir := self.output_dir(mode):
            flags += ["--output_dir", output_dir]
        return flags

    def run(self, script: Path, bytecode: Path) -> list[Outcome]:
        folder = self.root / self.case.name
        data = self.root / self.case.photos.name
        folder.mkdir()
        if Mode.SLOW in self.modes:
            repeat_validation(data, self.root / f"{self.case.name}.data", self.repeats)
        with ExitStack() as cleanup:
            for mode in self.modes:
                if mode != Mode.AFTERWARDS:
                    self.start(mode, cleanup)
            self.training = Training(self.case.trainer, self.case.command(script, data), folder, bytecode)
            cleanup.callback(self.training.process.kill)
            self.wait_for_trainer()
            if Mode.AFTERWARDS in self.modes:
                self.start(Mode.AFTERWARDS, cleanup)
            self.wait_for_evaluators()
        return [self.judge(mode) for mode in self.modes]

    def start(self, mode: Mode, cleanup: ExitStack) -> None:
        self.evaluations[mode] = Evaluation(f"{self.case.name}.{mode}", self.flags(mode), self.root)
        cleanup.callback(self.evaluations[mode].stop)

    def observe(self) -> None:
        self.training.observe()
        for evaluation in self.evaluations.values():
            evaluation.observe()

    def wait_for_trainer(self) -> None:
        while self.training.process.poll() is None:
            time.sleep(POLL_SECONDS)
            self.observe()
        self.observe()
        if self.training.process.returncode != 0 or len(self.training.top1) < self.case.epochs:
            sys.exit(f"the trainer of {self.case.name} failed:\n{self.training.log.read_text()}")
        print(f"{self.case.name}: {self.training.summary()}", file=sys.stderr)

    def must_end_by_itself(self, mode: Mode) -> bool:
        return mode == Mode.AFTERWARDS or self.case.trainer.records_plan

    def wait_for_evaluators(self) -> None:
        # For each mode, when its evaluator came to each number of scores.
        reached_at: dict[tuple[Mode, int], float] = {}
        while any(evaluation.is_running() for evaluation in self.evaluations.values()):
            time.sleep(POLL_SECONDS)
            self.observe()
            for mode, evaluation in self.evaluations.items():
                since = reached_at.setdefault((mode, self.scores(mode)), time.monotonic())
                if time.monotonic() - since > self.patience(mode):
                    evaluation.stop()
        self.observe()

    def scores(self, mode: Mode) -> int:
        return len(self.withheld(mode) if mode == Mode.WRONG_MEAN else self.evaluations[mode].rows)

    def patience(self, mode: Mode) -> float:
        """How long an evaluator may go without a new row once the trainer has ended."""
        if self.scores(mode) >= len(self.training.saved_at):
            return 30 if self.must_end_by_itself(mode) else GRACE_SECONDS
        return 180 + (20 * self.training.seconds_per_epoch() if mode == Mode.SLOW else 0)

    def results(self, mode: Mode) -> Path:
        output_dir = self.output_dir(mode)
        return (self.root / output_dir if output_dir else self.training.run_folder()) / "results.tsv"

    def withheld(self, mode: Mode) -> list[Row]:
        return read_rows(self.results(mode).with_suffix(".unconfirmed.tsv"))

    def judge(self, mode: Mode) -> Outcome:
        evaluation = self.evaluations[mode]
        training = self.training
        rows = evaluation.rows
        required = training.surviving_epochs() if mode == Mode.AFTERWARDS else set(training.saved_at)
        results = self.results(mode)
        status = UNCONFIRMED if mode == Mode.WRONG_MEAN else 0
        faults = checks.check_ending(evaluation, self.must_end_by_itself(mode), status)
        if mode == Mode.WRONG_MEAN:
            faults += checks.check_epochs(self.withheld(mode), training, required)
            return Outcome(self.case.name, mode, len(rows), faults + checks.check_mean_is_blamed(evaluation, results))

        faults += checks.check_epochs(rows, training, required)
        faults += checks.check_top1(rows, training, self.case.photos.val_images)
        # A process's start leaves no record.
        if mode != Mode.AFTERWARDS or self.case.trainer.first_record:
            faults += checks.check_hours(rows, training)
        faults += checks.check_results_file(evaluation, results)
        faults += checks.check_none_withheld(self.withheld(mode))
        note = ""
        engines = {json.loads(path.read_text())["engine"] for path in results.parent.glob("eval/scores/*.json")}
        if (engines == {"pytorch"}) != (mode == Mode.PYTORCH):
            faults.append(f"it was scored by {', '.join(engines)}")
        if mode == Mode.SLOW and len(rows) > 1:
            note = f"{checks.epochs_per_row(results, training):.1f} epochs for each row"
        return Outcome(self.case.name, mode, len(rows), faults, note)

    def missing_slowness(self) -> float:
        """The factor by which the slow evaluator was too fast, or 1 or less if it was slow enough."""
        evaluation = self.evaluations[Mode.SLOW]
        if len(evaluation.rows) < 2 or not checks.fell_behind(evaluation, self.training):
            return SLOW_EPOCHS_PER_ROW
        return SLOW_EPOCHS_PER_ROW / checks.epochs_per_row(self.results(Mode.SLOW), self.training)


def run_case(case: Case, modes: Sequence[Mode], root: Path, script: Path, bytecode: Path) -> list[Outcome]:
    trial = Trial(case, modes, root, case.slow_repeats)
    outcomes = {outcome.mode: outcome for outcome in trial.run(script, bytecode)}
    attempts = 1
    while Mode.SLOW in modes and not outcomes[Mode.SLOW].faults and trial.missing_slowness() > 1:
        if attempts == 3:
            outcomes[Mode.SLOW].faults.append("it could not be slowed enough")
            break
        attempts += 1
        # In a folder of its own, so that the other modes' files are still there to look at.
        again = root / f"{case.name}.attempt-{attempts}"
        shutil.copytree(root / case.photos.name, again / case.photos.name)
        trial = Trial(case, [Mode.SLOW], again, math.ceil(1.3 * trial.repeats * trial.missing_slowness()))
        [outcomes[Mode.SLOW]] = trial.run(script, bytecode)
    return list(outcomes.values())
