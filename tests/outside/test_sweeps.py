"""Comparisons of runs against SciPy, their names from real records, and dead runs from real trainings."""

import argparse
import json
import subprocess
import sys
import textwrap
import time
import zipfile
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from conftest import table
from given_logits import add_pass
from PIL import Image
from scipy import special, stats
from sklearn.metrics import f1_score
from small_runs import Colours, new_run, validate, write_colours
from torch import nn
from torch.nn.functional import cross_entropy
from trained_runs import Trainer, Way, evaluate
from watched import watch

LABELS = np.arange(300) % 4


def dawnwatch(*words, status=0):
    finished = subprocess.run(["dawnwatch", *map(str, words)], capture_output=True, text=True)
    assert finished.returncode == status, finished.stderr
    return finished.stdout


def report(*words):
    return json.loads(dawnwatch("report", *words, "--format=json"))


def noisy(strength, seed, labels=LABELS):
    noise = np.random.default_rng(seed).standard_normal((len(labels), 4))
    return (strength * np.eye(4)[labels] + noise).astype(np.float32)


def add_run(folder, passes, labels=LABELS, images="0", **settings):
    shown = {key: str(value) for key, value in settings.items()}
    seeds = {key: shown.pop(key) for key in ("seed", "fold") if key in shown}
    for epoch, logits in enumerate(passes, 1):
        own_set = {"id": images, "images": len(labels), "snapshot": None}
        add_pass(folder, epoch, logits, labels, settings={"shown": shown, "seeds": seeds}, validation_set=own_set)
    (folder / "DONE").touch()


def top1(logits, labels=LABELS):
    return 100 * (logits.argmax(1) == labels).mean()


def assert_is_test(verdict, test):
    assert (verdict["p"], *verdict["interval"]) == pytest.approx((test.pvalue, *test.confidence_interval()), rel=1e-5)


@pytest.mark.parametrize("strengths", [(1.05, 1), (1.6, 1), (4.5, 3.5)])
def test_two_checkpoints_are_paired_as_scipy_pairs_them(tmp_path, strengths):
    logits = {name: noisy(strength, seed) for seed, (name, strength) in enumerate(zip("ab", strengths, strict=True))}
    for name, each in logits.items():
        add_run(tmp_path / name, [each], lr=name)
    dawnwatch("eval", tmp_path, "--once")

    def judged(metric):
        verdict = report(tmp_path, "--best_metric", metric)[0]["verdict"]
        assert verdict["compares"] == "checkpoints" and "not the recipes" in verdict["text"]
        return verdict, [logits[Path(verdict[side]).name] for side in ("leader", "rival")]

    verdict, pair = judged("top1")
    first, second = (100.0 * (each.argmax(1) == LABELS) for each in pair)
    mcnemar = stats.binomtest(int((first > second).sum()), int((first != second).sum()))
    assert (verdict["p"], verdict["difference"]) == pytest.approx((mcnemar.pvalue, (first - second).mean()))
    assert verdict["interval"] == pytest.approx(stats.ttest_rel(first, second).confidence_interval(), abs=0.3)
    assert verdict["is_clear"] == (mcnemar.pvalue < 0.05)

    verdict, pair = judged("loss")
    losses = [-special.log_softmax(each.astype(float), 1)[np.arange(300), LABELS] for each in pair]
    assert_is_test(verdict, stats.ttest_rel(*losses))

    verdict, pair = judged("f1_macro")
    first, second = (each.argmax(1) for each in pair)

    def gain(rows):
        return 100 * np.subtract(*(f1_score(LABELS[rows], it[rows], average="macro") for it in (first, second)))

    resampled = stats.bootstrap([np.arange(300)], gain, n_resamples=200, method="basic", rng=0)
    low, high = verdict["interval"]
    assert verdict["difference"] == pytest.approx(gain(np.arange(300)))
    assert (high - low) / 2 == pytest.approx(1.968 * resampled.standard_error, rel=0.15)


