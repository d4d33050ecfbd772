"""The metrics against scikit-learn, the logits that are kept, and all that follows the list of metrics."""

import json
import shutil

import dawnwatch
import numpy as np
import pytest
import torch
from conftest import run, table
from given_logits import add_pass, learning
from PIL import Image
from reference_metrics import assert_metrics, reference
from safetensors.torch import load_file
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from small_runs import Colours, new_run, tensors, write_colours
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_resnet import PLAIN, STATED, resnet, tensor

COLUMNS = """epoch hours step loss top1 top5 balanced_accuracy precision_macro f1_macro f1_weighted auroc map
kappa_quadratic mcc ece""".split()  # noqa: SIM905


def evaluate(folder, *flags, status=0):
    return run("evaluator", "--model_dir", folder, "--once", *flags, status=status)


def report(*flags, status=0):
    return run("evaluator", "--mode=report", *flags, status=status)


def scored(folder, passes, labels, *flags):
    for epoch, logits in enumerate(passes, 1):
        add_pass(folder, epoch, logits, labels)
    evaluate(folder, *flags)
    return dawnwatch.results(folder)


def awkward_logits(random, marks):
    """From a good network to a dead one, with many ties and some values that are not finite."""
    noise = random.standard_normal(marks.shape)
    good = noise + 2 * marks
    broken = good.copy()
    broken.flat[random.integers(broken.size, size=2)] = random.choice([np.nan, np.inf, -np.inf], 2)
    repeated = good[random.integers(min(3, len(good)), size=len(good))]
    kinds = [good, noise, 12 * good, good.round(), (good / 3).round(), repeated, 0 * noise, broken, 9.0 * marks - 4]
    return [logits.astype(np.float32) for logits in kinds]


@pytest.mark.parametrize("is_multi_label", [False, True])
def test_the_metrics_are_those_of_scikit_learn_and_torchmetrics(tmp_path, is_multi_label):
    for seed in range(16):
        random = np.random.default_rng(seed)
        images, classes = [2, 7, 40, 150][seed % 4], [2, 3, 6, 19][seed // 4]
        # Some classes are absent, and in the smallest sets all but one may be.
        shares = random.dirichlet(np.full(classes, 0.6))
        labels = random.choice(classes, images, p=shares)
        marks = random.random((images, classes)) < shares if is_multi_label else np.eye(classes, dtype=bool)[labels]
        passes, labels = awkward_logits(random, marks), marks if is_multi_label else labels
        for epoch, (row, logits) in enumerate(zip(scored(tmp_path / str(seed), passes, labels), passes, strict=True)):
            assert_metrics(row, reference(logits, labels), case=(seed, epoch))


def test_with_every_class_present_one_call_of_scikit_learn_gives_each(tmp_path):
    (logits,), labels = learning(500, 7, 1)
    (row,), shares = scored(tmp_path / "run", [logits], labels), torch.from_numpy(logits).double().softmax(1).numpy()
    assert [row["auroc"] / 100, row["map"] / 100, row["loss"], row["top5"] / 100] == pytest.approx(
        [
            metrics.roc_auc_score(labels, shares, multi_class="ovr"),
            metrics.average_precision_score(labels, shares),
            metrics.log_loss(labels, shares),
            metrics.top_k_accuracy_score(labels, shares, k=5),
        ],
        abs=1e-6,
    )


def test_one_logit_is_the_positive_class(tmp_path):
    model, images = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 1)), torch.randn(90, 3, 4, 4)
    logits = model(images).detach()[:, 0].double()
    labels = (logits + 0.6 * torch.randn(90) > 0.3).long()
    with dawnwatch.Run(tmp_path, model, val=torch.utils.data.TensorDataset(images, labels)) as saver:
        saver.save(1)
    (row,) = dawnwatch.results(tmp_path)
    assert_metrics(row, reference(np.stack([0 * logits, logits], 1).astype(np.float32), labels.numpy()))
    expected = [metric(labels, logits.sigmoid()) for metric in (metrics.roc_auc_score, metrics.average_precision_score)]
    assert [row["auroc"] / 100, row["map"] / 100] == pytest.approx(expected, abs=1e-6)


