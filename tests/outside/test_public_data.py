"""Training on published data sets, in each of their formats."""

import functools
import gzip
import http.server
import json
import threading

import numpy as np
from conftest import run, table
from PIL import Image


def test_cifar_binary_files_score_as_the_same_images_in_folders(tmp_path, cifar):
    names = sorted(path.name for path in (cifar / "test").iterdir())
    files = [
        (label, path) for label, name in enumerate(names) for path in sorted((cifar / "test" / name).iterdir())[:30]
    ]
    binary, records = tmp_path / "binary/cifar-10-batches-bin", b""
    binary.mkdir(parents=True)
    for label, path in files:
        image = Image.open(path).convert("RGB")
        records += bytes([label]) + np.asarray(image).transpose(2, 0, 1).tobytes()
        (tmp_path / "folders" / names[label]).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "folders" / names[label] / f"{path.stem}.png")
    for name in ["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]:
        (binary / f"{name}.bin").write_bytes(records)
    (binary / "batches.meta.txt").write_text("\n".join(names) + "\n\n")

    model_dir = tmp_path / "run"
    run("trainer", "--mode=train_and_eval", "--data_dir", binary.parent, "--model_dir", model_dir, "--train_steps=9")
    run("evaluator", "--model_dir", model_dir, "--data_dir", tmp_path / "folders", "--eval_name=folders")
    first, second = (json.loads((model_dir / name / "scores/9.json").read_text()) for name in ("eval", "eval_folders"))
    assert (first["images"], first["loss"], first["per_class"]) == (300, second["loss"], second["per_class"])


def test_fashion_mnist_is_downloaded_once_and_learnt(tmp_path, fashion_mnist, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=fashion_mnist)
    monkeypatch.setenv("DAWNWATCH_CACHE", str(tmp_path / "cache"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--dataset=fashion-mnist", f"--dataset_mirror=http://127.0.0.1:{server.server_port}"]
        log = run(
            "trainer", "--mode=train_and_eval", "--model_dir", tmp_path / "run", "--train_epochs=0.6", *flags
        ).stderr
        server.shutdown()
    assert log.count("downloading") == 4
    assert float(table(tmp_path / "run/results.tsv")[-1]["top1Accuracy"]) > 78

    for path in fashion_mnist.glob("t10k*"):
        (tmp_path / "plain").mkdir(exist_ok=True)
        (tmp_path / "plain" / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    again = run("evaluator", "--model_dir", tmp_path / "run", "--data_dir", tmp_path / "plain")
    assert again.stdout == (tmp_path / "run/results.tsv").read_text()
