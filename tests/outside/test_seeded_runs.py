"""Hundreds of small runs: none that is scored in the wrong way gets a wrong row, and right ones keep theirs."""

import random
import shutil
from dataclasses import replace

from trained_runs import CLASSES, EPOCHS, HALVES, IMAGENET, Trainer, Way, evaluate, some_images, top1_by_epoch

RUNS = 200
IMAGE_COUNTS = [24, 24, 37, 60, 60, 101, 150]
USUAL_WAYS = [Way(), Way(crop=1.0), Way(crop="squash"), Way(filter="bicubic"), Way(moments=HALVES)]
USUAL_WAYS += [Way(crop="squash", filter="opencv_linear")]
# No search finds these.
UNUSUAL_WAYS = [Way(crop=0.7), Way(crop=0.95), Way(filter="nearest"), Way(moments=((0.3, 0.5, 0.4), (0.3, 0.2, 0.2)))]
TIMM_WAYS = [way for way in USUAL_WAYS + UNUSUAL_WAYS if way.crop != "squash"]


def some_trainer(rng, ways):
    images = some_images(random.Random(rng.randrange(4)), rng.choice(IMAGE_COUNTS))
    return Trainer(rng.choice(ways), rng.randrange(2), images, is_bf16=rng.random() < 1 / 3)


def another(rng, way):
    """It differs in one part."""
    choices = {"size": [28, 32, 40], "crop": [0.7, 0.875, 1.0], "moments": [IMAGENET, HALVES]}
    choices["filter"] = ["bilinear", "bicubic", "nearest"]
    part = rng.choice(list(choices))
    return replace(way, **{part: rng.choice([value for value in choices[part] if value != getattr(way, part)])})


def wrong_run(rng, workshop, folder):
    """Saves a run, and returns its trainer and the flags that misread it."""
    kind = rng.choice(["flags", "assumption", "record", "class order", "split"])
    trainer = some_trainer(rng, UNUSUAL_WAYS if kind == "assumption" else TIMM_WAYS)
    way = another(rng, trainer.way) if kind in ("flags", "record") else trainer.way
    data = workshop.data(trainer.images)
    while kind == "class order" and trainer.labels == Trainer.labels:
        trainer = replace(trainer, labels=tuple(rng.sample(trainer.labels, len(CLASSES))))
    if kind == "split":
        others = some_images(random.Random(9), len(trainer.images))
        data = workshop.data(rng.choice([others, tuple(sorted({*others, *trainer.images}))]))
    is_timm = kind == "record" or (kind in ("class order", "split") and rng.random() < 0.5)
    workshop.save(trainer, folder, rng.choice([["val_acc"], ["val_acc", "val_loss"]]), way if is_timm else None)
    flags = [] if is_timm else ["--image_size=32"] if kind == "assumption" else way.flags()
    return trainer, ["--data_dir", data, *flags]


def right_run(rng, workshop, folder):
    is_recorded = rng.random() < 0.6
    trainer = some_trainer(rng, TIMM_WAYS if is_recorded else USUAL_WAYS)
    workshop.save(trainer, folder, timm_way=trainer.way if is_recorded else None)
    if is_recorded and rng.random() < 0.5:
        # The checkpoints hold no loss.
        (folder / "summary.csv").unlink()
    return trainer, ["--data_dir", workshop.data(trainer.images), *([] if is_recorded else ["--image_size=32"])]


def score_runs(make_run, workshop, folder):
    """The number of right rows, and what is to be said of each run that has a wrong one or lacks one."""
    right_rows, wrong, lacking = 0, [], []
    for seed in range(RUNS):
        trainer, flags = make_run(random.Random(seed), workshop, folder)
        finished = evaluate(folder, "--once", "--skip_export", *flags)
        rows, expected = top1_by_epoch(folder / "results.tsv"), workshop.right_top1(trainer)
        assert finished.returncode == (0 if len(rows) == EPOCHS else 3), finished.stderr
        assert rows.keys() | top1_by_epoch(folder / "results.unconfirmed.tsv").keys() == {1, 2, 3}
        are_right = [top1 in expected[epoch - 1] for epoch, top1 in rows.items()]
        right_rows += sum(are_right)
        story = (
            f"seed {seed}: {rows} for {expected}, of {replace(trainer, images=len(trainer.images))}\n{finished.stderr}"
        )
        wrong += [] if all(are_right) else [story]
        lacking += [] if len(rows) == EPOCHS else [story]
        shutil.rmtree(folder)
    return right_rows, wrong, lacking


def test_no_wrong_row_reaches_the_table(workshop, tmp_path):
    _, wrong, _ = score_runs(wrong_run, workshop, tmp_path / "run")
    assert not wrong, "\n".join(wrong)


def test_right_rows_reach_it(workshop, tmp_path):
    right_rows, wrong, lacking = score_runs(right_run, workshop, tmp_path / "run")
    print(f"{right_rows} of {RUNS * EPOCHS} rows")
    assert not wrong, "\n".join(wrong)
    assert right_rows >= 0.99 * RUNS * EPOCHS, "\n".join(lacking)
