"""Exports of networks that Python builds, in ONNX Runtime and in their own libraries."""

import json
import shutil

import numpy as np
import own_networks
import pytest
import timm
import torch
import transformers
from conftest import predict, run, table, worst_difference
from safetensors.torch import load_file
from test_changed_networks import FLAGS, VIT, timm_checkpoint, with_adapter
from test_described_networks import NO_PYTHON, named
from test_exports import export, in_onnx_runtime
from torch.optim.swa_utils import AveragedModel
from torch_side import inputs, lively


@pytest.fixture(scope="module")
def images(photos):
    return inputs(photos)


def score(folder, photos, *flags):
    run("evaluator", "--model_dir", folder, "--data_dir", photos, "--once", "--save_predictions", *flags)
    return json.loads(run("evaluator", "--mode=report", folder, "--format=json").stdout)[0]


def assert_as_row(folder, point, logits):
    assert np.std(np.asarray(logits), 0).max() > 0.02, "the network should tell images apart"
    assert worst_difference(table(folder / f"eval/predictions-{point['step']}.tsv"), logits) < 1e-3


def test_a_vit_of_timms(tmp_path, photos, images):
    options = {"embed_dim": 16, "depth": 2, "num_heads": 2}
    network = lively(timm.create_model("vit_tiny_patch16_224", num_classes=4, img_size=64, **options), images)
    folder = tmp_path / "run"
    folder.mkdir()
    checkpoint = timm_checkpoint(
        folder,
        network,
        "vit_tiny_patch16_224",
        model_kwargs=options,
        mean=[0.485, 0.456, 0.406],
        std=[0.229, 0.224, 0.225],
    )
    best = score(folder, photos)["best"]
    assert_as_row(
        folder, best, in_onnx_runtime(export(tmp_path / "asked.onnx", "--model_dir", folder, NO_PYTHON), images)
    )
    assert_as_row(folder, best, in_onnx_runtime(folder / "export/best/model.onnx", images))
    loaded = timm.create_model(f"local-dir:{folder}/export/best", pretrained=True).eval().requires_grad_(False)
    assert_as_row(folder, best, loaded(images))
    assert loaded.pretrained_cfg["input_size"] == (3, 64, 64) and loaded.pretrained_cfg["crop_pct"] == 0.875
    # Each carries its preprocessing.
    for path in (tmp_path / "asked.onnx", folder / "export/best"):
        assert worst_difference(predict(tmp_path, path, "--data_dir", photos), network(images)) < 1e-3
    assert (
        "only for plain ResNets"
        in run("evaluator", "--mode=export", "--model_dir", folder, "--format=tflite", status=1).stderr
    )

    shutil.copy(checkpoint, folder / "checkpoint-1.pth.tar")
    shutil.move(checkpoint, tmp_path / "elsewhere.pth.tar")
    assert_as_row(folder, best, in_onnx_runtime(export(tmp_path / "left.onnx", "--model_dir", folder), images))
    alone = export(tmp_path / "alone.onnx", "--checkpoint", tmp_path / "elsewhere.pth.tar")
    assert_as_row(folder, best, in_onnx_runtime(alone, images))


def test_a_custom_head_with_tied_weights_and_its_average(tmp_path, photos, images):
    networks = [lively(own_networks.Own(), images) for _ in range(3)]
    mean = AveragedModel(networks[0], use_buffers=True)
    for epoch, network in enumerate(networks, 1):
        network.gain.uniform_(0.5, epoch)
        network.stem[1].running_mean += 0.1 * epoch
        torch.save({"net": network.state_dict()}, tmp_path / f"epoch_{epoch}.pt")
        mean.update_parameters(network)
    report = score(tmp_path, photos, named("Own"), *FLAGS, "--average")
    ours = np.load(tmp_path / report["average"]["points"][2]["logits"])["logits"]
    assert np.abs(ours - mean.eval()(images).numpy()).max() < 1e-4

    second, folder = report["points"][1], tmp_path / "export/step-2"
    for kind in ("safetensors", "onnx"):
        run("evaluator", "--mode=export", "--model_dir", tmp_path, "--step=2", f"--format={kind}", NO_PYTHON)
    assert_as_row(tmp_path, second, in_onnx_runtime(folder / "model.onnx", images))
    state = load_file(folder / "model.safetensors")
    assert all(torch.equal(state.pop(name), tensor) for name, tensor in networks[1].state_dict().items()) and not state


def test_a_network_without_a_graph_is_exported_as_its_state_dict(tmp_path, photos, images):
    network = lively(own_networks.SortsInPython(), images)
    torch.save(network.state_dict(), tmp_path / "epoch_1.pt")
    score(tmp_path, photos, named("SortsInPython"), *FLAGS)
    network.load_state_dict(load_file(tmp_path / "export/best/model.safetensors"))
    assert not (tmp_path / "export/best/model.onnx").exists()


def test_a_lora_is_merged(tmp_path, photos, images):
    torch.manual_seed(0)
    transformers.ViTModel(transformers.ViTConfig(**VIT, initializer_range=0.2)).save_pretrained(tmp_path / "base")
    model = with_adapter(tmp_path / "base", r=2, lora_alpha=6, use_rslora=True).eval()
    with torch.no_grad():
        for tensor in (tensor for tensor in model.parameters() if tensor.requires_grad):
            tensor += 0.1 * torch.randn_like(tensor)
    folder = tmp_path / "run"
    model.save_pretrained(folder / "checkpoint-4")
    best = score(folder, photos, *FLAGS, "--steps_per_epoch=4")["best"]
    assert not (folder / "export").exists()
    assert_as_row(folder, best, in_onnx_runtime(export(tmp_path / "merged.onnx", "--model_dir", folder), images))
    assert b"lora" not in (tmp_path / "merged.onnx").read_bytes()
    loaded = transformers.AutoModelForImageClassification.from_pretrained(
        export(tmp_path / "merged", "--model_dir", folder)
    )
    assert_as_row(folder, best, loaded.eval()(images).logits.detach())
