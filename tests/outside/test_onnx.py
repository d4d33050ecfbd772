"""Networks that are no ResNet, exported from PyTorch, against ONNX Runtime."""

import os

import pytest
import torch
import torchvision
from conftest import predict, run, table, worst_difference
from torch_side import CROP, MOMENTS, inputs, lively


def onnx_runtime(path, images):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": images})[0]


@pytest.fixture(scope="module")
def mobilenet(photos):
    return lively(torchvision.models.mobilenet_v3_small(num_classes=4), inputs(photos))


def test_dynamic_sizes_follow_the_phases(tmp_path, photos, mobilenet):
    free = torch.export.Dim.DYNAMIC
    first = tmp_path / "model.ckpt-1.onnx"
    torch.onnx.export(
        mobilenet, (inputs(photos),), first, input_names=["x"], dynamic_shapes=({0: free, 2: free, 3: free},)
    )
    os.link(first, tmp_path / "model.ckpt-2.onnx")
    flags = ["--steps_per_epoch=1", "--phases=0:64,1:96", "--once", "--save_predictions", *CROP, *MOMENTS]
    run("evaluator", "--model_dir", tmp_path, "--data_dir", photos, *flags)
    for step, size in ((1, 64), (2, 96)):
        expected = onnx_runtime(first, inputs(photos, size).numpy())
        difference = worst_difference(table(tmp_path / f"eval/predictions-{step}.tsv"), expected)
        print(f"MobileNetV3 at {size}: largest logit difference {difference:.1e}")
        assert difference < 1e-3 and expected.std(0).max() > 0.01


def test_a_fixed_input_sets_the_size_or_is_refused(tmp_path, photos, mobilenet):
    path = tmp_path / "model.ckpt-1.onnx"
    torch.onnx.export(mobilenet, (inputs(photos)[:3],), path, input_names=["x"], external_data=False)
    rows = predict(tmp_path, path, "--data_dir", photos, *CROP, *MOMENTS)
    assert worst_difference(rows, mobilenet(inputs(photos))) < 1e-3
    flags = ["--model_dir", tmp_path, "--data_dir", photos, "--steps_per_epoch=1", "--once", "--settle_secs=0"]
    log = run("evaluator", *flags, "--phases=0:96", status=1).stderr
    assert "fixed at 64×64 pixels, but it is to be scored at 96" in log
    path.write_bytes(path.read_bytes()[:100_000])
    assert "cut short" in run("evaluator", *flags, status=3).stderr