def test_recipes_are_compared_over_their_seeds_and_their_folds(tmp_path):
    scores = {}
    for (lr, strength), seed in product([(1, 1.5), (2, 1)], range(5)):
        logits = noisy(strength, 10 * lr + seed)
        scores.setdefault(lr, []).append(top1(logits))
        add_run(tmp_path / f"seeds/{lr}-{seed}", [logits], lr=lr, seed=seed)
        add_run(tmp_path / f"folds/{lr}-{seed}", [logits], images=str(seed), lr=lr, fold=seed)
    add_run(tmp_path / "seeds/elsewhere", [noisy(3, 0)], images="1", lr=3, seed=0)
    dawnwatch("eval", tmp_path, "--once")

    verdict = report(tmp_path / "seeds")[0]["verdict"]
    assert_is_test(verdict, stats.ttest_ind(scores[1], scores[2], equal_var=False))
    assert verdict["text"].startswith("lr=1 is the better recipe") and "leaves out 1 run" in verdict["text"]
    verdict = report(tmp_path / "folds")[0]["verdict"]
    assert_is_test(verdict, stats.ttest_rel(scores[1], scores[2]))
    assert "over 5 folds" in verdict["text"]
    assert report(tmp_path / "folds/1-0", tmp_path / "folds/2-1")[0]["verdict"]["compares"] is None


def test_the_best_of_many_equal_runs_is_no_winner_and_is_brought_back_to_their_level(tmp_path):
    for run in range(40):
        add_run(tmp_path / str(run), [noisy(1, 5 * run + epoch) for epoch in range(5)], lr=run)
    dawnwatch("eval", tmp_path, "--once")
    first = report(tmp_path)[0]
    truth, optimism = top1(noisy(1, 0, np.arange(10**6) % 4), np.arange(10**6) % 4), first["optimism"]
    assert not first["verdict"]["is_clear"] and optimism["checkpoints"] == 200
    assert optimism["best"] > truth + 5 and optimism["expected"] == pytest.approx(truth, abs=2.5)
    text = dawnwatch("report", tmp_path)
    assert text.startswith("None of 40 runs") and "And 20 more" in text and len(text.splitlines()) < 32


def test_runs_with_other_numbers_of_classes_share_no_description(tmp_path):
    """Both numbers are also widths of other layers."""
    options = {"img_size": 32, "embed_dim": 4, "num_heads": 1, "depth": 1, "mlp_ratio": 2}
    for count in (4, 8):
        for label in range(count):
            (folder := tmp_path / f"data-{count}/val/{label}").mkdir(parents=True)
            Image.new("RGB", (32, 32), (30 * label, 0, 0)).save(folder / "image.png")
        args = argparse.Namespace(model="test_vit", img_size=32, data_dir=str(folder.parents[1]), model_kwargs=options)
        weights = timm.create_model("test_vit", num_classes=count, **options).state_dict()
        (tmp_path / f"sweep/{count}").mkdir(parents=True)
        record = {"arch": "test_vit", "version": 2, "epoch": 0, "args": args, "state_dict": weights}
        torch.save(record, tmp_path / f"sweep/{count}/checkpoint-0.pth.tar")

    finished = evaluate(tmp_path / "sweep", "--once")
    assert finished.returncode == 0, finished.stderr
    assert sorted((run["rows"], len(run["classes"])) for run in report(tmp_path / "sweep")) == [(1, 4), (1, 8)]


