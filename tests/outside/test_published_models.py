"""Pretrained models from the Hugging Face Hub, against their own libraries' predictions."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import advised_flags, predict, run, shared, table, top5, withheld, worst_difference
from huggingface_hub import hf_hub_download
from PIL import Image


def downloaded(model, name):
    try:
        return Path(hf_hub_download(model, name))
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


def assert_agreement(rows, expected):
    """`expected` has the top class and its logit for each image."""
    ours = [(top5(row)[0][0], top5(row)[1][0]) for row in rows]
    agreement = np.mean([a[0] == b[0] for a, b in zip(ours, expected, strict=True)])
    difference = np.mean([abs(a[1] - b[1]) for a, b in zip(ours, expected, strict=True)])
    print(f"top-1 agreement {agreement:.1%}, mean top-logit difference {difference:.4f}")
    assert agreement >= 0.99 and difference < 0.05


@pytest.mark.parametrize(("model", "sizes"), [("resnet18.a1_in1k", [128, 224, 288]), ("resnet50.a1_in1k", [224])])
def test_timm(tmp_path, sample, model, sizes):
    shutil.copy(downloaded(f"timm/{model}", "config.json"), tmp_path)
    for step in range(1, len(sizes) + 1):
        shutil.copy(downloaded(f"timm/{model}", "model.safetensors"), tmp_path / f"model.ckpt-{step}.safetensors")
    phases = ",".join(f"{epoch}:{size}" for epoch, size in enumerate(sizes))
    run(
        "evaluator",
        "--model_dir",
        tmp_path,
        *sample,
        "--steps_per_epoch=1",
        "--phases",
        phases,
        "--once",
        "--save_predictions",
    )
    for step, size in enumerate(sizes, 1):
        theirs = [
            row for row in table(shared(f"imagenet-sample/expected/timm-{model}.tsv")) if row["size"] == str(size)
        ]
        rows = table(tmp_path / f"eval/predictions-{step}.tsv")
        assert [(row["image"], row["label"]) for row in rows] == [(row["image"], row["label"]) for row in theirs]
        assert_agreement(rows, [(top5(row)[0][0], top5(row)[1][0]) for row in theirs])


# The ViT takes minutes on all 200.
VIT_PHOTOGRAPHS = int(os.environ.get("DAWNWATCH_TEST_VIT_PHOTOGRAPHS", "20"))


@pytest.mark.parametrize(
    ("name", "count"), [("microsoft/resnet-50", 200), ("google/vit-base-patch16-224", VIT_PHOTOGRAPHS)]
)
def test_transformers(tmp_path, sample, monkeypatch, name, count):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    downloaded(name, "config.json")
    monkeypatch.setenv("DAWNWATCH_CACHE", str(tmp_path))
    rows = predict(tmp_path, f"hf:{name}", *sample, "--eval_batch_size=10", f"--eval_steps={count // 10}")
    assert len(rows) == count
    processor, model = AutoImageProcessor.from_pretrained(name), AutoModelForImageClassification.from_pretrained(name)
    images = [Image.open(shared("imagenet-sample/val") / row["image"]).convert("RGB") for row in rows]
    with torch.inference_mode():
        logits = torch.cat([model(**processor(image, return_tensors="pt")).logits for image in images])
    assert_agreement(rows, list(zip(logits.argmax(1).tolist(), logits.amax(1).tolist(), strict=True)))


def test_a_vision_transformer_in_onnx_gives_onnx_runtimes_logits(tmp_path, photos):
    from test_onnx import onnx_runtime
    from transformers import AutoModelForImageClassification

    name = "google/vit-base-patch16-224"
    shutil.copy(downloaded(name, "preprocessor_config.json"), tmp_path)
    model = AutoModelForImageClassification.from_pretrained(name).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    (tmp_path / "classes.txt").write_text("\n".join(map(str, range(1000))))
    # This file names no type of processor, and there is no config.json to tell it.
    rows, log = withheld(tmp_path, tmp_path, "--data_dir", photos, "--classes", tmp_path / "classes.txt")
    assert " ".join(advised_flags(log)) == "--crop_pct squash --interpolation bilinear --mean 0.5 --std 0.5"
    images = [Image.open(photos / "val" / row["image"]) for row in rows]
    # Width first, as in PyTorch; from version 13 on, Pillow may take the height first.
    bilinear = Image.Resampling.BILINEAR
    images = [image.resize((224, image.height), bilinear).resize((224, 224), bilinear) for image in images]
    inputs = (np.stack(images).astype(np.float32).transpose(0, 3, 1, 2) / 255 - 0.5) / 0.5
    difference = worst_difference(rows, [onnx_runtime(tmp_path / "model.onnx", one[None])[0] for one in inputs])
    print(f"ViT: largest logit difference {difference:.1e}")
    assert difference < 1e-3
