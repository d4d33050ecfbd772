"""The Fashion-MNIST benchmarks, on the real data and with LiteRT."""

import json
import sys

import numpy as np
from conftest import run


def benchmark(output, *flags, status=0):
    run("trainer", "--mode=benchmark", "--output_dir", output, "--python", sys.executable, *flags, status=status)
    (path,) = output.glob("*/perfzero_summary.json")
    result = json.loads(path.read_text())["benchmark_result"]
    assert result["succeeded"] == (status == 0)
    return path.parent, {metric["name"]: metric["value"] for metric in result["metrics"]}


def test_the_accuracy_benchmark_passes_and_litert_agrees(tmp_path, fashion_mnist):
    data = ["--root_data_dir", fashion_mnist.parent, "--benchmark_methods"]
    folder, trained = benchmark(tmp_path / "trained", *data, "fashion_mnist_accuracy_cpu")
    print(trained)
    model = ["--checkpoint", folder / "model/export/final"]
    _, exported = benchmark(tmp_path / "f32", *data, "fashion_mnist_tflite_cpu", *model)
    assert abs(exported["accuracy_top_1"] - trained["accuracy_top_1"]) <= 0.0002
    folder, quantised = benchmark(tmp_path / "int8", *data, "fashion_mnist_tflite_int8_cpu", *model)
    assert abs(quantised["accuracy_top_1"] - trained["accuracy_top_1"]) < 0.01
    assert (folder / "model.tflite").stat().st_size < 500_000, "a byte for each of 273,000 weights"


def test_an_unreachable_bound_fails_after_training_and_exporting(tmp_path, photos):
    flags = ["--data_dir", photos / "val", "--val_split=0.5", "--model=resnet20", "--image_size=16", "--train_steps=2"]
    _, metrics = benchmark(tmp_path, "--execution_mode=tflite_accuracy", "--min_top_1=1", *flags, status=5)
    assert np.isclose(metrics["accuracy_top_1"], metrics["accuracy_top_1_before_export"])