def test_timms_runs_share_one_description_and_keep_their_own_settings(
    tmp_path, workshop, tmp_path_factory, monkeypatch
):
    monkeypatch.setenv("DAWNWATCH_CACHE", str(tmp_path_factory.mktemp("cache")))
    data = workshop.data(Trainer().images)
    for seed, size in enumerate([32, 32, 32, 48]):
        args = argparse.Namespace(model="test_vit", img_size=size, data_dir=str(data), epochs=1, seed=seed)
        args.model_kwargs, args.output, args.hub_token = {"img_size": size}, f"/home/ann/{seed}", f"ann{seed}"
        torch.manual_seed(seed)
        weights = timm.create_model("test_vit", num_classes=6, img_size=size).state_dict()
        (tmp_path / str(seed)).mkdir()
        record = {"arch": "test_vit", "version": 2, "epoch": 0, "args": args, "state_dict": weights}
        torch.save(record, tmp_path / f"{seed}/checkpoint-0.pth.tar")
    trainer = Trainer(Way(crop=0.7))
    workshop.save(trainer, tmp_path / "own-loop")
    (tmp_path / "own-loop/DONE").touch()

    finished = evaluate(tmp_path, "--once", "--data_dir", data, *trainer.way.flags())
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("building timm") == finished.stderr.count("described timm") == 2
    runs = {Path(run["path"]).name: run for run in report(tmp_path)}
    assert [runs[name]["best"]["image_size"] for name in ("0", "3")] == [32, 48] and runs["own-loop"]["rows"] == 3
    assert runs["1"]["name"] == "img_size=32 model_kwargs.img_size=32 seed=1" and len(runs["1"]["seeds"]["paths"]) == 3
    assert all(list((tmp_path / str(seed)).glob("eval.network/graph-*")) for seed in range(4))

    cells = zipfile.ZipFile(tmp_path / "sweep.xlsx").read("xl/sharedStrings.xml").decode()
    for shown in [(tmp_path / "sweep.html").read_text(), cells]:
        assert "img_size=32" in shown and not any(it in shown for it in ["ann0", "/home", str(tmp_path), ".jpg"])
    flips = (tmp_path / "_dawnwatch/sweep.html").read_text()
    assert ".jpg" in flips and "data:image/jpeg" in flips


@dataclass
class Settings:
    lr: float
    seed: int
    optimizer: type = torch.optim.SGD
    betas: tuple = (np.float32(0.9), 0.99)
    where: Path = field(default_factory=Path.cwd)
    api_key: str = "hunter2"


def test_run_takes_hyperparameters_and_stops_when_it_is_dead(tmp_path):
    val, flags = write_colours(tmp_path / "data"), ["--stop_dead_runs"]
    for name, settings in {"a": Settings(0.1, 1), "b": Settings(0.1, 2), "c": Settings(9, 1)}.items():
        model = Colours()
        with new_run(tmp_path / "sweep" / name, model, val, hyperparameters=settings, flags=flags) as run:
            model.head.bias.data *= float("nan") if name == "c" else 1
            for epoch in range(1, 3000 if name == "c" else 3):
                run.save(epoch)
                time.sleep(0.02)
    assert epoch < 2999
    runs = {Path(run["path"]).name: run for run in report(tmp_path / "sweep")}
    assert [runs[name]["name"] for name in "abc"] == ["lr=0.1 seed=1", "lr=0.1 seed=2", "lr=9 seed=1"]
    assert [runs[name]["dead_because"] for name in "ac"] == [None, "its logits are not finite, since epoch 1"]
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.glob("sweep/a/**/*") if path.is_file())


SCRIPT = """
    import argparse, torch
    from torch.utils.data import DataLoader, TensorDataset
    parser = argparse.ArgumentParser()
    for flag in ("--lr", "--seed", "--out", "--token"):
        parser.add_argument(flag)
    args = parser.parse_args()
    torch.manual_seed(0)
    images = torch.rand(120, 3, 4, 4)
    labels = images.mean((2, 3)).argmax(1)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 9), torch.nn.Linear(9, 3))
    optimizer = torch.optim.SGD(model.parameters(), float(args.lr))
    for epoch in range(6):
        model.train()
        for x, y in DataLoader(TensorDataset(images[:90], labels[:90]), 10, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            batches = DataLoader(TensorDataset(images[90:], labels[90:]), 10)
            print(sum((model(x).argmax(1) == y).sum() for x, y in batches))
"""


def test_a_watched_script_is_named_by_its_command_line_and_stopped_when_it_is_dead(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    for lr, seed in [("1e-1", "1"), ("0.1", "2"), ("1e9", "1")]:
        words = ["--lr", lr, "--seed", seed, "--out", f"runs/{lr}-{seed}", "--token", f"hunter{seed}"]
        watch(tmp_path, "--stop_dead_runs", sys.executable, "train.py", *words)
    runs = sorted(report(tmp_path / "dawnwatch-runs"), key=lambda run: run["path"])
    assert [run["name"] for run in runs] == ["lr=0.1 seed=1", "lr=0.1 seed=2", "lr=1000000000 seed=1"]
    assert [run["rows"] for run in runs] == [6, 6, 2] and len(runs[0]["seeds"]["paths"]) == 2


def small_network(has_batch_norm):
    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, 2, 1), *[nn.BatchNorm2d(outputs)] * has_batch_norm, nn.ReLU()]

    return nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 32), nn.Flatten(), nn.Linear(512, 6))


