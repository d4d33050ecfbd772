"""Networks that a trainer changes as it builds them: adapters, wrappers, timm's options and fake quantisation."""

import argparse
import copy
import json
import shutil
import subprocess

import numpy as np
import peft
import pytest
import timm
import torch
import torchvision
import transformers
from conftest import predict, run, table, worst_difference
from dawnwatch._worker import building
from safetensors.torch import load_file, save_file
from torch.ao import quantization
from torch_side import inputs, lively, transformed

FLAGS = ["--image_size=64", "--crop_pct=0.875", "--interpolation=bilinear"]
FLAGS += ["--mean=0.485,0.456,0.406", "--std=0.229,0.224,0.225"]
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64}
SMALL = {"channels": (8, 8, 16, 16)}


@pytest.fixture(scope="module")
def images(photos):
    return inputs(photos)


def assert_near(rows, expected, tolerance=1e-3):
    assert expected.std(0).max() > 10 * tolerance, "the network should tell images apart"
    assert worst_difference(rows, expected.detach()) < tolerance


def by_worker(recipe, images, *files):
    """The logits of the network that the worker builds, with each tensor from the first of `files` that has it."""
    shapes = {name: list(tensor.shape) for name, tensor in files[0].items()}
    network = building.BUILDERS[recipe["kind"]](recipe, shapes, "cpu", 1)
    found = (next(file[name] for file in files for name in slot.names if name in file) for slot in network.slots)
    network.load(np.concatenate([tensor.numpy().ravel() for tensor in found]))
    return torch.from_numpy(network.run(images.permute(0, 2, 3, 1).numpy()))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """With no head and with a pooler, like the ViTs that were trained on ImageNet-21k."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("base")
    transformers.ViTModel(transformers.ViTConfig(**VIT, initializer_range=0.2)).save_pretrained(folder)
    return folder


def with_adapter(base, kind=peft.LoraConfig, **options):
    model = transformers.AutoModelForImageClassification.from_pretrained(base, num_labels=4)
    options = {"target_modules": ["q_proj", "v_proj", "projection"], "modules_to_save": ["classifier"]} | options
    return peft.get_peft_model(model, kind(**options))


def test_the_trainers_lora_run(tmp_path, photos, images, base, monkeypatch):
    shutil.copytree(base, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    model = with_adapter("base", r=2, lora_alpha=6, use_rslora=True, alpha_pattern={"v_proj": 3}, bias="all")
    data = [{"pixel_values": image, "labels": index // 2} for index, image in enumerate(images)]
    options = {"per_device_train_batch_size": 4, "learning_rate": 0.02, "label_names": ["labels"], "report_to": "none"}
    args = transformers.TrainingArguments("run", num_train_epochs=2, save_strategy="epoch", use_cpu=True, **options)
    trainer = transformers.Trainer(model, args, train_dataset=data)
    trainer.train()
    expected = torch.from_numpy(trainer.predict(data).predictions)
    monkeypatch.chdir(photos)
    folder = tmp_path / "run"
    flags = ["--model_dir", folder, "--data_dir", photos, *FLAGS, "--once", "--settle_secs=0", "--save_predictions"]
    assert "2 checkpoints scored" in run("evaluator", *flags).stderr
    assert_near(table(folder / "eval/predictions-4.tsv"), expected)
    assert json.loads((folder / "eval/scores/4.json").read_text())["engine"] == "kernels"

    # The same base model by its name on the hub, in the cache as transformers leaves it.
    cached = tmp_path / "hub/models--someone--vit"
    shutil.move(tmp_path / "base", cached / "snapshots/abc")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    monkeypatch.setenv("HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    checkpoint = folder / "checkpoint-4"
    log = run("evaluator", "--checkpoint", checkpoint, "--data_dir", photos, *FLAGS, status=1).stderr
    assert "cannot find the base model" in log and "there is no model in base" in log
    for path in folder.glob("checkpoint-*/adapter_config.json"):
        path.write_text(path.read_text().replace('"base"', '"someone/vit"'))
    (folder / "eval/predictions-4.tsv").unlink()
    (folder / "eval/scores/4.json").unlink()
    run("evaluator", *flags, "--python=/no/python")
    assert_near(table(folder / "eval/predictions-4.tsv"), expected)

    tensors = load_file(checkpoint / "adapter_model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if "classifier" not in name}, tmp_path / "headless")
    shutil.move(tmp_path / "headless", checkpoint / "adapter_model.safetensors")
    (folder / "eval/scores/4.json").unlink()
    assert "in `modules_to_save`" in run("evaluator", *flags, status=3).stderr


def adapted_recipe(base, folder):
    config, adapter = (json.loads(path.read_text()) for path in (base / "config.json", folder / "adapter_config.json"))
    return {"kind": "adapted", "config": config, "adapter": adapter}


ADAPTERS = {
    "DoRA": {"use_dora": True, "rank_pattern": {"q_proj": 3}},
    "LoRA with a bias": {"lora_bias": True, "target_modules": "all-linear"},
    "LoHa": {"kind": peft.LoHaConfig},
    "LoKr": {"kind": peft.LoKrConfig},
    "IA3": {"kind": peft.IA3Config, "target_modules": ["v_proj", "fc2"], "feedforward_modules": ["fc2"]},
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_other_adapters(tmp_path, images, base, name):
    model = with_adapter(base, **ADAPTERS[name]).eval()
    with torch.no_grad():
        for tensor in (tensor for tensor in model.parameters() if tensor.requires_grad):
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(tmp_path)
    files = load_file(tmp_path / "adapter_model.safetensors"), load_file(base / "model.safetensors")
    assert torch.allclose(by_worker(adapted_recipe(base, tmp_path), images, *files), model(images).logits, atol=1e-4)


def test_an_adapter_that_changes_its_base_model_is_refused(tmp_path, images, base):
    with_adapter(base, init_lora_weights="pissa", target_modules=["q_proj"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="pissa changes the base model"):
        by_worker(adapted_recipe(base, tmp_path), images, {})


def test_transformers_wrapper_of_timm(tmp_path, photos):
    """Its processor is in the configuration, and so are the names of the classes that it had before."""
    options = {"img_size": 64, "embed_dim": 16, "depth": 1, "num_heads": 2}
    keys = {"input_size": (3, 64, 64), "crop_pct": 0.8, "mean": (0.3, 0.4, 0.5)}
    published = timm.create_model("vit_tiny_patch16_224", num_classes=3, pretrained_cfg_overlay=keys, **options)
    names = {"label_names": ["a", "b", "c"]}
    timm.models.save_for_hf(published, tmp_path / "base", names, options, safe_serialization=True)
    config = tmp_path / "base/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_args": options}))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "base")
    images = transformed(photos, lambda image: processor(image).pixel_values[0])
    options = {"num_labels": 4, "ignore_mismatched_sizes": True}
    model = lively(transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base", **options), images)
    model.save_pretrained(tmp_path / "tuned")
    assert_near(predict(tmp_path, tmp_path / "tuned", "--data_dir", photos), model(images).logits)


def test_a_wrapper_of_timm_that_was_never_loaded_and_a_later_edit_of_timm(tmp_path, photos, images, monkeypatch):
    """It saves its tensors under the wrapper's names."""
    shutil.copytree(timm.__path__[0], tmp_path / "clone/timm")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "clone"))
    options = {"img_size": 64, "embed_dim": 16, "depth": 1, "num_heads": 2}
    config = transformers.TimmWrapperConfig(architecture="vit_tiny_patch16_224", model_args=options, num_labels=4)
    model = lively(transformers.AutoModelForImageClassification.from_config(config), images)
    model.save_pretrained(tmp_path / "model")
    assert_near(predict(tmp_path, tmp_path / "model", "--data_dir", photos, *FLAGS), model(images).logits)

    with (tmp_path / "clone/timm/models/vision_transformer.py").open("a") as file:
        file.write("was = VisionTransformer.forward_head\nVisionTransformer.forward_head = lambda *it: -was(*it)\n")
    model.save_pretrained(tmp_path / "model")
    assert_near(predict(tmp_path, tmp_path / "model", "--data_dir", photos, *FLAGS), -model(images).logits)


