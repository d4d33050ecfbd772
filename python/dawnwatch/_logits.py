"""A checkpoint's stored logits, for notebooks."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ._files import FORMAT_VERSION
from ._results import report


@dataclass(frozen=True, repr=False)
class Logits:
    """What a checkpoint said of each validation image. Each array is NumPy's, with a row for each image."""

    step: int
    epoch: float | None
    # `all`, or `top` where the logits were too many to keep. `logits` is then `None`, and the rest is not.
    kept: Literal["all", "top"]
    images: list[str]
    classes: list[str]
    # A class for each image, or in a multi-label run a row of booleans. So is `predicted`, where -1 is none.
    labels: Any
    predicted: Any
    logits: Any
    # The five highest logits, the best first, and their classes.
    top_logits: Any
    top_classes: Any
    losses: Any

    def __repr__(self) -> str:
        kept = "every logit"
        if self.kept == "top":
            kept = "only each image's five highest logits, prediction and loss"
        return f"<Logits of step {self.step}: {len(self.images)} images, {len(self.classes)} classes; kept: {kept}>"


def arrays(file: Any, threshold: float | None) -> dict[str, Any]:
    import numpy as np

    def unpacked(name: str) -> Any:
        return np.unpackbits(file[name], axis=1, count=int(file["class_count"])).astype(bool)

    labels = file["labels"].astype(np.int64) if threshold is None else unpacked("label_bits")
    if "logits" not in file:
        kept = {name: file[name] for name in ("top_logits", "top_classes", "losses")}
        predicted = kept["top_classes"][:, 0] if threshold is None else unpacked("predicted_bits")
        return kept | {"kept": "top", "labels": labels, "predicted": predicted, "logits": None}
    all_logits = file["logits"]
    wide, is_finite = all_logits.astype(np.float64), np.isfinite(all_logits).all(1)
    order = np.argsort(-all_logits, axis=1, kind="stable")[:, :5]
    with np.errstate(invalid="ignore"):
        if threshold is None:
            losses = np.logaddexp.reduce(wide, 1) - wide[range(len(wide)), labels]
            predicted = np.where(is_finite, order[:, 0], -1)
        else:
            losses = np.logaddexp(0, np.where(labels, -wide, wide)).mean(1)
            predicted = wide >= np.log(threshold / (1 - threshold))
    return {
        "kept": "all",
        "labels": labels,
        "predicted": predicted,
        "logits": all_logits,
        "top_logits": np.where(is_finite[:, None], np.take_along_axis(all_logits, order, 1), np.nan),
        "top_classes": np.where(is_finite[:, None], order, -1),
        "losses": np.where(is_finite, losses, np.nan),
    }


def logits(run: str | os.PathLike[str], step: int | None = None, *, eval_name: str | None = None) -> Logits:
    """Those of a step that has a row, or else of the best checkpoint."""
    import numpy as np

    found = report(run, eval_name)
    point = found["best"] if step is None else next((it for it in found["points"] if it["step"] == step), None)
    if point is None:
        steps = ", ".join(str(it["step"]) for it in found["points"][-5:])
        raise ValueError(f"{run} has no row of step {step}; its last are {steps}" if steps else f"{run} has no rows")
    if "://" in found["path"]:
        raise ValueError(f"{run} is in a bucket; copy it to a local folder, with its _dawnwatch/")
    # A run that is set aside leaves its logits in the folder above.
    folder = Path(found["path"])
    paths = [place / point["logits"] for place in (folder, folder.parent)] if point["logits"] else []
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        cause = f"{paths[0]} is not there" if paths else f"step {point['step']} was scored without keeping its logits"
        raise FileNotFoundError(f"{cause}. `dawnwatch eval --rescore` makes them, if its checkpoint is left")
    with np.load(path) as file:
        if file["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} has a later format version; upgrade dawnwatch")
        images, classes = [name.decode() for name in file["images"]], [it["name"] for it in found["classes"]]
        return Logits(point["step"], point["epoch"], images=images, classes=classes, **arrays(file, found["threshold"]))