def trained(workshop, has_batch_norm, rates, seed):
    """The validation logits after an epoch at each rate."""
    torch.manual_seed(seed)
    network, (inputs, labels) = (
        small_network(has_batch_norm),
        (workshop.inputs("train", Way()), workshop.labels("train")),
    )
    optimizer = torch.optim.SGD(network.parameters(), momentum=0.9)
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        for batch in torch.randperm(len(labels)).split(12):
            optimizer.zero_grad()
            cross_entropy(network.train()(inputs[batch]), labels[batch]).backward()
            optimizer.step()
        yield network.eval()(workshop.inputs("val", Way())).detach().numpy()


def test_diverged_trainings_are_named_by_their_second_row_and_healthy_ones_never(tmp_path, workshop):
    healthy = {"plain": [0.01] * 8, "warm-up": np.geomspace(1e-8, 0.01, 12), "bold": [0.025] * 8}
    diverging = {"wild": [30] * 2, "wilder": [1e4] * 2}
    for (name, rates), has_batch_norm, seed in product((healthy | diverging).items(), (False, True), range(2)):
        passes = trained(workshop, has_batch_norm, rates, seed)
        add_run(tmp_path / f"{name}_{has_batch_norm}_{seed}", passes, workshop.labels("val").numpy())
    log = evaluate(tmp_path, "--once").stderr
    for folder in tmp_path.glob("*_*_*"):
        is_named = f" {folder.name}: warning: the run is dead" in log
        assert is_named == (folder.name.split("_")[0] in diverging), (folder.name, table(folder / "metrics.tsv"))


def test_killed_runs_do_not_lose_to_those_that_had_longer(tmp_path):
    for lr, seed in product((1, 2), range(3)):
        add_run(tmp_path / f"{lr}-{seed}", [noisy(it, 9 * seed + lr) for it in (0.5, 3)[: 3 - lr]], lr=lr, seed=seed)
    for path in tmp_path.glob("2-*/DONE"):
        path.unlink()
    log = evaluate(*tmp_path.iterdir(), "--once").stderr
    verdict = report(tmp_path)[0]["verdict"]
    assert not verdict["is_clear"] and "3 unfinished runs, this counts only the rows up to epoch 1" in verdict["text"]
    assert verdict["text"].partition(". ")[0] in log and "(3 unfinished)" in dawnwatch("report", tmp_path)

    for seed in range(3):
        add_run(tmp_path / f"3-{seed}", [noisy(it, seed) for it in (0.5, 1)], lr=3, seed=seed)
    evaluate(*tmp_path.iterdir(), "--once")
    verdict = report(tmp_path)[0]["verdict"]
    assert verdict["text"].startswith("lr=1 is the better recipe") and "leaves out 3 unfinished runs" in verdict["text"]


class Masked(Colours):
    def forward(self, images):
        return super().forward(images).masked_fill(torch.arange(3) == 2, float("-inf"))


def test_a_class_that_is_masked_with_minus_infinity_is_no_overflow(tmp_path):
    model, val = Masked(), write_colours(tmp_path / "data")
    with new_run(tmp_path / "given", model, val) as run:
        run.save(1)
    masked = np.where(np.arange(4) == 3, -np.inf, noisy(1, 0, LABELS % 3))
    add_run(tmp_path / "watched", [masked], LABELS % 3)
    dawnwatch("eval", tmp_path / "watched")
    for name, expected in [("given", validate(model, val)[0]), ("watched", top1(masked, LABELS % 3))]:
        [found] = report(tmp_path / name)
        assert found["best"]["top1"] == pytest.approx(expected) and found["dead_because"] is None