def test_a_configurations_whole_floats_stay_floats_for_transformers(tmp_path, photos, images):
    """Like many, DINOv2 has one by default, and refuses an integer there."""
    sizes = {key: value for key, value in VIT.items() if key != "intermediate_size"}
    config = transformers.Dinov2Config(num_labels=4, patch_size=16, **sizes)
    model = lively(transformers.AutoModelForImageClassification.from_config(config), images)
    model.save_pretrained(tmp_path / "model")
    assert '"layerscale_value": 1.0' in (tmp_path / "model/config.json").read_text()
    assert_near(predict(tmp_path, tmp_path / "model", "--data_dir", photos, *FLAGS), model(images).logits)

    export = ["export", "--checkpoint", tmp_path / "model", "--output", tmp_path / "export", *FLAGS]
    subprocess.run(["dawnwatch", *export], check=True)
    loaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "export")
    assert torch.allclose(loaded(images).logits, model(images).logits, atol=1e-4)


def timm_checkpoint(folder, network, model, **arguments):
    usual = {"img_size": 64, "crop_pct": 0.875, "interpolation": "bilinear"}
    args = argparse.Namespace(model=model, **usual | arguments)
    record = {"arch": model, "epoch": 0, "version": 2, "args": args, "state_dict": network.state_dict()}
    torch.save(record, folder / "checkpoint-0.pth.tar")
    return folder / "checkpoint-0.pth.tar"


