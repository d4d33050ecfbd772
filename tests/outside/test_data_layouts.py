"""Tables and shards as pandas, WebDataset and Hugging Face's datasets write them, against the same class folders."""

import random
import shutil
import subprocess
from pathlib import Path

import datasets
import pandas
import pytest
import webdataset
from conftest import predict, run, shared, table
from data_layouts import LAYOUTS, as_dataset, labelled_files, write_parquet, write_webdataset
from measuring import binary
from safetensors.numpy import load_file

TRAINING = [
    "--train_steps=6",
    "--image_size=32",
    "--train_batch_size=12",
    "--model=resnet20",
    "--save_checkpoints_steps=6",
]
CLASSES = ["Bee", "ant", "golden retriever", "öl"]


def write_metadata(part, folder):
    """Hugging Face's own loader has to read it too."""
    (folder / part.name).mkdir(parents=True)
    for path, _, _ in labelled_files(part):
        shutil.copy(path, folder / part.name)
    rows = [{"file_name": path.name, "text": "a,\nb", "label": name} for path, name, _ in labelled_files(part)]
    pandas.DataFrame(rows).to_csv(folder / part.name / "metadata.csv", index=False)
    read = datasets.load_dataset("imagefolder", data_dir=folder / part.name, cache_dir=folder.parent / "cache")
    assert sorted(read["train"]["label"]) == sorted(row["label"] for row in rows)


def write_json_labels(part, folder):
    (folder / part.name).mkdir(parents=True)
    with webdataset.TarWriter(str(folder / part.name / "0.tar")) as shard:
        for path, name, _ in labelled_files(part):
            shard.write({"__key__": f"a/{path.stem}", "jpeg": path.read_bytes(), "json": {"label": name}, "txt": "-"})


WRITERS = LAYOUTS | {
    "metadata": write_metadata,
    "gzip": lambda part, folder: write_webdataset(part, folder, "tar.gz"),
    "json": write_json_labels,
    "parquet in folders": lambda part, folder: as_dataset(part).to_parquet(folder / f"default/{part.name}/0.parquet"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folders")
    for index, path in enumerate(sorted(shared("imagenet-sample/val").glob("*/*"))[:60]):
        place = folder / ("train" if index < 36 else "validation") / CLASSES[index % 4]
        place.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, place)
    return folder


def train(data, model_dir):
    flags = ["--mode=train_and_eval", "--save_predictions", "--recipe=photos", *TRAINING]
    run("trainer", "--data_dir", data, "--model_dir", model_dir, *flags)
    return model_dir


@pytest.fixture(scope="module")
def reference(folders, tmp_path_factory):
    return train(folders, tmp_path_factory.mktemp("run"))


def by_image(rows):
    return {Path(row.pop("image")).stem: row for row in rows}


def expected(reference):
    rows = by_image(table(reference / "eval/predictions-6.tsv"))
    assert len({row["top5_logits"] for row in rows.values()}) == 24
    return rows


@pytest.mark.parametrize("layout", WRITERS)
def test_a_layout_gives_the_class_folders_weights_and_predictions(tmp_path, folders, reference, layout):
    for part in folders.iterdir():
        WRITERS[layout](part, tmp_path / "data")
    checkpoint = reference / "model.ckpt-6.safetensors"
    assert by_image(predict(tmp_path, checkpoint, "--data_dir", tmp_path / "data")) == expected(reference)
    model_dir = train(tmp_path / "data", tmp_path / "run")
    assert by_image(table(model_dir / "eval/predictions-6.tsv")) == expected(reference)
    ours, theirs = load_file(model_dir / checkpoint.name), load_file(checkpoint)
    assert all((ours[name] == theirs[name]).all() for name in theirs)


def test_parquet_labels_follow_their_names(tmp_path, folders, reference):
    reordered = {name: number for number, name in enumerate(reversed(CLASSES))}
    data = as_dataset(folders / "validation").align_labels_with_mapping(reordered, "label")
    data.rename_columns({"image": "img", "label": "kind"}).to_parquet(tmp_path / "data/test.parquet")
    rows = predict(tmp_path, reference / "model.ckpt-6.safetensors", "--data_dir", tmp_path / "data")
    assert by_image(rows) == expected(reference)


def refusal(reference, data):
    return run("evaluator", "--checkpoint", reference / "model.ckpt-6.safetensors", "--data_dir", data, status=1).stderr


def test_shards_that_cannot_be_scored_say_why(tmp_path, folders, reference):
    validation = as_dataset(folders / "validation")
    write_parquet(folders / "train", tmp_path / "hidden")
    validation.map(lambda _: {"label": -1}).to_parquet(tmp_path / "hidden/data/test-00000-of-00001.parquet")
    assert "test-00000-of-00001.parquet have no labels" in refusal(reference, tmp_path / "hidden")

    (tmp_path / "brotli").mkdir()
    validation.to_pandas().to_parquet(tmp_path / "brotli/val.parquet", compression="brotli")
    assert 'compression="zstd"' in refusal(reference, tmp_path / "brotli")

    for layout, shard in [("webdataset", "*-0001.tar"), ("parquet", "data/*-00001-*")]:
        LAYOUTS[layout](folders / "validation", tmp_path / layout)
        (path,) = (tmp_path / layout).glob(shard)
        for length in (path.stat().st_size // 2, 0):
            path.write_bytes(path.read_bytes()[:length])
            assert f"{path}: it is damaged or cut short" in refusal(reference, tmp_path / layout)


def test_damage_to_a_parquet_footer_never_panics(tmp_path, folders, reference):
    path = tmp_path / "data/val.parquet"
    as_dataset(folders / "validation").select(range(4)).to_parquet(path)
    whole = path.read_bytes()
    chance = random.Random(1)
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[chance.choice([chance.randrange(60), -chance.randrange(1, 2500)])] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        command = [
            binary("evaluator"),
            "--checkpoint",
            reference / "model.ckpt-6.safetensors",
            "--data_dir",
            path.parent,
        ]
        finished = subprocess.run(command, capture_output=True, text=True)
        assert finished.returncode in (0, 1) and "panicked" not in finished.stderr, finished.stderr
