"""Multi-label runs: timm's and Hugging Face's own figures, watched loops, `Run`, and tables as people save them."""

import argparse
import csv
import json
import shutil
import sys

import datasets
import dawnwatch
import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from conftest import run, table
from PIL import Image
from reference_metrics import assert_metrics, reference
from sklearn import metrics
from timm import utils
from timm.data import MultiLabelTarget, create_dataset, create_loader, resolve_data_config
from timm.task import MultiLabelClassificationTask
from tiny_resnet import PLAIN, STATED, resnet, tensor
from watched import SCRIPTS, script, watch

sys.path.append(str(SCRIPTS))
import tagged  # noqa: E402
from common import Net  # noqa: E402

# In label order, which is not theirs as text. No validation image is `rare`.
NAMES = ["red", "green", "blue", "stripes", "rare"]
EPOCHS = 3


def pictures(count, seed):
    random = np.random.default_rng(seed)
    marks = random.random((count, len(NAMES))) < [0.5, 0.4, 0.3, 0.4, 0.1 * (seed == 0)]
    stripes = 50 * marks[:, 3, None, None, None] * (np.arange(40) // 4 % 2)[:, None]
    pixels = random.normal(80, 25, (count, 36, 40, 3)) + random.normal(0, 18, (count, 1, 1, 3))
    pixels += 40 * marks[:, None, None, :3] + stripes
    return [Image.fromarray(it) for it in pixels.clip(0, 255).astype(np.uint8)], marks


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Parquet files with a list of classes for each image, as on Hugging Face's hub."""
    folder = tmp_path_factory.mktemp("tagged")
    kinds = datasets.Features(image=datasets.Image(), labels=datasets.List(datasets.ClassLabel(names=NAMES)))
    for seed, (split, count) in enumerate([("train", 128), ("validation", 70)]):
        images, marks = pictures(count, seed)
        columns = {"image": images, "labels": [np.flatnonzero(row).tolist() for row in marks]}
        datasets.Dataset.from_dict(columns, kinds).to_parquet(folder / f"{split}.parquet")
    return folder


def evaluate(folder, *flags, status=0):
    return run("evaluator", "--model_dir", folder, "--once", *flags, status=status).stderr


def train_with_timm(shards, folder, threshold):
    """With timm's own reader, task, evaluator, saver and summary, and train.py's arguments."""
    args = argparse.Namespace(task="multilabel", multilabel_threshold=threshold, eval_metric="map", model="resnet18")
    vars(args).update(dataset=f"hfds/{shards}", target_key="labels", num_classes=len(NAMES), img_size=32, epochs=EPOCHS)
    args.model_kwargs = {"channels": (8, 8, 16, 16)}
    utils.random_seed(0)
    model = timm.create_model(args.model, num_classes=args.num_classes, **args.model_kwargs)
    task, optimizer = (
        MultiLabelClassificationTask(model, threshold=threshold),
        torch.optim.Adam(model.parameters(), 0.01),
    )

    def loader(split):
        options = {"target_key": args.target_key, "target_transform": MultiLabelTarget(args.num_classes)}
        dataset = create_dataset(args.dataset, root=str(folder.parent / "cache"), split=split, **options)
        options = {
            "device": torch.device("cpu"),
            "use_prefetcher": False,
            "num_workers": 0,
            "persistent_workers": False,
        }
        config = resolve_data_config(vars(args), model=model)
        return create_loader(dataset, batch_size=16, is_training=split == "train", no_aug=True, **options, **config)

    folder.mkdir()
    saver = utils.CheckpointSaver(model, optimizer, args=args, checkpoint_dir=str(folder))
    for epoch in range(EPOCHS):
        model.train()
        for images, targets in loader("train"):
            optimizer.zero_grad()
            (loss := task(images, targets)["loss"]).backward()
            optimizer.step()
        evaluator = task.create_evaluator()
        for images, targets in loader("validation"):
            evaluator.update(model.eval()(images), targets)
        validated = evaluator.compute()
        utils.update_summary(epoch, {"loss": loss.item()}, validated, folder / "summary.csv")
        saver.save_checkpoint(epoch, metric=validated["map"])
    with open(folder / "summary.csv") as file:
        return [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


def test_a_run_of_timm_gets_timms_own_figures(shards, tmp_path):
    theirs, folder = train_with_timm(shards, tmp_path / "run", threshold=0.4), tmp_path / "run"
    other = shutil.copytree(folder, tmp_path / "other")
    assert "multi-label, so results.tsv has mAP and micro F1" in evaluate(folder, "--data_dir", shards)
    names = {"loss": "loss", "map": "map", "f1_micro": "micro_f1", "f1_macro": "macro_f1", "f1_samples": "sample_f1"}
    rows = dawnwatch.results(folder)
    for row, own in zip(rows, theirs, strict=True):
        assert {name: row[name] for name in names} == pytest.approx(
            {k: own[f"eval_{v}"] for k, v in names.items()}, 1e-5
        )
        assert (row["top1"], row["eval_map"], row["train_loss"]) == (None, own["eval_map"], own["train_loss"])
    lines = table(folder / "results.tsv")
    assert [(it["map"], it["f1_micro"]) for it in lines] == [
        (f"{it['map']:.2f}", f"{it['f1_micro']:.2f}") for it in rows
    ]
    assert [row["map"] for row in dawnwatch.results(folder / "results.tsv")] == [float(it["map"]) for it in lines]
    best = json.loads((folder / "export/best/metrics.json").read_text())
    assert (best["best_metric"], best["metrics"]["map"]["value"]) == ("map", max(row["map"] for row in rows))
    assert "multi-label, so there is no top-1" in evaluate(folder, "--data_dir", shards, "--target=90", status=1)

    # Other images than the trainer's get no row.
    (tmp_path / "val").mkdir()
    shutil.copy(shards / "train.parquet", tmp_path / "val/validation.parquet")
    assert "agree with none of the trainer's own" in evaluate(other, "--data_dir", tmp_path / "val", status=3)
    assert not table(other / "results.tsv") and not (other / "metrics.tsv").exists()


def test_a_run_of_hugging_face_gets_its_own_figures(shards, tmp_path):
    from dawnwatch.hugging_face import Callback

    transformers.set_seed(0)
    # Their own size, since its resize rounds otherwise than Pillow's, which shows in the loss's fourth digit.
    processor = transformers.ViTImageProcessor(size={"height": 36, "width": 40})
    sizes = {"embedding_size": 8, "depths": [1, 1], "hidden_sizes": [8, 16], "layer_type": "basic"}
    config = transformers.ResNetConfig(id2label=dict(enumerate(NAMES)), **sizes)

    def prepare(batch):
        marks = [[float(it in labels) for it in range(len(NAMES))] for labels in batch["labels"]]
        return {"pixel_values": list(processor(batch["image"], return_tensors="pt")["pixel_values"]), "labels": marks}

    def compute_metrics(prediction):
        logits, marks = prediction
        f1 = {
            f"f1_{kind}": metrics.f1_score(marks, logits >= 0, average=kind) for kind in ("micro", "macro", "samples")
        }
        exact = {"accuracy": metrics.accuracy_score(marks, logits >= 0)}
        return f1 | exact | {"map": metrics.average_precision_score(marks, logits)}

    data = datasets.load_dataset(str(shards), cache_dir=tmp_path / "cache").with_transform(prepare)
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "remove_unused_columns": False, "use_cpu": True}
    trainer = transformers.Trainer(
        transformers.ResNetForImageClassification(config),
        transformers.TrainingArguments(tmp_path / "run", num_train_epochs=EPOCHS, learning_rate=0.01, **options),
        transformers.DefaultDataCollator(),
        data["train"],
        data["validation"],
        processing_class=processor,
        compute_metrics=compute_metrics,
        callbacks=[Callback(tmp_path / "by_callback")],
    )
    trainer.train()
    evaluate(tmp_path / "run", "--data_dir", shards)
    theirs = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    for folder in ("run", "by_callback"):
        for row, own in zip(dawnwatch.results(tmp_path / folder), theirs, strict=True):
            rates = {name: 100 * own[f"eval_{name}"] for name in ("map", "f1_micro", "f1_macro", "f1_samples")}
            assert {name: row[name] for name in [*rates, "loss"]} == pytest.approx(
                rates | {"loss": own["eval_loss"]}, 1e-5
            )
            assert row["eval_accuracy"] == own["eval_accuracy"] and "eval_runtime" not in row


LOOPS = {"with_loss": 0.5, "own_loss_and_threshold": 0.3, "sigmoid_in_the_model": 0.5, "mean_of_views": 0.5}
LOOPS |= {"mean_of_views_and_threshold": 0.25, "mean_of_views_and_own_loss": 0.5}


def test_watched_loops_get_their_own_figures_and_can_be_scored_again(tmp_path):
    _, log = watch(tmp_path, "--best_metric=top1", *script("tagged", *LOOPS))
    assert "no row" not in log and "multi-label, so there is no top-1" in log
    marks = tagged.VAL.tensors[1].bool().numpy()
    for number, (name, threshold) in enumerate(LOOPS.items(), 1):
        folder = tmp_path / f"dawnwatch-runs/tagged-{number}"
        rows = dawnwatch.results(folder)
        assert len(rows) == EPOCHS, name
        for epoch, row in enumerate(rows, 1):
            logits = np.load(tmp_path / f"{name}-{epoch}.npy").astype(np.float32)
            assert_metrics(row, reference(logits, marks, threshold), case=name)
    folder = tmp_path / "dawnwatch-runs/tagged-2"
    evaluate(folder, "--eval_name=again")
    for again, row in zip(dawnwatch.results(folder, eval_name="again"), dawnwatch.results(folder), strict=True):
        assert [again["map"], again["f1_macro"]] == pytest.approx([row["map"], row["f1_macro"]], abs=0.01)


@pytest.mark.parametrize(
    ("loops", "cause"),
    [
        (["minus_one", "not_a_number", "mask_in_the_batch"], "some of its labels are masked"),
        (["softmax"], "takes a softmax"),
        (["bias_for_each_class"], "changes its model's outputs"),
    ],
)
def test_a_loop_whose_figures_ours_would_not_be_gets_no_row(tmp_path, loops, cause):
    _, log = watch(tmp_path, *script("tagged", *loops))
    assert cause in log and not list(tmp_path.rglob("metrics.tsv"))


def test_a_script_that_appends_to_its_own_metrics_tsv_keeps_that_name(tmp_path):
    (tmp_path / "train.py").write_text(
        f"import sys; sys.path.append({str(SCRIPTS)!r}); import os, tagged, time\n"
        "tagged.with_loss('logits')\n"
        "while not any(name.startswith('metrics') for name in os.listdir('out')): time.sleep(0.05)\n"
        "print('epoch', file=open('out/metrics.tsv', 'a'))\n"
    )
    watch(tmp_path, "--model_dir=out", sys.executable, "train.py")
    assert (tmp_path / "out/metrics.tsv").read_text() == "epoch\n"
    assert len(table(tmp_path / "out/metrics.dawnwatch.tsv")) == EPOCHS


@pytest.mark.parametrize("classes", [3, 4])
def test_run_takes_a_data_set_of_marks(tmp_path, classes):
    model, (images, marks) = Net(classes).eval(), tagged.VAL.tensors
    with dawnwatch.Run(tmp_path, model, val=torch.utils.data.TensorDataset(images, marks[:, :classes].long())) as saver:
        saver.save(1)
    assert_metrics(
        *dawnwatch.results(tmp_path), reference(model(images).detach().numpy(), marks[:, :classes].bool().numpy())
    )


def named(row):
    return [NAMES[at] for at in np.flatnonzero(row)]


# How each writes an image's labels, and whether the classes then have to be listed.
TABLES = {
    "a column for each class": (lambda row: dict(zip(NAMES, row.astype(int), strict=True)), False),
    "numbers and spaces": (lambda row: {"Target": " ".join(map(str, np.flatnonzero(row)))}, False),
    "NumPy's rows": (lambda row: {"labels": row.astype(float)}, False),
    "Python's lists": (lambda row: {"labels": named(row)}, True),
    "words": (lambda row: {"tags": " ".join(named(row))}, True),
    "bars": (lambda row: {"Finding Labels": "|".join(named(row)) or "No Finding", "Patient Age": 50}, True),
    "JSON": (lambda row: {"labels": np.flatnonzero(row).tolist()}, False),
}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A folder with `val/` and a network that has learnt its images, their marks and its logits."""
    folder, (images, marks) = tmp_path_factory.mktemp("fitted"), pictures(60, 0)
    images = [image.crop((0, 0, 32, 32)) for image in images]
    (folder / "val").mkdir()
    for index, image in enumerate(images):
        image.save(folder / f"val/{index}.png")
    network = resnet(tensor(images), len(NAMES)).requires_grad_(False)
    features = network.forward_head(network.forward_features(tensor(images)), pre_logits=True).double()
    solution = torch.linalg.pinv(torch.cat([features, torch.ones(60, 1)], 1)) @ torch.from_numpy(4.0 * marks - 2)
    network.fc.weight.copy_(solution[:-1].T)
    network.fc.bias.copy_(solution[-1])
    (folder / "run").mkdir()
    torch.save(network.state_dict(), folder / "run/epoch_1.pt")
    return folder, marks, network(tensor(images)).numpy()


@pytest.mark.parametrize("kind", TABLES)
def test_tables_are_read_as_people_save_them(fitted, tmp_path, kind):
    (source, marks, logits), (cells, needs_classes) = fitted, TABLES[kind]
    data, folder = (shutil.copytree(source / name, tmp_path / "data" / name) for name in ("val", "run"))
    folder, flags = folder.rename(tmp_path / "run"), ["--data_dir", data.parent, PLAIN, *STATED]
    frame = pd.DataFrame({"file_name": f"{index}.png"} | cells(row) for index, row in enumerate(marks))
    if kind == "JSON":
        frame.to_json(data / "metadata.jsonl", orient="records", lines=True)
    else:
        frame.to_csv(data.parent / "val.csv", index=False)
    if kind == "words":
        assert "another order" in evaluate(folder, *flags, status=3)
    if needs_classes:
        (tmp_path / "classes.txt").write_text("\n".join(NAMES))
        flags += ["--classes", tmp_path / "classes.txt"]
    evaluate(folder, *flags)
    assert_metrics(*dawnwatch.results(folder), reference(logits, marks), tolerance=1e-4)
    if kind == "a column for each class":
        assert (
            "multi-label data"
            in run("trainer", "--data_dir", data.parent, "--model_dir", tmp_path / "own", status=1).stderr
        )