def test_timms_options_reach_its_network(tmp_path, photos, images):
    """A later `train.py` also gives it `--img-size`."""
    name, sizes = "swinv2_tiny_window8_256", {"depths": (1,), "num_heads": (2,), "embed_dim": 8}
    options = sizes | {"pretrained_window_sizes": (3,)}
    network = lively(timm.create_model(name, num_classes=4, img_size=64, **options), images)
    for norm in (layer for layer in network.modules() if isinstance(layer, torch.nn.LayerNorm)):
        norm.weight.fill_(1)
    plain = timm.create_model(name, num_classes=4, img_size=64, **sizes).eval()
    plain.load_state_dict(network.state_dict())
    assert (plain(images) - network(images)).abs().max() > 0.01
    checkpoint = timm_checkpoint(tmp_path, network, name, model_kwargs=options)
    assert_near(predict(tmp_path, checkpoint, "--data_dir", photos), network(images))


def with_split_norms(name, images, **options):
    network = timm.layers.convert_splitbn_model(timm.create_model(name, num_classes=4, **options), 2)
    return lively(network, images)


def test_timms_split_batch_norms(tmp_path, photos, images):
    network = with_split_norms("resnet18", images, **SMALL)
    network.layer2 = torch.nn.DataParallel(network.layer2)
    checkpoint = timm_checkpoint(tmp_path, network, "resnet18", split_bn=True, model_kwargs=SMALL)
    assert_near(predict(tmp_path, checkpoint, "--data_dir", photos, "--python=/no/python"), network(images))
    other = with_split_norms("test_efficientnet", images)
    recipe = {"kind": "timm", "name": "test_efficientnet", "options": {}}
    assert torch.allclose(by_worker(recipe, images, other.state_dict()), other(images), atol=1e-4)


def test_torchvisions_quantisation_aware_training(tmp_path, photos, images):
    """As `train_quantization.py` does it. Its observers are on for the first epochs."""
    network = lively(torchvision.models.quantization.shufflenet_v2_x0_5(num_classes=4), images).train()
    plain = copy.deepcopy(network).eval()
    network.fuse_model(is_qat=True)
    network.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    quantization.prepare_qat(network, inplace=True).eval()(images)
    sizes = {"val_resize_size": 73, "val_crop_size": 64, "interpolation": "bilinear"}
    args = argparse.Namespace(model="shufflenet_v2_x0_5", qbackend="fbgemm", **sizes)
    for epoch in (0, 1):
        converted = quantization.convert(copy.deepcopy(network))
        record = {"model": network.state_dict(), "eval_model": converted.state_dict(), "epoch": epoch, "args": args}
        torch.save(record, tmp_path / f"model_{epoch}.pth")
        network.apply(quantization.disable_observer)
    assert (network(images) - plain(images)).abs().max() > 0.02
    flags = ["--data_dir", photos, "--once", "--settle_secs=0", "--save_predictions", "--engine=pytorch"]
    assert "its observers are on" in run("evaluator", "--model_dir", tmp_path, *flags, status=3).stderr
    assert not (tmp_path / "eval/predictions-1.tsv").exists()
    assert_near(table(tmp_path / "eval/predictions-2.tsv"), network(images))


def test_zero_points_follow_from_the_observed_ranges(images):
    """Only PyTorch's older fake quantiser reads the stored ones."""

    def build():
        layers = [quantization.QuantStub(), torch.nn.Conv2d(3, 4, 64), torch.nn.Flatten()]
        network = torch.nn.Sequential(*layers)
        network.qconfig = quantization.get_default_qat_qconfig("fbgemm", version=0)
        return quantization.prepare_qat(network)

    trained = build()
    trained(images + 1)
    tensors = trained.apply(quantization.disable_observer).state_dict()
    network = building.as_torch_network(build(), "cpu", 1)
    network.load(np.concatenate([tensors[slot.names[0]].numpy().ravel() for slot in network.slots]))
    assert np.allclose(network.run(images.permute(0, 2, 3, 1).numpy()), trained(images).detach(), atol=1e-5)
