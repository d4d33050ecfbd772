"""From what the script did with a batch, to the logits and the labels that its own accuracy rests on."""

from collections import defaultdict
from typing import Any

import numpy as np

from . import labels
from .labels import Unpairable
from .passes import Batch, Call, Reading, Use
from .tensors import Array, Path

# What 16 bits may change in a score, as a share of the largest in its row.
ROUNDING = 0.02
SMALLEST = np.finfo(np.float32).tiny


def softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(1, keepdims=True))
    shares: Array = powers / powers.sum(1, keepdims=True)
    return shares


def is_near(first: Array, second: Array) -> bool:
    slack = ROUNDING * np.abs(np.nan_to_num(first, posinf=0, neginf=0)).max(1, keepdims=True)
    return not np.any(np.abs(first - second) > slack)


def is_form_of(output: Array, scores: Array) -> bool:
    """Whether the scores are the output, or a usual function of it that keeps its order."""
    if output.shape != scores.shape:
        return False
    if is_near(scores, output):
        return True
    shares = softmax(output)
    forms = (shares, np.log(np.maximum(shares, SMALLEST)), 1 / (1 + np.exp(-output)), np.exp(output))
    return any(is_near(scores, form) for form in forms)


def are_shares(scores: Array) -> bool:
    """Probabilities, or a sum of several sets of them."""
    totals = scores.sum(1)
    total = np.round(totals[0])
    return bool(scores.min() >= 0 and total >= 1 and np.allclose(totals, total, rtol=ROUNDING))


def allows(scores: Array, predicted: Array) -> bool:
    """Whether these are the classes with the best scores, ties apart."""
    if scores.shape[1] == 1:
        return bool(np.isin(predicted, (0, 1)).all())
    if predicted.min() < 0 or predicted.max() >= scores.shape[1]:
        return False
    best = scores.max(1)
    return not np.any(best - scores[range(len(scores)), predicted] > ROUNDING * np.maximum(np.abs(best), 0.5))


def last_calls(calls: frozenset[Call]) -> list[Call]:
    return [call for call in calls if not any(call in other.parents for other in calls)]


def used_sets(batch: Batch) -> dict[frozenset[Call], list[Use]]:
    """The sets of calls whose scores count: those that the script ranks, and else the largest."""
    uses: dict[frozenset[Call], list[Use]] = defaultdict(list)
    for use in batch.uses:
        uses[use.calls].append(use)
    for call in batch.calls:
        uses.setdefault(call.parents | {call}, [])
    ranked = [calls for calls, found in uses.items() if any(use.kind in ("rank", "compare") for use in found)]

    def has_scores(calls: frozenset[Call]) -> bool:
        last = last_calls(calls)
        if len(last) == 1 and not last[0].outputs:
            return False
        # A loss between a teacher and its student is no third model.
        is_one_model = len({call.model for call in last}) == 1
        return len(last) == 1 or (is_one_model and any(use.scores is not None for use in uses[calls]))

    apart = [calls for calls in uses if not any(calls <= it or it <= calls for it in ranked) and has_scores(calls)]
    return {calls: uses[calls] for calls in [*ranked, *(it for it in apart if not any(it < other for other in apart))]}


def choose_output(outputs: dict[Path, Array], uses: list[Use], trained_widths: set[int]) -> Path | None:
    """Which of one call's outputs the script's scores are. `None` if it has changed them."""
    for kind in ("rank", "export", "loss"):
        seen = [use.scores for use in uses if use.kind == kind and use.scores is not None]
        # One class's probability, as for a ROC curve, says nothing of the others.
        seen = [it for it in seen if it.shape[1] > 1 or any(output.shape[1] == 1 for output in outputs.values())]
        if seen:
            seen = seen[:1] if kind == "rank" else seen
            outputs = {path: it for path, it in outputs.items() if any(is_form_of(it, scores) for scores in seen)}
            break

    def likelihood(path: Path) -> tuple[bool, bool, bool, int]:
        output = outputs[path]
        is_in_loss = any(
            use.kind == "loss" and is_form_of(output, use.scores) for use in uses if use.scores is not None
        )
        is_known = is_in_loss or output.shape[1] in trained_widths
        return path[-1:] == ("logits",), is_known, not are_shares(output), -output.shape[1]

    return max(outputs, key=likelihood, default=None)


def combined_scores(steps: list[Array], last: list[Call]) -> Array:
    """Of the steps that a script takes from several views' outputs, the result. Later ones may be for a loss."""
    views = [next((it for it in call.outputs.values() if it.shape == steps[0].shape), None) for call in last]
    if all(view is not None for view in views):
        outputs = np.stack([view for view in views if view is not None])
        means = [it.mean(0) for it in (outputs, 1 / (1 + np.exp(-outputs)), np.stack(list(map(softmax, outputs))))]
        if near := [step for step in steps for mean in means if step.shape == mean.shape and is_near(mean, step)]:
            return near[0]
    return steps[-1]


def changed_scores(uses: list[Use], last: list[Call]) -> Array:
    """Those that the script has made of one output or of several."""
    wide = [use for use in uses if use.scores is not None and use.scores.shape[1] > 1] or uses
    by_kind = {kind: [use.scores for use in wide if use.kind == kind] for kind in ("rank", "export", "loss", "combine")}
    scores = next(iter(by_kind["rank"] or by_kind["export"][-1:] or by_kind["loss"]), None)
    if scores is None and (steps := [it for it in by_kind["combine"] if it is not None]):
        scores = combined_scores(steps, last)
    widest = max((output.shape[1] for call in last for output in call.outputs.values()), default=None)
    if scores is None or (widest is not None and scores.shape[1] > widest):
        raise Unpairable("the script's scores are not a row of its model's outputs for each image")
    return scores


