"""Scans, transparency and OpenCV's resize give the trainer's own pixels, or are refused."""

import io

import cv2
import numpy as np
import pytest
import torchvision
from conftest import predict, run, top5, worst_difference
from PIL import Image
from tiny_resnet import EXACT, PLAIN, SIDE, STATED, noise, resnet, save, tensor

RANDOM = np.random.default_rng(0)
# Values on both sides of 255.
SCAN = RANDOM.integers(0, 400, (SIDE, SIDE))
COLOUR = RANDOM.integers(0, 65536, (SIDE, SIDE, 4), np.uint16)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def by_opencv(values, extension):
    return cv2.imencode(extension, values)[1].tobytes()


def translucent(mode):
    image = noise(1).convert(mode)
    image.putalpha(Image.fromarray(np.where(SCAN > 200, 0, SCAN).astype(np.uint8)))
    return image


DEEP = {
    "grey.png": saved(Image.fromarray(SCAN.astype(np.uint16)), "PNG"),
    "grey with a transparent value.png": saved(Image.fromarray(SCAN.astype(np.uint16)), "PNG", transparency=7),
    "colour.png": by_opencv(COLOUR[..., :3], ".png"),
    "alpha.png": by_opencv(COLOUR, ".png"),
    "grey.tif": saved(Image.fromarray(SCAN.astype(np.uint16)), "TIFF"),
    "big-endian.tif": saved(Image.fromarray(SCAN.astype(">u2")), "TIFF"),
    "turned.tif": saved(Image.fromarray(SCAN.astype(np.uint16)), "TIFF", tiffinfo={274: 6}),
    "signed.tif": by_opencv((SCAN - 50).astype(np.int16), ".tif"),
    "32-bit.tif": saved(Image.fromarray((SCAN - 50).astype(np.int32)), "TIFF"),
    "float.tif": saved(Image.fromarray((SCAN * 0.97 - 50).astype(np.float32)), "TIFF"),
    "colour.tif": by_opencv(COLOUR[..., :3], ".tif"),
    "grey.pgm": by_opencv(SCAN.astype(np.uint16), ".pgm"),
    "12-bit.pgm": b"P5 32 32 4095 " + (SCAN // 16).astype(">u2").tobytes(),
    "colour.ppm": by_opencv(COLOUR[..., :3], ".ppm"),
}
SHALLOW = {
    "alpha.png": saved(translucent("RGB"), "PNG"),
    "grey and alpha.png": saved(translucent("L"), "PNG"),
    "alpha.tif": saved(translucent("RGB"), "TIFF"),
    "alpha.webp": saved(translucent("RGB"), "WEBP", lossless=True, exact=True),
    "alpha.bmp": saved(translucent("RGB"), "BMP"),
    "palette.png": saved(noise(2).quantize(8), "PNG", transparency=3),
    "palette gif.png": saved(noise(2).quantize(8), "GIF", transparency=3),
    "cmyk.tif": saved(Image.merge("CMYK", translucent("RGB").split()), "TIFF"),
    "turned.tif": saved(noise(3), "TIFF", tiffinfo={274: 6}),
}


def write(folder, **classes):
    for name, files in classes.items():
        (folder / "val" / name).mkdir(parents=True)
        for file, content in files.items():
            (folder / "val" / name / file).write_bytes(content)
    return folder / "val"


def test_a_known_loader_gives_what_pillow_converts(tmp_path):
    validation = write(tmp_path, deep=DEEP, shallow=SHALLOW)
    inputs = tensor(image for image, _ in torchvision.datasets.ImageFolder(validation))
    network = resnet(inputs, 2)
    rows = predict(tmp_path, save(network, tmp_path, "torchvision"), "--data_dir", validation, *STATED, PLAIN)
    pairs = zip(rows, network(inputs).numpy(), strict=True)
    differences = {row["image"]: np.abs(top5(row)[1] - logits[top5(row)[0]]).max() for row, logits in pairs}
    assert {name: difference for name, difference in differences.items() if difference > EXACT} == {}


@pytest.mark.parametrize("name", ["grey.png", "colour.png", "float.tif", "12-bit.pgm"])
def test_an_unknown_loaders_scans_are_refused_and_not_skipped(tmp_path, name):
    validation = write(tmp_path, deep={name: DEEP[name]}, shallow={name: SHALLOW["alpha.png"]})
    checkpoint = save(resnet(tensor(map(noise, range(4))), 2), tmp_path)
    flags = ["--checkpoint", checkpoint, "--data_dir", validation, "--skip_bad_images", *STATED, PLAIN]
    finished = run("evaluator", *flags, status=1)
    assert f"{name}: it has more than 8 bits a channel" in finished.stderr and not finished.stdout


@pytest.mark.parametrize(("crop", "resized"), [("squash", SIDE), ("0.8", 40)])
def test_opencvs_resize(tmp_path, crop, resized):
    shapes = [(64, 64), (80, 80), (64, 96), (32, 32), (20, 31), (1, 1), (150, 141), (47, 80), (375, 500)]
    images = [noise(seed, shape) for seed, shape in enumerate(shapes)]
    files = {f"{index}.png": saved(image, "PNG") for index, image in enumerate(images)}
    validation = write(tmp_path, a=files, b={})

    def prepared(image):
        sides = (SIDE, SIDE) if crop == "squash" else [resized * side // min(image.size) for side in image.size]
        left, top = (round((side - SIDE) / 2) for side in sides)
        return cv2.resize(np.asarray(image), sides)[top : top + SIDE, left : left + SIDE]

    inputs = tensor(map(prepared, images))
    network = resnet(inputs, 2)
    flags = [*STATED, PLAIN, f"--crop_pct={crop}", "--interpolation=opencv_linear"]
    rows = predict(tmp_path, save(network, tmp_path), "--data_dir", validation, *flags)
    assert worst_difference(rows, network(inputs)) < EXACT
