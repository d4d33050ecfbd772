"""Networks that Python builds, on our engine and on PyTorch's, against PyTorch."""

import argparse
import copy
import json
import shutil
import subprocess
import time
from pathlib import Path

import own_networks
import pytest
import timm
import torch
import torchvision
import transformers
from conftest import predict, run, table, worst_difference
from measuring import binary
from safetensors.torch import save_model
from torch_side import AS_INPUTS, CROP, MOMENTS, NORMALIZE, inputs, lively, prepared, transformed
from torchvision import transforms

NO_PYTHON = "--python=/no/python"


def named(name):
    return f"--network={own_networks.__file__}:{name}"


@pytest.fixture(scope="module")
def images(photos):
    return inputs(photos)


@pytest.fixture(scope="module")
def own(images):
    network = lively(own_networks.Own(), images)
    network.gain.uniform_(0.5, 2)
    return network


def evaluate(folder, photos, *flags, status=0):
    common = ["--data_dir", photos, "--once", "--save_predictions", "--settle_secs=0", *CROP, *MOMENTS]
    sizes = [] if any("--phases" in str(flag) for flag in flags) else ["--image_size=64"]
    return run("evaluator", "--model_dir", folder, *common, *sizes, *flags, status=status).stderr


def assert_scored(folder, step, expected, engine, name="eval"):
    assert expected.std(0).max() > 0.02, "the network should tell images apart"
    assert worst_difference(table(folder / f"{name}/predictions-{step}.tsv"), expected) < 1e-3
    assert json.loads((folder / f"{name}/scores/{step}.json").read_text())["engine"] == engine


def test_a_network_is_described_once_and_then_needs_no_python(tmp_path, photos, images, own):
    average = copy.deepcopy(own)
    average.head.bias += 1
    torch.save({"model": torch.nn.DataParallel(own).state_dict(), "ema": average.state_dict()}, tmp_path / "epoch_1.pt")
    # This keeps one name of the tied weights.
    save_model(own, tmp_path / "epoch_2.safetensors")
    log = evaluate(tmp_path, photos, named("Own"), "--phases=0:64,1:96")
    assert log.count("described own_networks.py:Own") == 2
    assert_scored(tmp_path, 1, own(images), "kernels")
    assert_scored(tmp_path, 2, own(inputs(photos, 96)), "kernels")
    assert sum(path.stat().st_size for path in (tmp_path / "eval.network").iterdir()) < 20_000

    half = copy.deepcopy(own).half()
    torch.save(torch.compile(half).state_dict(), tmp_path / "epoch_3.pt")
    evaluate(tmp_path, photos, NO_PYTHON, "--phases=0:64,1:96")
    assert_scored(tmp_path, 3, half.float()(inputs(photos, 96)), "kernels")
    rows = predict(tmp_path, tmp_path / "epoch_1.pt", "--data_dir", photos, *AS_INPUTS, "--weights=ema", NO_PYTHON)
    assert worst_difference(rows, average(images)) < 1e-3
    assert "not described at 32 pixels" in evaluate(tmp_path, photos, "--phases=0:32", "--eval_name=small", status=1)

    for epoch, (change, cause) in enumerate(
        [
            (lambda tensors: tensors.pop("head.bias"), "the tensor head.bias is missing"),
            (lambda tensors: tensors.update(extra=torch.ones(2)), "the tensor extra is not part of the network"),
            (
                lambda tensors: tensors.update(gain=torch.ones(12)),
                "gain has shape [12] where the network needs [12, 1, 1]",
            ),
            (lambda tensors: tensors.update(order=torch.arange(12)), "order holds other whole numbers"),
            (lambda tensors: tensors.update(stage=torch.tensor(1)), "stage holds other whole numbers"),
        ],
        4,
    ):
        tensors = own.state_dict()
        change(tensors)
        torch.save(tensors, tmp_path / f"epoch_{epoch}.pt")
        assert cause in evaluate(tmp_path, photos, NO_PYTHON, "--phases=0:64,1:96", status=3)


def test_a_librarys_network_gets_its_classes_from_the_checkpoint(tmp_path, photos, images):
    network = lively(torchvision.models.shufflenet_v2_x0_5(num_classes=4), images)
    save_model(network, tmp_path / "epoch_2.safetensors")
    assert "--network" in evaluate(tmp_path, photos, status=1)
    (tmp_path / "epoch_1.safetensors").write_bytes((tmp_path / "epoch_2.safetensors").read_bytes()[:-1])
    assert "1 corrupt" in evaluate(tmp_path, photos, "--network=torchvision:shufflenet_v2_x0_5", status=3)
    assert_scored(tmp_path, 2, network(images), "kernels")


def test_a_look_alike_of_a_resnet_is_built_as_its_configuration_says(tmp_path, photos):
    images = inputs(photos, 64, 0.875, "bicubic")
    network = lively(timm.create_model("resnetblur18", num_classes=4, global_pool="max"), images)
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    rows = predict(tmp_path, tmp_path, "--data_dir", photos, "--image_size=64")
    assert worst_difference(rows, network(images)) < 1e-3


