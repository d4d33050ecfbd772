"""Writes a data set of class folders again in other layouts, with the tools that people use for them."""

import shutil
from collections.abc import Callable
from pathlib import Path

import datasets
import pandas
import webdataset

SHARDS = 3


def labelled_files(part: Path) -> list[tuple[Path, str, int]]:
    """Each image with its class's name and number, in an order that mixes the classes."""
    classes = sorted(folder.name for folder in part.iterdir())
    files = sorted(part.glob("*/*"), key=lambda path: path.name[::-1])
    return [(path, path.parent.name, classes.index(path.parent.name)) for path in files]


def write_table(part: Path, folder: Path) -> None:
    """As on Kaggle: `train/` and `train.csv`, whose ids have no extension."""
    (folder / part.name).mkdir(parents=True)
    files = labelled_files(part)
    for path, _, _ in files:
        shutil.copy(path, folder / part.name, follow_symlinks=False)
    rows = [{"id": path.stem, "breed": name} for path, name, _ in files]
    pandas.DataFrame(rows).to_csv(folder / f"{part.name}.csv")


def write_webdataset(part: Path, folder: Path, extension: str = "tar") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files = labelled_files(part)
    pattern = str(folder / f"photos-{part.name}-%04d.{extension}")
    with webdataset.ShardWriter(pattern, maxcount=-(-len(files) // SHARDS), verbose=0) as shards:
        for path, _, number in files:
            shards.write({"__key__": path.stem, path.suffix[1:].lower(): path.read_bytes(), "cls": number})


def as_dataset(part: Path) -> datasets.Dataset:
    files = labelled_files(part)
    label = datasets.ClassLabel(names=sorted({name for _, name, _ in files}))
    columns = {
        "image": [{"bytes": path.read_bytes(), "path": path.name} for path, _, _ in files],
        "label": [number for _, _, number in files],
    }
    return datasets.Dataset.from_dict(columns, datasets.Features({"image": datasets.Image(), "label": label}))


def write_parquet(part: Path, folder: Path) -> None:
    """With the names and the row groups of `push_to_hub`."""
    whole = as_dataset(part)
    for index in range(SHARDS):
        shard = whole.shard(SHARDS, index)
        shard.to_parquet(folder / f"data/{part.name}-{index:05d}-of-{SHARDS:05d}.parquet", batch_size=100)


LAYOUTS: dict[str, Callable[[Path, Path], None]] = {
    "table": write_table,
    "webdataset": write_webdataset,
    "parquet": write_parquet,
}
