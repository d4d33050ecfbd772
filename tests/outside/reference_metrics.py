"""The metrics as scikit-learn, torchmetrics and PyTorch compute them. `None` is undefined."""

import warnings

import numpy as np
import pytest
import torch
from sklearn import metrics
from torchmetrics.functional.classification.calibration_error import _ce_compute, multiclass_calibration_error

PLAIN = {"loss", "kappa_quadratic", "mcc"}


def log_probabilities(logits):
    """Equal probabilities come out equal, and those near one do not."""
    ranked = np.sort(logits.astype(np.float64), 1)
    return logits - ranked[:, -1:] - np.log1p(np.exp(ranked[:, :-1] - ranked[:, -1:]).sum(1, keepdims=True))


def mean_over_classes(metric, marks, scores, classes):
    return np.mean([metric(marks[:, it], scores[:, it]) for it in classes]) if len(classes) else None


def averages(truth, predicted, **options):
    return {
        "precision_macro": metrics.precision_score(truth, predicted, average="macro", **options),
        "f1_macro": metrics.f1_score(truth, predicted, average="macro", **options),
        "f1_weighted": metrics.f1_score(truth, predicted, average="weighted", **options) if truth.size else None,
    }


def calibration_error(probabilities, targets):
    """torchmetrics sums in f32, which is off by over 1e-6 for 150 equal confidences. So its sums are redone in f64."""
    confidences, predicted = probabilities.max(1)
    edges = torch.linspace(0, 1, 16).double()
    exact = _ce_compute(confidences.float().double(), (predicted == targets).double(), edges).item()
    assert multiclass_calibration_error(probabilities, targets, probabilities.shape[1]) == pytest.approx(
        exact, abs=1e-5
    )
    return exact


def single_label(logits, labels):
    is_finite, count = np.isfinite(logits).all(1), logits.shape[1]
    predicted = np.where(is_finite, logits.argmax(1), -1)
    top5 = np.argsort(-logits, 1, kind="stable")[:, :5]
    found = averages(labels, predicted, labels=sorted({*labels, *predicted} - {-1})) | {
        "top1": metrics.accuracy_score(labels, predicted),
        "top5": np.mean(is_finite & (top5 == labels[:, None]).any(1)),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        # scikit-learn gives zero for 0/0.
        "mcc": metrics.matthews_corrcoef(labels, predicted) if min(len({*labels}), len({*predicted})) > 1 else None,
    }
    if not is_finite.all():
        return found
    marks, scores = np.eye(count)[labels], log_probabilities(logits)
    present = [it for it in ([1] if count == 2 else range(count)) if marks[:, it].any()]
    kappa = metrics.cohen_kappa_score(labels, predicted, weights="quadratic")
    probabilities, targets = torch.from_numpy(np.exp(scores)), torch.from_numpy(labels)
    return found | {
        "loss": torch.nn.functional.cross_entropy(torch.from_numpy(logits).double(), targets).item(),
        "auroc": mean_over_classes(metrics.roc_auc_score, marks, scores, present) if len({*labels}) > 1 else None,
        "map": mean_over_classes(metrics.average_precision_score, marks, scores, present),
        "kappa_quadratic": None if np.isnan(kappa) else kappa,
        "ece": calibration_error(probabilities, targets),
    }


def multi_label(logits, marks, threshold):
    predicted = (torch.from_numpy(logits).double().sigmoid() >= threshold).numpy()
    found = averages(marks, predicted) | {
        "f1_micro": metrics.f1_score(marks, predicted, average="micro") if (marks | predicted).any() else None,
        "f1_samples": metrics.f1_score(marks, predicted, average="samples"),
    }
    found |= {} if marks.any() else {"f1_weighted": None}
    if not np.isfinite(logits).all():
        return found
    mixed = np.flatnonzero(marks.any(0) & ~marks.all(0))
    wide, targets = torch.from_numpy(logits).double(), torch.from_numpy(marks).double()
    return found | {
        "loss": torch.nn.functional.binary_cross_entropy_with_logits(wide, targets).item(),
        "auroc": mean_over_classes(metrics.roc_auc_score, marks, logits, mixed),
        "map": metrics.average_precision_score(marks, logits) if marks.any() else None,
    }


def reference(logits, labels, threshold=0.5):
    """With rates in percent."""
    # Minus infinity masks a class. scikit-learn refuses it, and as a label's logit it makes the loss infinite.
    is_masked = np.isneginf(logits)
    logits = np.where(is_masked, np.float32(-1e9), logits)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = single_label(logits, labels) if labels.ndim == 1 else multi_label(logits, labels, threshold)
    if (is_masked[np.arange(len(labels)), labels] if labels.ndim == 1 else is_masked & (labels > 0)).any():
        found["loss"] = None
    return {name: value * (1 if name in PLAIN else 100) for name, value in found.items() if value is not None}


def assert_metrics(row, expected, tolerance=1e-6, case=None):
    """`row` must have these metrics and no others, each within its interval."""
    names = [name for name in row if f"{name}_interval" in row]
    assert {name for name in names if row[name] is not None} == set(expected), case
    for name, value in expected.items():
        assert row[name] == pytest.approx(value, abs=tolerance * (1 if name in PLAIN else 100)), (name, case)
        low, high = row[f"{name}_interval"] or (row[name], row[name])
        assert low - 1e-9 <= row[name] <= high + 1e-9, (name, case)
