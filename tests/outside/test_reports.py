"""Reports against DAWNBench's own entries, and in the programs that people open them with."""

import json
import shutil
import subprocess
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
from conftest import run, shared, table
from PIL import Image
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

AWKWARD = ["=1+1", "007", "<img src=x onerror=alert(1)>", "a'b\"c&amp;"]
CLASSES = sorted(AWKWARD + [f"class {number} with a long name" for number in range(996)])
OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:%s:1.0}"


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def report(*flags, status=0):
    return run("evaluator", "--mode=report", *flags, status=status).stdout


@pytest.mark.parametrize("spelling", ["as submitted", "decimal comma in UTF-16", "titled CSV"])
def test_dawnbench_entries_give_their_published_times(tmp_path, spelling):
    entries = table(shared("dawnbench-expected.tsv"))
    assert len(entries) == 24
    for entry in entries:
        path = shared("dawnbench") / entry["file"]
        text = path.read_text(encoding="utf-8-sig")
        if spelling == "decimal comma in UTF-16":
            (path := tmp_path / "saved.csv").write_text(text.replace(".", ",").replace("\t", ";"), encoding="utf-16")
        elif spelling == "titled CSV":
            (path := tmp_path / "saved.csv").write_text("Our results,,\n,,\n" + text.replace("\t", ",").upper())
        (found,) = json.loads(report(path, "--target", f"{entry['metric'][:4]}={entry['target']}", "--format=json"))
        expected = int(entry["rows"]), float(entry["epoch"]), float(entry["hours"])
        assert (found["rows"], found["target"]["epoch"], found["target"]["hours"]) == expected, entry["file"]


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    """A resumed run of two phases with 1,000 classes, slices, and names that must stay text."""
    folder, random = tmp_path_factory.mktemp("wide"), np.random.default_rng(0)
    for name in CLASSES:
        for part in ("train", "val"):
            (folder / "data" / part / name).mkdir(parents=True)
            Image.fromarray(random.integers(0, 255, (12, 12, 3), np.uint8)).save(
                folder / "data" / part / name / "0.png"
            )
    rows = [f"{name}/0.png\t{AWKWARD[index % 3]}\n" for index, name in enumerate(CLASSES)]
    (folder / "slices.tsv").write_text("image\t<b>kind</b>\n" + "".join(rows))
    flags = ["--mode=train_and_eval", "--model_dir", folder / "=run<i>", "--data_dir", folder / "data", "--log_steps=2"]
    flags += ["--phases=0:8,1:12", "--train_batch_size=100", "--lr_schedule=1:1", "--slices", folder / "slices.tsv"]
    run("trainer", *flags, "--train_epochs=2")
    run("trainer", *flags, "--train_epochs=3", "--target=top1=90", status=5)
    return folder / "=run<i>"


def test_tensorboard_reads_both_processes_events(model_dir):
    trainer, evaluator = (EventAccumulator(str(folder)).Reload() for folder in (model_dir, model_dir / "eval"))
    lines = map(json.loads, (model_dir / "train/journal.jsonl").read_text().splitlines())
    progress = [line | {"current_epoch": line["step"] / 10} for line in lines if line["event"] == "progress"]
    for tag in ("loss", "learning_rate", "current_epoch"):
        assert [event.step for event in trainer.Scalars(tag)] == list(range(2, 31, 2))
        assert [event.value for event in trainer.Scalars(tag)] == pytest.approx([line[tag] for line in progress])
    for k in (1, 5):
        expected = [float(row[f"top{k}Accuracy"]) / 100 for row in table(model_dir / "results.tsv")]
        found = {event.step: event.value for event in evaluator.Scalars(f"top_{k}_accuracy")}
        assert found == pytest.approx(dict(zip((10, 20, 30), expected, strict=True)))


def opened_in_calc(path, folder, *flags):
    """Each sheet's rows as LibreOffice holds them, and the whole document."""
    profile = f"-env:UserInstallation={(folder / 'profile').as_uri()}"
    command = [program("soffice"), profile, "--headless", *flags, "--convert-to", "fods", "--outdir", folder, path]
    subprocess.run(command, check=True, capture_output=True, timeout=200)
    document, grid = ElementTree.parse(folder / f"{path.stem}.fods"), OFFICE % "table"

    def cells(row):
        for cell in row:
            assert f"{grid}formula" not in cell.attrib
            number, text = cell.get(OFFICE % "office" + "value"), "".join(cell.itertext()).strip()
            yield from [float(number) if number else text] * min(int(cell.get(f"{grid}number-columns-repeated", 1)), 9)

    sheets = document.find(f".//{OFFICE % 'office'}spreadsheet").findall(f"{grid}table")
    return {s.get(f"{grid}name"): [list(cells(row)) for row in s.findall(f"{grid}table-row")] for s in sheets}, document