def test_a_run_that_names_its_network_is_not_given_an_earlier_flags(tmp_path, photos, images, own):
    """GoogLeNet also shows that a fine-tuned one scales its input again, as torchvision builds it."""
    torch.save(own.state_dict(), tmp_path / "epoch_1.pt")
    evaluate(tmp_path, photos, named("Own"))
    network = torchvision.models.googlenet(num_classes=4, transform_input=True, aux_logits=False, init_weights=False)
    network = lively(network, images)
    args = argparse.Namespace(
        model="googlenet", weights="DEFAULT", val_resize_size=73, val_crop_size=64, interpolation="bilinear"
    )
    torch.save({"model": network.state_dict(), "epoch": 0, "args": args}, tmp_path / "model_0.pth")
    rows = predict(tmp_path, tmp_path / "model_0.pth", "--data_dir", photos)
    assert worst_difference(rows, network(images)) < 1e-3


def test_a_resize_to_a_square_is_given_as_a_squash(tmp_path, photos, own):
    squashed = transformed(photos, transforms.Resize((64, 64)), transforms.ToTensor(), NORMALIZE)
    torch.save(own.state_dict(), tmp_path / "model.pt")
    rows = predict(tmp_path, tmp_path / "model.pt", "--data_dir", photos, named("Own"), *AS_INPUTS, "--crop_pct=squash")
    assert worst_difference(rows, own(squashed)) < 1e-3


def test_a_transformer_of_one_channel_gets_grey_images(tmp_path, photos):
    grey = prepared(photos, transforms.ToTensor(), transforms.Grayscale())
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=64, num_channels=1, num_labels=4, initializer_range=0.2)
    network = lively(transformers.ViTForImageClassification(config), grey)
    network.save_pretrained(tmp_path)
    flags = ["--image_size=64", "--crop_pct=0.875", "--interpolation=bilinear", "--mean=0", "--std=1"]
    expected = network(grey).logits
    assert expected.std(0).max() > 0.1, "the network should tell images apart"
    assert worst_difference(predict(tmp_path, tmp_path, "--data_dir", photos, *flags), expected) < 5e-3


@pytest.mark.parametrize(("name", "engine"), [("ReadsAWeight", "kernels"), ("SortsInPython", "pytorch")])
def test_a_graph_with_a_traced_constant_is_never_used(tmp_path, photos, images, own, name, engine):
    network = getattr(own_networks, name)().eval().requires_grad_(False)
    network.load_state_dict(own.state_dict())
    torch.save(network.state_dict(), tmp_path / "epoch_1.pt")
    log = evaluate(tmp_path, photos, named(name))
    assert_scored(tmp_path, 1, network(images), engine)
    assert ("PyTorch will score" in log and "looks at values" in log) == (engine == "pytorch")


def test_pytorch_goes_on_in_smaller_batches_when_it_is_out_of_memory(tmp_path, photos, images, own):
    for epoch in (1, 2):
        torch.save(own.state_dict(), tmp_path / f"epoch_{epoch}.pt")
    flags = [named("Hungry"), "--engine=pytorch"]
    assert "PyTorch has no GPU cuda:63" in evaluate(tmp_path, photos, *flags, "--device=cuda:63", status=1)
    log = evaluate(tmp_path, photos, *flags)
    assert log.count("out of memory") == 2 and "batches of 2" in log
    assert_scored(tmp_path, 2, own(images), "pytorch")


def test_a_changed_network_is_scored_again_and_never_scrambled(tmp_path, photos, images, own):
    torch.save(own.state_dict(), tmp_path / "epoch_1.pt")
    shutil.copy(own_networks.__file__, tmp_path)
    source = "from own_networks import Own\n"
    (tmp_path / "build.py").write_text(source)
    flags = [f"--network={tmp_path}/build.py:Own", "--engine=pytorch"]
    evaluate(tmp_path, photos, *flags)

    (tmp_path / "build.py").write_text(source + "Own.forward = lambda self, x: -self.head(self.features(x))\n")
    assert "add --rescore" in evaluate(tmp_path, photos, *flags)
    evaluate(tmp_path, photos, *flags, "--rescore")
    assert_scored(tmp_path, 1, -own(images), "pytorch")

    imported = tmp_path / "own_networks.py"
    head = "        self.head = nn.Linear(12, classes)\n"
    imported.write_text(
        imported.read_text().replace(head, "").replace("        self.stem =", head + "        self.stem =")
    )
    torch.save(own.state_dict(), tmp_path / "epoch_2.pt")
    evaluate(tmp_path, photos, *flags)
    assert_scored(tmp_path, 2, -own(images), "pytorch")