def reading(batch: Batch, calls: frozenset[Call], uses: list[Use], trained_widths: set[int]) -> Reading:
    last = last_calls(calls)
    outputs = last[0].outputs if len(last) == 1 else {}
    output = choose_output(outputs, uses, trained_widths)
    kinds = {use.kind for use in uses}
    if output is None and outputs and kinds == {"loss"}:
        # A margin or a temperature may be for the loss alone.
        output = choose_output(outputs, [], trained_widths)
        if output is None or not allows(changed_scores(uses, last), outputs[output].argmax(1)):
            raise Unpairable("the script changes its model's outputs, and which of the two it ranks cannot be seen")
    scores = changed_scores(uses, last) if output is None else outputs[output]

    ranks = [use.predicted for use in uses if use.kind == "rank" and use.predicted is not None]
    if not all(allows(scores, predicted) for predicted in ranks):
        raise Unpairable("the script ranks its model's outputs in several ways, as for several tasks")
    compared = [use for use in uses if use.kind == "compare"]
    comparison = next((use for use in compared if use.predicted is not None and allows(scores, use.predicted)), None)
    if compared and comparison is None:
        raise Unpairable("what the script compares with its labels is not the class with the best score")
    losses = [use for use in batch.uses if use.kind == "loss" and use.calls <= calls]
    losses = [use for use in losses if use.scores is not None and use.scores.shape == scores.shape]
    marks = next((use.marks for use in losses if use.marks is not None), None)
    if losses and comparison is None and marks is None and all(use.labels is None for use in losses):
        raise Unpairable("its targets are neither one class for each image, nor 0 or 1 for each class")
    seen_labels = (use.labels for use in [*filter(None, [comparison]), *losses] if use.labels is not None)
    is_named = output is not None and output[-1:] == ("logits",)
    return Reading(
        calls=[call for call in batch.calls if call in calls],
        scores=scores,
        predicted=comparison.predicted if comparison else next(iter(ranks), None),
        labels=next(seen_labels, None),
        output=output,
        are_for_classes=bool(ranks or comparison or losses) or is_named or scores.shape[1] in trained_widths,
        loss=losses[0].name if losses else "",
        views=len(last),
        marks=marks,
    )


def settle(batch: Batch, trained_widths: set[int]) -> None:
    """Makes its readings, and lets go of the rest."""
    batch.readings = {}
    with np.errstate(all="ignore"):
        for calls, uses in used_sets(batch).items():
            key = frozenset((id(call.module), call.turn) for call in calls)
            batch.readings[key] = reading(batch, calls, uses, trained_widths)
    batch.uses.clear()
    for call in batch.calls:
        call.outputs = {}


def common(batches: list[Batch]) -> list[list[Reading]]:
    """For each set of calls that every batch has had, its readings."""
    of_batches: list[dict[Any, Reading]] = [batch.readings or {} for batch in batches]
    keys = [key for key in of_batches[0] if all(key in readings for readings in of_batches)]
    if not keys:
        raise Unpairable("the model was not seen to give a row of scores for each image of each batch")
    return [[readings[key] for readings in of_batches] for key in keys]


def as_logits(scores: Array, takes_logits: bool) -> Array:
    if scores.shape[1] == 1:
        if not takes_logits and scores.min() >= 0 and scores.max() <= 1:
            scores = np.log(np.maximum(scores, SMALLEST)) - np.log(np.maximum(1 - scores, SMALLEST))
        return np.concatenate([np.zeros_like(scores), scores], 1)
    if are_shares(scores):
        return np.log(np.maximum(scores, SMALLEST))
    # A mask rules a class out.
    return np.where(scores == -np.inf, np.finfo(np.float32).min / 2, scores)


def all_scores(readings: list[Reading]) -> Array:
    if len({reading.scores.shape[1] for reading in readings}) > 1:
        raise Unpairable("the number of classes changes from batch to batch")
    return np.concatenate([reading.scores for reading in readings])


def of_pass(batches: list[Batch], readings: list[Reading], indices: list[int] | None, loss: str) -> tuple[Array, Array]:
    """The logits and the labels. `loss` is the name of the training's, if that is known."""
    scores = all_scores(readings)
    with np.errstate(all="ignore"):
        logits = as_logits(scores, (readings[0].loss or loss).endswith("with_logits")).astype(np.float32, copy=False)
    classes = logits.shape[1]
    if all(reading.labels is not None for reading in readings):
        truth = np.concatenate([reading.labels for reading in readings if reading.labels is not None])
    else:
        truth = labels.choose([batch.candidates for batch in batches], classes, indices)
    if truth.min() < 0 or truth.max() >= classes:
        raise Unpairable(f"some of its labels are not from 0 to {classes - 1}")
    if not (readings[0].are_for_classes or scores.shape[1] == truth.max() + 1):
        raise Unpairable("nothing shows that the model's outputs are the scores of classes")

    start = 0
    for reading in readings:
        rows = logits[start : start + len(reading.scores)]
        start += len(rows)
        if reading.predicted is None:
            continue
        with np.errstate(all="ignore"):
            if scores.shape[1] == 1 and not allows(rows, reading.predicted):
                raise Unpairable("the script has a threshold of its own between its two classes")
            # Ties are common in 16 bits, and the script's way with them has to stand.
            tied = np.flatnonzero((rows.argmax(1) != reading.predicted) & np.isfinite(rows).all(1))
            rows[tied, reading.predicted[tied]] = np.nextafter(rows[tied].max(1, initial=-np.inf), np.float32(np.inf))
    return logits, truth
