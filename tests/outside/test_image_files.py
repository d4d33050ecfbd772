"""Every kind of image file scores as the pixels that Pillow reads from it."""

import io
import subprocess

import numpy as np
import pytest
from conftest import run, shared, table, top5
from measuring import binary
from PIL import Image, ImageOps


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return lambda image: saved(image, "JPEG", quality=95, subsampling=0, exif=exif)


def ycck(image):
    """Pillow writes no YCCK, so its CMYK encoder is given YCCK planes and the Adobe marker is changed to say so."""
    planes = [*ImageOps.invert(image).convert("YCbCr").split(), Image.new("L", image.size, 255)]
    file = bytearray(saved(Image.merge("CMYK", [ImageOps.invert(plane) for plane in planes]), "JPEG", quality=95))
    file[file.index(b"Adobe") + 11] = 2
    return bytes(file)


def translucent(image):
    image.putalpha(100)
    return saved(image, "PNG")


KINDS = {
    "progressive": lambda image: saved(image, "JPEG", quality=95, progressive=True),
    "grey": lambda image: saved(image.convert("L"), "JPEG"),
    "cmyk": lambda image: saved(image.convert("CMYK"), "JPEG", quality=95),
    "ycck": ycck,
    "alpha": translucent,
    "palette": lambda image: saved(image.convert("P"), "PNG"),
    "16-bit": lambda image: saved(Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257), "PNG"),
    "webp": lambda image: saved(image, "WEBP", quality=95),
    "bmp": lambda image: saved(image, "BMP"),
    "gif": lambda image: saved(image, "GIF"),
    "tiff": lambda image: saved(image, "TIFF", compression="tiff_lzw"),
    "one-bit tiff": lambda image: saved(image.convert("1"), "TIFF"),
    "cmyk tiff": lambda image: saved(image.convert("CMYK"), "TIFF"),
    "ppm": lambda image: saved(image, "PPM"),
    "ico": lambda image: saved(image, "ICO", sizes=[(32, 32)], bitmap_format="bmp"),
    "qoi": lambda image: saved(image, "QOI"),
    "mpo": lambda image: saved(image, "MPO", quality=95, subsampling=0, save_all=True, append_images=[image]),
    **{f"exif-{orientation}": turned(orientation) for orientation in (3, 5, 6, 8)},
}


def as_pillow_reads(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    # Pillow's own conversion would clip 16 bits instead of scaling them.
    return (
        Image.fromarray((np.asarray(image) // 257).astype(np.uint8)) if image.mode == "I;16" else image.convert("RGB")
    )


@pytest.fixture(scope="module")
def logits(tmp_path_factory):
    """By file name, from a network that has learnt a little of colour and direction."""
    folder, sample = tmp_path_factory.mktemp("kinds"), shared("imagenet-sample/val")
    photos = [Image.open(path).convert("RGB").resize((32, 32)) for path in sorted(sample.glob("*/*"))[:40]]
    for index, photo in enumerate(photos):
        (folder / f"data/train/{index % 4}").mkdir(parents=True, exist_ok=True)
        photo.save(folder / f"data/train/{index % 4}/{index}.png")
    validation = folder / "data/val/0"
    validation.mkdir(parents=True)
    for kind, save in KINDS.items():
        file = save(photos[1].copy())
        (validation / f"{kind}.JPEG").write_bytes(file)
        as_pillow_reads(file).save(validation / f"{kind}.png")
    flags = [
        "--train_steps=40",
        "--image_size=32",
        "--train_batch_size=20",
        "--save_checkpoints_steps=40",
        "--save_predictions",
    ]
    run("trainer", "--mode=train_and_eval", "--data_dir", folder / "data", "--model_dir", folder / "run", *flags)
    rows = {row["image"].removeprefix("0/"): top5(row) for row in table(folder / "run/eval/predictions-40.tsv")}
    return {name: values[np.argsort(classes)] for name, (classes, values) in rows.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_decoded_as_pillow_decodes_it(logits, kind):
    def distance(first, second):
        return np.abs(logits[first] - logits[second]).max()

    # Decoders round differently, which matters far less than losing the colour or the rotation.
    a_real_mistake = min(distance("bmp.png", "grey.png"), distance("bmp.png", "exif-6.png"))
    assert distance(f"{kind}.JPEG", f"{kind}.png") < a_real_mistake / 10


OTHER_KINDS = {
    "palette tiff": lambda image: saved(image.convert("P"), "TIFF"),
    "grey and alpha tiff": lambda image: saved(image.convert("LA"), "TIFF"),
    "float tiff": lambda image: saved(image.convert("F"), "TIFF"),
    "32-bit tiff": lambda image: saved(image.convert("I"), "TIFF"),
    "lab tiff": lambda image: saved(image.convert("LAB"), "TIFF"),
    "ycbcr tiff": lambda image: saved(image.convert("YCbCr"), "TIFF"),
    "jpeg in tiff": lambda image: saved(image, "TIFF", compression="jpeg"),
    "fax tiff": lambda image: saved(image.convert("1"), "TIFF", compression="group3"),
    "png in ico": lambda image: saved(image, "ICO", sizes=[(32, 32)]),
    **{kind: lambda image, kind=kind: saved(image, kind) for kind in ("JPEG2000", "AVIF", "TGA", "PCX", "DDS", "SGI")},
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_what_else_pillow_writes_is_read_or_told_how_to_be_converted(tmp_path, photos, kind):
    for index, path in enumerate(sorted(photos.glob("val/*/*"))):
        (tmp_path / f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        file = OTHER_KINDS[kind](Image.open(path).resize((32, 32)))
        Image.open(io.BytesIO(file)).load()
        (tmp_path / f"data/{index % 2}/{index}.tif").write_bytes(file)
    flags = [
        "--data_dir",
        tmp_path / "data",
        "--model_dir",
        tmp_path / "run",
        "--train_steps=1",
        "--train_batch_size=2",
    ]
    finished = subprocess.run([binary("trainer"), "--device=cpu", *flags], capture_output=True, text=True)
    if finished.returncode != 0:
        assert ".tif: " in finished.stderr and "convert it to JPEG or PNG" in finished.stderr, finished.stderr
        assert "damaged" not in finished.stderr