def test_a_librarys_network_is_described_once_for_all_runs_until_the_library_changes(
    tmp_path, photos, images, monkeypatch
):
    shutil.copytree(Path(timm.__file__).parent, tmp_path / "clone/timm")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "clone"))
    network = lively(timm.create_model("test_convnext", num_classes=4), images)

    def is_described(name):
        (tmp_path / name).mkdir()
        torch.save(network.state_dict(), tmp_path / name / "epoch_1.pt")
        log = evaluate(tmp_path / name, photos, "--network=timm:test_convnext")
        assert ("building timm" in log) == ("described timm" in log)
        return "described timm" in log

    assert is_described("first") and not is_described("second")
    assert_scored(tmp_path / "second", 1, network(images), "kernels")
    evaluate(tmp_path / "second", photos, "--network=timm:test_convnext", "--eval_name=again", NO_PYTHON)

    with (tmp_path / "clone/timm/models/convnext.py").open("a") as file:
        file.write("ConvNeXt.forward = lambda self, x: -self.forward_head(self.forward_features(x))\n")
    assert is_described("third")
    assert_scored(tmp_path / "third", 1, -network(images), "kernels")


def test_scoring_again_on_other_data_needs_no_python(tmp_path, photos, images, own):
    (tmp_path / "run").mkdir()
    torch.save(own.state_dict(), tmp_path / "run/epoch_1.pt")
    evaluate(tmp_path / "run", photos, named("Own"))
    fewer = shutil.copytree(photos, tmp_path / "fewer")
    max(fewer.glob("val/*/*")).unlink()
    assert "kept" in evaluate(tmp_path / "run", fewer, named("Own"), "--rescore", NO_PYTHON)
    assert_scored(tmp_path / "run", 1, own(images[:-1]), "kernels")
    assert "described own_networks.py:Own" in evaluate(tmp_path / "run", fewer, named("Own"), "--rescore")


def unreliable_run(folder, own, monkeypatch, mishap):
    for epoch in (1, 2):
        torch.save(own.state_dict(), folder / f"epoch_{epoch}.pt")
    (folder / "mishap").write_text(mishap)
    monkeypatch.setenv("MISHAP", str(folder / "mishap"))
    return [named("Unreliable"), "--engine=pytorch"]


@pytest.mark.parametrize(("mishap", "words"), [("die", "Python has ended"), ("hang", "Python gave no answer")])
def test_python_is_started_again(tmp_path, photos, images, own, monkeypatch, mishap, words):
    flags = unreliable_run(tmp_path, own, monkeypatch, mishap)
    log = evaluate(tmp_path, photos, *flags, "--eval_command_timeout=5")
    assert words in log and log.count("PyTorch scores") == 2
    for step in (1, 2):
        assert_scored(tmp_path, step, own(images), "pytorch")


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_python_does_not_outlive_a_killed_evaluator(tmp_path, photos, own, monkeypatch):
    flags = unreliable_run(tmp_path, own, monkeypatch, "hang")
    evaluator = subprocess.Popen(
        [binary("dawnwatch"), "eval", tmp_path, "--data_dir", photos, "--image_size=64", *flags]
    )
    try:
        wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    finally:
        evaluator.kill()
        evaluator.wait()
    command_line = Path(f"/proc/{(tmp_path / 'pid').read_text()}/cmdline")
    wait_until(lambda: not command_line.exists() or not command_line.read_bytes())


def test_code_that_a_checkpoint_names_is_never_run(tmp_path, photos, own, monkeypatch):
    save_model(own, tmp_path / "model.safetensors")
    for name in ("modeling_own.py", "transformers.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    for config in [
        {"model_type": "vit", "auto_map": {"AutoConfig": "modeling_own.Config"}},
        {"model_type": "timm_wrapper", "architecture": f"local-dir:{tmp_path}"},
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert "is never run" in run("evaluator", "--checkpoint", tmp_path, "--data_dir", photos, status=1).stderr
    assert not (tmp_path / "ran").exists()


def test_a_network_that_cannot_be_built_names_the_cause(tmp_path, photos, own):
    torch.save(own.state_dict(), tmp_path / "epoch_1.pt")
    shutil.copy(own_networks.__file__, tmp_path)
    (tmp_path / "needy.py").write_text("import not_installed")
    for flags, cause in [
        ([f"--network={tmp_path}/own_networks.py:broken"], "KeyError: 'network' (line"),
        ([named("absent")], "no function or class called absent"),
        ([f"--network={tmp_path}/needy.py:build"], "has no module `not_installed`; give --python"),
        (["--network=gone.py:build"], "cannot read gone.py; check --network"),
        ([named("Own"), NO_PYTHON], "/no/python does not start"),
        (["--network=torchvision:googlenet"], "whether it has transform_input"),
        (["--engine=pytorch"], "nothing names the network"),
    ]:
        assert cause in evaluate(tmp_path, photos, *flags, status=1)
    assert not (tmp_path / "eval.network").exists()