def test_libreoffice_reads_the_table_and_the_workbook(model_dir, tmp_path):
    expected = [list(map(float, row.values())) for row in table(model_dir / "results.tsv")]
    plain, _ = opened_in_calc(model_dir / "results.tsv", tmp_path, "--infilter=Text - txt - csv (StarCalc):9,34,76")
    assert [row[:4] for row in plain["results"][1:4]] == expected

    sheets, document = opened_in_calc(model_dir / "results.xlsx", tmp_path)
    assert sheets["Results"][0][:6] == ["epoch", "hours", "top1Accuracy", "top5Accuracy", "imageSize", "loss"]
    for row, shown, step, size in zip(sheets["Results"][1:4], expected, (10, 20, 30), (8, 12, 12), strict=True):
        loss = json.loads((model_dir / f"eval/scores/{step}.json").read_text())["loss"]
        assert row[:7] == pytest.approx([*shown, size, loss, step], abs=1e-6)
        assert row[7] == model_dir.name
    assert [row[0] for row in sheets["Classes"][1:1001]] == CLASSES
    assert sorted(row[1] for row in sheets["Slices"][1:4]) == sorted(AWKWARD[:3])
    (series,) = document.iter(OFFICE % "chart" + "series")
    assert series.get(OFFICE % "chart" + "values-cell-range-address") == "Metrics.F2:Metrics.F4"
    assert sheets["Metrics"][0][5] == "top1"
    assert [row[5] for row in sheets["Metrics"][1:4]] == pytest.approx([row[2] for row in expected], abs=0.006)


def test_the_workbook_shows_and_charts_times_as_people_say_them(tmp_path):
    (tmp_path / "run.tsv").write_text("epoch\thours\ttop1Accuracy\n1\t0.214395\t50\n2\t2.05\t60\n")
    report(tmp_path / "run.tsv", "--output", tmp_path / "run.xlsx")
    _, document = opened_in_calc(tmp_path / "run.xlsx", tmp_path)
    assert {"12m 52s", "2h 03m"} <= {cell.text for cell in document.iter(OFFICE % "text" + "p")}
    (domain,) = document.iter(OFFICE % "chart" + "domain")
    assert domain.get(OFFICE % "table" + "cell-range-address") == "Results.I2:Results.I3"


def test_the_workbook_sums_up_seeds(tmp_path):
    runs = [tmp_path / name for name in "abc"]
    for seed, folder in enumerate(runs):
        flags = ["--train_steps=2", "--image_size=8", "--seed", seed, "--model_dir", folder]
        run("trainer", "--mode=train_and_eval", *flags)
    report(*runs, "--target=top5=1", "--output", tmp_path / "all.xlsx")
    sheets, _ = opened_in_calc(tmp_path / "all.xlsx", tmp_path)
    rows = [table(folder / "results.tsv")[0] for folder in runs]
    hours, top1 = (sorted(float(row[column]) for row in rows) for column in ("hours", "top1Accuracy"))
    spreads = [values[index] for values in (hours, top1) for index in (1, 0, 2)]
    assert sheets["Seeds"][1][:8] == pytest.approx([3, 3, *spreads], abs=1e-6)
    assert sheets["Seeds"][1][8] == "a, b, c"


def test_chromium_shows_the_page_alone_and_without_errors(model_dir, tmp_path):
    others = sorted(shared("dawnbench").glob("cifar10*"))
    report(model_dir, *others, "--target=top1=94", "--output", tmp_path / "all.html", status=5)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        for path, runs in [(model_dir / "report.html", 1), (tmp_path / "all.html", 1 + len(others))]:
            grounds = []
            for scheme, width in [("light", 1200), ("dark", 360)]:
                page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800}, offline=True)
                troubles, requests = [], []
                for event in ("console", "pageerror", "dialog", "requestfailed"):
                    page.on(event, lambda trouble, troubles=troubles: troubles.append(trouble))
                page.on("request", lambda request, requests=requests: requests.append(request.url))
                page.goto(path.as_uri())
                assert not troubles
                assert len([url for url in requests if not url.startswith("data:")]) == 1
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert page.locator("svg").first.locator("polyline").count() == runs
                assert page.locator("img").count() == 0
                assert set(CLASSES) <= set(page.locator("td.name").all_text_contents())
                assert page.locator("b, i").count() == 0
                grounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            assert grounds[0] != grounds[1]
        page.goto((model_dir / "report.html").as_uri())
        page.get_by_role("link").click()
        page.wait_for_url("**/mistakes.html")
        assert set(page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)")) == {12}
        assert page.locator("b, i").count() == 0 and not troubles
