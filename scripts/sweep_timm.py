"""Scores the smallest network of each timm family with `--network`, and compares the logits with PyTorch's.

Each has random weights. It must agree within 1e-3, on our kernels or else on another engine with the reason given.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import timm
import torch
from measuring import binary
from PIL import Image
from safetensors.torch import save_model

NETWORKS = """
    beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny coatnet_pico_rw_224 convit_tiny convmixer_768_32 convnext_atto
    crossvit_tiny_240 cspresnet50 davit_tiny deit_tiny_distilled_patch16_224 densenet121 dla46x_c dpn48b
    edgenext_xx_small efficientformer_l1 efficientformerv2_s0 efficientnet_lite0 efficientvit_b0 efficientvit_m0
    eva02_tiny_patch14_224 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny ghostnet_050 hardcorenas_a hgnetv2_b0
    hiera_tiny_224 hrnet_w18_small inception_next_atto inception_v3 legacy_seresnet18 levit_128s mambaout_femto
    gmlp_ti16_224 mobilenetv3_small_050 mobileone_s0 mobilevit_xxs nf_regnet_b0 pit_ti_224 poolformer_s12 pvt_v2_b0
    regnetx_002 repghostnet_050 repvit_m0_9 res2net50_26w_4s resnest14d resnet10t resnetblur18 resnetv2_18 rexnet_100
    selecsls42 skresnet18 starnet_s050 swin_tiny_patch4_window7_224 tiny_vit_5m_224 twins_svt_small vgg11_bn
    visformer_tiny vit_tiny_patch16_224 ese_vovnet19b_slim_dw xception41 xcit_nano_12_p16_224
"""
CLASSES = 5
TOLERANCE = 1e-3
# What the log says before the reason for each other engine.
FALLBACKS = {"pytorch": "because it cannot be described: ", "rten": "rten will score this network, because of "}


def write_images(folder: Path, size: int) -> torch.Tensor:
    """Smooth pictures that differ from each other, as the network's input."""
    random = np.random.default_rng(0)
    images = []
    for label in range(CLASSES):
        image = Image.fromarray(random.integers(0, 256, (2 + 3 * label,) * 2 + (3,), np.uint8)).resize((size, size))
        (folder / str(label)).mkdir(parents=True)
        image.save(folder / f"{label}/image.png")
        images.append(np.asarray(image))
    return (torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25


def enliven(network: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    """New networks have zeros that hide whole branches, and statistics that fit nothing. Returns the logits."""
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.abs().max() < 1e-3:
                parameter.normal_(0, 0.1)
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.BatchNorm1d):
                layer.momentum = 1
        network.train()(torch.cat([images, images.flip(3), -images]))
        logits: torch.Tensor = network.eval()(images)
    return logits


def check(name: str, folder: Path) -> tuple[str, str]:
    """The engine, or FAILED, and a remark."""
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=CLASSES)
    size = network.pretrained_cfg["input_size"][-1]
    expected = enliven(network, write_images(folder / "val", size)).numpy()
    save_model(network, str(folder / "model.safetensors"))
    flags = f"--image_size={size} --crop_pct=1 --mean=0.5 --std=0.25 --save_predictions --data_dir=val".split()
    command = [str(binary("dawnwatch")), "eval", "--checkpoint=model.safetensors", f"--network=timm:{name}", *flags]
    environment = os.environ | {"DAWNWATCH_CACHE": str(folder)}
    done = subprocess.run(
        [*command, "--python", sys.executable], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode != 0:
        return "FAILED", done.stderr.splitlines()[-1]
    with open(folder / "predictions.tsv", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    worst = 0.0
    for row, logits in zip(rows, expected, strict=True):
        ours = np.array(row["top5_logits"].split(","), np.float64)
        worst = max(worst, np.abs(ours - logits[[int(label) for label in row["top5"].split(",")]]).max())
    spread = expected.std(0).max()
    remark = f"{worst:.0e}, where images differ by {spread:.0e}"
    if not worst < min(TOLERANCE, spread / 20):
        return "FAILED", remark
    for engine, words in FALLBACKS.items():
        if words in done.stderr:
            return engine, f"{remark}; {done.stderr.partition(words)[2].splitlines()[0]}"
    return "kernels", remark


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS.split())
    engines: Counter[str] = Counter()
    for name in parser.parse_args().networks:
        with tempfile.TemporaryDirectory() as folder:
            engine, remark = check(name, Path(folder))
        engines[engine] += 1
        print(f"{name:34}{engine:9}{remark}", flush=True)
    print(", ".join(f"{count} {engine}" for engine, count in engines.items()))
    sys.exit(1 if engines["FAILED"] else 0)


if __name__ == "__main__":
    main()