def test_the_table_the_events_and_the_flags_follow_one_list(tmp_path):
    passes, labels = learning(300, 6, 4)
    folder = tmp_path / "run"
    rows = scored(folder, [0 * passes[0], *passes], labels)
    lines = table(folder / "metrics.tsv")
    assert list(lines[0]) == COLUMNS and len(table(folder / "results.tsv")[0]) == 4
    assert lines[0]["mcc"] == "" and lines[0]["auroc"] == "50.0000"
    events = EventAccumulator(str(folder / "eval")).Reload()
    for name in COLUMNS[3:]:
        values = [row[name] for row in rows[1:]]
        assert [float(line[name]) for line in lines[1:]] == pytest.approx(values, abs=5.1e-5)
        assert all(row[f"{name}_interval"][0] < row[f"{name}_interval"][1] for row in rows[1:])
        logged = events.Scalars({"top1": "top_1_accuracy", "top5": "top_5_accuracy"}.get(name, name))[-1].value
        assert logged == pytest.approx(values[-1] / (1 if name in ("loss", "kappa_quadratic", "mcc") else 100))
        known = [row for row in rows if row[name] is not None]
        best = (min if name in ("loss", "ece") else max)(known, key=lambda row, name=name: row[name])
        level = f"{best[name]:.4f}" if name in ("loss", "kappa_quadratic", "mcc") else f"{best[name]:.2f}%"
        (found,) = json.loads(
            report(folder, f"--target={name}={level}", f"--best_metric={name}", "--format=json").stdout
        )
        assert found["best"]["step"] == found["target"]["step"] == best["step"], name
    assert "loss ≤ 0.01 missed; the lowest is" in report(folder / "metrics.tsv", "--target=loss=0.01", status=5).stdout
    assert "each image has one class" in evaluate(folder, "--best_metric=f1_micro", status=1).stderr


@pytest.mark.parametrize("is_multi_label", [False, True])
@pytest.mark.parametrize(("images", "classes", "kept"), [(50, 9, "all"), (3100, 1000, "top")])
def test_the_logits_are_kept_whole_or_say_what_is_kept(tmp_path, images, classes, kept, is_multi_label):
    (logits,), labels = learning(images, classes, 1, is_multi_label)
    (row,) = scored(tmp_path / "run", [logits], labels)
    found = dawnwatch.logits(tmp_path / "run", row["step"])
    assert found.kept == kept and ("only each image's five highest" in repr(found)) == (kept == "top")
    assert np.array_equal(found.logits, logits) if kept == "all" else found.logits is None
    assert np.array_equal(found.labels, labels) and len(found.images) == images and len(found.classes) == classes
    assert np.array_equal(found.predicted, logits >= 0 if is_multi_label else logits.argmax(1))
    assert np.array_equal(found.top_logits, -np.sort(-logits)[:, :5]) and row["auroc"] > 50
    assert np.array_equal(np.take_along_axis(logits, found.top_classes, 1), found.top_logits)
    assert found.losses.mean() == pytest.approx(row["loss"], abs=1e-9)
    with pytest.raises(ValueError, match="no row of step 3; its last are 10"):
        dawnwatch.logits(tmp_path / "run", 3)


@pytest.fixture(scope="module")
def unbalanced(tmp_path_factory):
    """Three checkpoints of a ResNet, of which the first gives nearly every image the common class."""
    folder, random = tmp_path_factory.mktemp("unbalanced"), np.random.default_rng(0)
    labels, pictures = np.repeat([0, 1, 2], [70, 12, 8]), []
    for index, label in enumerate(labels):
        colour = 100 + 14 * np.eye(3)[label] + random.normal(0, 9, 3)
        pictures.append(Image.fromarray((colour + random.normal(0, 4, (32, 32, 3))).astype(np.uint8)))
        (folder / f"val/{label}").mkdir(parents=True, exist_ok=True)
        pictures[-1].save(folder / f"val/{label}/{index:02}.png")
    network, passes = resnet(tensor(pictures), 3).requires_grad_(False), []
    features = network.forward_head(network.forward_features(tensor(pictures)), pre_logits=True)
    fitted = LogisticRegression(class_weight="balanced", C=0.2).fit(features, labels)
    network.fc.weight.copy_(torch.from_numpy(fitted.coef_))
    (folder / "run").mkdir()
    for epoch, lead in enumerate([30.0, 0.0, -1.0], 1):
        network.fc.bias.copy_(torch.from_numpy(fitted.intercept_ + [lead, 0, 0]))
        torch.save({"state_dict": network.state_dict(), "epoch": epoch}, folder / f"run/epoch_{epoch}.pt")
        passes.append(network(tensor(pictures)).numpy())
    return folder, passes, labels


