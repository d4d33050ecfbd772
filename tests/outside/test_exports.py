"""Exports in ONNX Runtime, LiteRT and timm."""

import os

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
from ai_edge_litert.interpreter import Interpreter
from conftest import predict, run, top5, worst_difference
from PIL import Image
from safetensors.torch import save_file
from test_pytorch_parity import IMAGENET, batch, photographs, standardised
from torch_side import inputs, lively
from torchvision import datasets, transforms


def export(path, *flags):
    run("evaluator", "--mode=export", "--output", path, *flags)
    return path


def in_onnx_runtime(path, images):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path).run(["logits"], {"images": images.numpy()})[0]


def in_litert(path, images, at_once=4):
    interpreter = Interpreter(str(path), num_threads=2)
    (source,), (target,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(source["index"], [at_once, *source["shape"][1:]], strict=True)
    interpreter.allocate_tensors()
    logits = []
    for part in images.permute(0, 2, 3, 1).split(at_once):
        interpreter.set_tensor(source["index"], part.contiguous().numpy())
        interpreter.invoke()
        logits.append(interpreter.get_tensor(target["index"]))
    return np.concatenate(logits)


@pytest.mark.parametrize(
    ("recipe", "normalise"),
    [("small", standardised), ("cifar10-fast", IMAGENET), ("cifar10-94", IMAGENET)],
    ids=["resnet20", "resnet9", "convnet8"],
)
def test_our_networks_give_our_logits_at_any_size(tmp_path, recipe, normalise):
    flags = ["--recipe", recipe, "--image_size=24", "--train_steps=8", "--train_batch_size=8", "--batch_norm_decay=0.2"]
    data, model_dir = photographs(tmp_path / "24", 24), tmp_path / "run"
    run("trainer", "--mode=train_and_eval", "--data_dir", data, "--model_dir", model_dir, *flags)
    # `SAME` pads an odd size differently.
    for size, folder in [(24, data), (21, photographs(tmp_path / "21", 21))]:
        images, _ = batch(folder, transforms.ToTensor(), normalise)
        plainly = ["--data_dir", folder, "--image_size", size, "--tta=none"]
        ours = predict(tmp_path, model_dir / "model.ckpt-8.safetensors", *plainly)
        free = model_dir / "export/final/model.onnx"
        lite = export(tmp_path / "model.tflite", "--model_dir", model_dir, "--step=8", "--image_size", size)
        assert worst_difference(ours, in_onnx_runtime(free, images)) < 1e-3
        assert worst_difference(ours, in_litert(lite, images)) < 1e-3
        assert in_onnx_runtime(free, images).std(0).min() > 0.01, "the network should tell images apart"
        for path in (free, lite):
            rows = predict(tmp_path, path, *plainly)
            assert worst_difference(rows, in_litert(lite, images)) < 1e-3


def test_a_gelu_runs_as_int8(tmp_path):
    flags = [
        "--recipe=cifar10-94",
        "--image_size=24",
        "--train_steps=8",
        "--train_batch_size=8",
        "--batch_norm_decay=0.2",
    ]
    data = photographs(tmp_path / "data", 24)
    run("trainer", "--data_dir", data, "--model_dir", tmp_path / "run", *flags)
    images, _ = batch(data, transforms.ToTensor(), IMAGENET)
    exact = in_litert(export(tmp_path / "f32.tflite", "--model_dir", tmp_path / "run"), images)
    small = in_litert(export(tmp_path / "int8.tflite", "--model_dir", tmp_path / "run", "--quantize=int8"), images)
    assert np.abs(small - exact).max() < 0.1 * np.ptp(exact)


@pytest.mark.parametrize("name", ["resnet18", "resnext"])
def test_pytorchs_networks_give_pytorchs_logits(tmp_path, photos, name):
    images, models = inputs(photos), torchvision.models
    grouped = {"groups": 4, "width_per_group": 8, "num_classes": 4}
    network = (
        models.resnet18(num_classes=4)
        if name == "resnet18"
        else models.ResNet(models.resnet.Bottleneck, [1] * 4, **grouped)
    )
    expected = lively(network, images)(images).numpy()
    save_file(network.state_dict(), tmp_path / "theirs.safetensors")
    source = ["--checkpoint", tmp_path / "theirs.safetensors", "--image_size=64"]
    assert np.abs(in_onnx_runtime(export(tmp_path / "m.onnx", *source), images) - expected).max() < 1e-3
    assert np.abs(in_litert(export(tmp_path / "m.tflite", *source), images) - expected).max() < 1e-3
    small = in_litert(export(tmp_path / "int8.tflite", *source, "--quantize=int8", "--data_dir", photos), images)
    assert np.abs(small - expected).max() < 0.1 * np.ptp(expected)


def test_timm_loads_an_exported_resnet18_with_its_preprocessing(tmp_path):
    data = photographs(tmp_path / "data", 96)
    flags = ["--image_size=64", "--train_steps=6", "--train_batch_size=8", "--batch_norm_decay=0.2"]
    run("trainer", "--mode=train_and_eval", "--data_dir", data, "--model_dir", tmp_path / "run", *flags)
    network = timm.create_model(f"local-dir:{tmp_path}/run/export/final", pretrained=True).eval().requires_grad_(False)
    assert network.pretrained_cfg["label_names"] == [f"class{number}" for number in range(4)]
    images, _ = batch(data, timm.data.create_transform(**timm.data.resolve_data_config(network.pretrained_cfg)))
    assert worst_difference(predict(tmp_path, tmp_path / "run/export/final"), network(images)) < 1e-3


def test_an_int8_resnet20_loses_under_a_point(tmp_path, cifar):
    flags = ["--phases=0:16,1.6:32", "--train_epochs=2", "--lr_schedule=linear:0.2", "--save_checkpoints_steps=9999"]
    run("trainer", "--data_dir", cifar, "--model_dir", tmp_path, *flags)
    small = export(tmp_path / "int8.tflite", "--model_dir", tmp_path, "--quantize=int8")
    files = datasets.ImageFolder(cifar / "test").samples
    images = torch.stack([standardised(transforms.functional.to_tensor(Image.open(path))) for path, _ in files])
    labels, theirs = np.array([label for _, label in files]), in_litert(small, images, 50).argmax(1)
    exact, ours = (
        np.array([top5(row)[0][0] for row in predict(tmp_path, path)])
        for path in (tmp_path / "model.ckpt-780.safetensors", small)
    )
    f32, in_theirs, in_ours = (100 * (found == labels).mean() for found in (exact, theirs, ours))
    print(
        f"f32 {f32:.2f}; int8 {in_theirs:.2f} in LiteRT, {in_ours:.2f} here, agreeing on {(ours == theirs).mean():.2%}"
    )
    assert f32 > 50
    assert f32 - in_theirs < 1
    assert abs(in_ours - in_theirs) < 0.3
