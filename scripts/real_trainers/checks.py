"""Compares what an evaluator gave with what the trainer did. Each function returns the faults that it finds."""

import json
from collections import Counter
from pathlib import Path
from statistics import median

from .evaluation import Evaluation, Row, parse_rows, read_rows
from .training import Training

SECONDS_ALLOWED = 3


def check_epochs(rows: list[Row], training: Training, required: set[int]) -> list[str]:
    counts = Counter(row.epoch for row in rows)
    faults = [f"no row for epoch {epoch}" for epoch in sorted(required) if epoch not in counts]
    faults += [f"{count} rows for epoch {epoch:g}" for epoch, count in counts.items() if count > 1]
    faults += [f"a row for epoch {epoch:g}, which was not saved" for epoch in counts if epoch not in training.saved_at]
    return faults


def check_top1(rows: list[Row], training: Training, images: int) -> list[str]:
    faults = []
    for epoch, expected in enumerate(training.top1, start=1):
        for row in rows:
            if row.epoch == epoch and round(abs(row.top1 - expected) / 100 * images) > 1:
                faults.append(f"epoch {epoch} has top-1 {row.top1:.2f}, not {expected:.2f}")
    return faults


def check_hours(rows: list[Row], training: Training) -> list[str]:
    faults = []
    for row in rows:
        if row.epoch in training.saved_at:
            seconds = float(row.hours or "nan") * 3600
            expected = training.seconds_until_saved(int(row.epoch))
            if not abs(seconds - expected) <= SECONDS_ALLOWED:
                faults.append(f"epoch {row.epoch:g} is at {seconds:.1f} s, not {expected:.1f} s")
    return faults


def check_results_file(evaluation: Evaluation, path: Path) -> list[str]:
    if not path.exists():
        return [f"{path} is missing"]
    if Counter(parse_rows(path.read_text())) != Counter(evaluation.rows):
        return [f"{path} has other rows than were printed"]
    return []


def check_ending(evaluation: Evaluation, must_end_by_itself: bool, expected_status: int) -> list[str]:
    if evaluation.was_stopped:
        return ["it did not end by itself"] if must_end_by_itself else []
    status = evaluation.process.returncode
    return [f"status {status}: {evaluation.last_message()}"] if status != expected_status else []


def check_none_withheld(withheld: list[Row]) -> list[str]:
    return [f"epoch {row.epoch:g} is unconfirmed" for row in withheld]


def check_mean_is_blamed(evaluation: Evaluation, results: Path) -> list[str]:
    faults = [f"epoch {row.epoch:g} has a row" for row in evaluation.rows + read_rows(results)]
    if not any("no row yet" in line and "--mean" in line for line in evaluation.log()):
        faults.append(f"--mean is not named: {evaluation.last_message()}")
    return faults


def epochs_per_row(results: Path, training: Training) -> float:
    """How many epochs the trainer does while one checkpoint is scored. Rows that are confirmed together hide that."""
    scores = results.parent.glob("eval/scores/*.json")
    seconds = [float(json.loads(path.read_text())["eval_seconds"]) for path in scores]
    return median(seconds) / training.seconds_per_epoch()


def fell_behind(evaluation: Evaluation, training: Training) -> bool:
    """Whether some checkpoint got its row only after the next was saved."""
    next_saves = sorted(training.saved_at.values())[1:]
    return any(row_time > saved for row_time, saved in zip(evaluation.row_times, next_saves, strict=False))