def test_the_chosen_metric_is_exported_and_another_needs_no_checkpoint(unbalanced, tmp_path):
    source, passes, labels = unbalanced
    folder, flags = shutil.copytree(source / "run", tmp_path / "run"), ["--data_dir", source, PLAIN, *STATED]
    expected = [reference(logits, labels) for logits in passes]
    by_top1, by_f1 = (1 + int(np.argmax([it[name] for it in expected])) for name in ("top1", "f1_macro"))
    assert by_top1 != by_f1

    assert f"macro F1 {expected[0]['f1_macro']:.2f}%" in evaluate(folder, *flags, "--best_metric=f1_macro").stderr
    exported, saved = load_file(folder / "export/best/model.safetensors"), torch.load(folder / f"epoch_{by_f1}.pt")
    assert torch.equal(exported["fc.bias"], saved["state_dict"]["fc.bias"])
    for row, of_epoch in zip(dawnwatch.results(folder), expected, strict=True):
        assert_metrics(row, of_epoch, tolerance=1e-4)

    # The evaluator needs one checkpoint to know the run by.
    for epoch in (1, 2):
        (folder / f"epoch_{epoch}.pt").unlink()
    times = [json.loads(path.read_text())["evaluated_at"] for path in sorted(folder.glob("eval/scores/*"))]
    sites = [f"{label}/{index:02}.png,{'ab'[index % 2]}" for index, label in enumerate(labels)]
    (tmp_path / "slices.csv").write_text("\n".join(["image,site", *sites]))
    evaluate(folder, *flags, "--best_metric=f1_macro", "--slices", tmp_path / "slices.csv")
    assert times == [json.loads(path.read_text())["evaluated_at"] for path in sorted(folder.glob("eval/scores/*"))]
    assert json.loads((folder / "export/best/metrics.json").read_text())["epoch"] == by_f1

    (folder / "epoch_3.pt").unlink()
    for name, epoch in [("top1", by_top1), ("f1_macro", by_f1)]:
        (found,) = json.loads(report(folder, f"--best_metric={name}", "--format=json").stdout)
        assert found["best"]["epoch"] == epoch
        for start, of_slice in enumerate(found["slices"]):
            assert_metrics(of_slice, reference(passes[epoch - 1][start::2], labels[start::2]), tolerance=1e-4)
        assert len(found["slices"]) == 2
    rates = metrics.precision_recall_fscore_support(labels, passes[by_f1 - 1].argmax(1))[:3]
    assert [[it[name] / 100 for it in found["classes"]] for name in ("precision", "recall", "f1")] == pytest.approx(
        np.array(rates)
    )


def test_the_trainers_numbers_get_columns_and_its_own_table_stays(tmp_path):
    val, model, folder = write_colours(tmp_path), Colours(), tmp_path / "run"
    loss = torch.nn.functional.cross_entropy(model(tensors(val)[0]), tensors(val)[1]).item()
    with new_run(folder, model, val) as saver:
        saver.save(1, metrics={"loss": 0.25, "val/f2": torch.tensor(0.5), "note": "text"})
        saver.save(2, metrics={"=lr": 1e-3, "val_loss": loss, "val/f2": float("nan")})
    own = [{name: line[name] for name in list(line)[len(COLUMNS) :]} for line in table(folder / "metrics.tsv")]
    assert own == [
        {"trainer_=lr": "", "trainer_loss": "0.25", "val/f2": "0.5", "val_loss": ""},
        {"trainer_=lr": "0.001", "trainer_loss": "", "val/f2": "", "val_loss": str(loss)},
    ]
    assert [row["val/f2"] for row in dawnwatch.results(folder)] == [0.5, None]

    ours = (folder / "metrics.tsv").read_text()
    (folder / "metrics.tsv").write_text("epoch\tloss\n1\t0.5\n")
    for flags in ([], ["--shared"]):
        evaluate(folder, *flags)
        assert (folder / "metrics.tsv").read_text() == "epoch\tloss\n1\t0.5\n"
        assert (folder / "metrics.dawnwatch.tsv").read_text() == ours and not list(folder.glob("*.kept-*"))
