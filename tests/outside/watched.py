"""Starting a script under `dawnwatch run`, and comparing its rows with what it printed."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from conftest import run, table, top5
from safetensors.numpy import load_file

SCRIPTS = Path(__file__).parent / "plain_scripts"
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "YOLO_OFFLINE": "True",
}


def environment(**more):
    """The scripts' Python has no dawnwatch."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | QUIET | more


def script(name, *arguments):
    return [sys.executable, SCRIPTS / f"{name}.py", *arguments]


def start(folder, *words, variables=(), **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen(["dawnwatch", "run", *words], cwd=folder, env=environment(**dict(variables)), **pipes)


def watch(folder, *words, status=0, **options):
    """Returns what was printed, and the log."""
    process = start(folder, *words, **options)
    output, log = process.communicate()
    assert process.returncode == status, log
    return output, log


def printed(output):
    """By table: each epoch's top-1. A resumed script may repeat an epoch."""
    tables = defaultdict(dict)
    for name, epoch, top1 in re.findall(r"^validated \[(\w*)\] (\S+) (\S+)$", output, re.MULTILINE):
        tables[name][float(epoch)] = float(top1)
    tables.pop("none", None)
    return tables


def sections(text):
    """By the name in the line that begins each."""
    parts = re.split(r"^begins (\w+)\n", text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def rows(folder, name=""):
    found = table(folder / f"results{name and '_'}{name}.tsv")
    return [(float(row["epoch"]), float(row["top1Accuracy"])) for row in found]


def assert_rows(folder, tables):
    """To the table's two decimals, which is less than one image."""
    assert tables, "the script has printed no validation"
    assert {path.stem[len("results_") :] for path in folder.glob("results*.tsv") if ".kept" not in path.name} == set(
        tables
    )
    for name, expected in tables.items():
        assert np.array(rows(folder, name)) == pytest.approx(np.array(list(expected.items())), abs=0.00501), name


def assert_scored_alike(folder, *flags, tolerance=1e-3):
    """Scores the weights on their snapshots. Each prediction is the trainer's, or is within `tolerance` of a tie."""
    name = "again" + "".join(filter(str.isalpha, "".join(flags)))
    log = run("evaluator", "--model_dir", folder, f"--eval_name={name}", "--save_predictions", "--once", *flags).stderr
    files = list(folder.glob("model.ckpt-*.pt.logits"))
    assert files
    for path in files:
        own = load_file(path)
        found = table(folder / f"eval_{name}" / f"predictions-{re.findall(r'[0-9]+', path.name)[0]}.tsv")
        assert [int(row["label"]) for row in found] == own["labels"].tolist()
        for row, logits in zip(found, own["logits"], strict=True):
            assert logits.max() - logits[top5(row)[0][0]] <= tolerance * max(1, np.abs(logits).max())
    return log
