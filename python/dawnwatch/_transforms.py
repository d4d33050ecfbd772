"""Reading a validation transform as plain data. The evaluator's `python_run.rs` gives that its meaning."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ._sizes import Size, SizeLike

FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
SUPPORTED = "Resize, CenterCrop, Grayscale, ToTensor (or ToImage and ToDtype) and Normalize, in that order"
# They change no value of an RGB image, or only make it grey, as the evaluator does for a network with one channel.
WITHOUT_EFFECT = {"RGB", "ToPureTensor", "Identity", "Grayscale"}
TO_BYTES = {"ToImage", "PILToTensor", "MaybePILToTensor"}
TO_FLOATS = {"ToTensor", "MaybeToTensor", "ConvertImageDtype", "ToDtype"}
# By the `longest` of timm's ResizeKeepRatio.
FITS = {0.0: "cover", 1.0: "inside"}
SIZE_KEYS = {"resize", "crop", "size", "crop_size"}
ROUNDING_OF_CROP_SHARE = 0.02
IMAGES_MEASURED = 16
SMALLEST_STD = 1e-4


def refusal(step: Any, cause: str = "") -> ValueError:
    name = getattr(step, "__name__", type(step).__name__)
    return ValueError(f"the evaluator cannot repeat the transform's {name}{cause}. It knows {SUPPORTED}")


def steps_of(transform: Any) -> Iterator[Any]:
    kind = type(transform).__name__
    if kind in ("Compose", "Sequential"):
        for step in getattr(transform, "transforms", transform):
            yield from steps_of(step)
    elif kind == "ImageClassification":
        # What torchvision's `weights.transforms()` gives.
        from torchvision import transforms

        yield transforms.Resize(transform.resize_size, transform.interpolation)
        yield transforms.CenterCrop(transform.crop_size * 2 if len(transform.crop_size) == 1 else transform.crop_size)
        yield transforms.ToTensor()
        yield transforms.Normalize(transform.mean, transform.std)
    else:
        yield transform


def read_filter(step: Any, is_tensor: bool) -> str:
    mode = step.interpolation
    interpolation = FILTERS.get(mode) if isinstance(mode, int) else getattr(mode, "value", mode)
    if interpolation not in FILTERS.values():
        raise refusal(step, f" with {mode}")
    if is_tensor and (not getattr(step, "antialias", True) or interpolation == "nearest"):
        raise refusal(step, " of a tensor without antialiasing")
    return str(interpolation)


def read_resize(step: Any, is_tensor: bool) -> dict[str, Any]:
    if step.max_size is not None:
        raise refusal(step, f" with a max_size of {step.max_size}")
    keeps_aspect = isinstance(step.size, int) or len(step.size) == 1
    interpolation = read_filter(step, is_tensor)
    return {"resize": Size.of(step.size).stored(), "keeps_aspect": keeps_aspect, "interpolation": interpolation}


def read_resize_keeping_ratio(step: Any, is_tensor: bool) -> dict[str, Any]:
    if step.longest not in FITS or step.random_scale_prob or step.random_aspect_prob:
        raise refusal(step, " that is random, or whose `longest` is neither 0 nor 1")
    interpolation = read_filter(step, is_tensor)
    return {"resize": Size.of(step.size).stored(), "fit": FITS[step.longest], "interpolation": interpolation}


def read_crop(step: Any, found: dict[str, Any], is_tensor: bool) -> dict[str, Any]:
    """`found` has the steps before it."""
    size, resized = Size.of(step.size), Size.of(found["resize"])
    if found.get("fit") != "inside" and size.height <= resized.height and size.width <= resized.width:
        return {"crop": size.stored()}
    fill = getattr(step, "fill", 0)
    if "mean" in found or (fill and is_tensor) or getattr(step, "padding_mode", "constant") != "constant":
        raise refusal(step, ", which may pad the image with something other than a colour")
    colour = list(fill) if isinstance(fill, tuple | list) else [fill]
    return {"crop": size.stored()} | ({"fill": [int(value) for value in (colour * 3)[:3]]} if fill else {})


def read_per_channel(step: Any, key: str) -> list[float]:
    """From a number, a sequence, an array or a tensor."""
    import torch

    values: list[float] = torch.as_tensor(getattr(step, key), dtype=torch.float64, device="cpu").flatten().tolist()
    if len(values) not in (1, 3):
        raise refusal(step, f" with a {key} of {len(values)} numbers")
    if not all((SMALLEST_STD if key == "std" else 0) <= value <= 1 for value in values):
        raise refusal(step, f" with the {key} {values}, which is not on the images' scale of 0 to 1")
    return values


def read_steps(transform: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    is_tensor = is_scaled = False
    for step in steps_of(transform):
        kind = type(step).__name__ if type(step).__module__.startswith(("torchvision.", "timm.", "torch.")) else ""
        if kind == "Resize" and not found:
            found = read_resize(step, is_tensor)
        elif kind == "ResizeKeepRatio" and not found:
            found = read_resize_keeping_ratio(step, is_tensor)
        elif kind in ("CenterCrop", "CenterCropOrPad") and "resize" in found and "crop" not in found:
            found |= read_crop(step, found, is_tensor)
        elif kind == "Normalize" and is_scaled and "mean" not in found:
            found |= {key: read_per_channel(step, key) for key in ("mean", "std")}
        elif kind in TO_FLOATS and getattr(step, "scale", True):
            is_tensor = is_scaled = True
        elif kind in TO_BYTES:
            is_tensor = True
        elif kind not in WITHOUT_EFFECT or getattr(step, "num_output_channels", 1) != 1:
            raise refusal(step)
    if not is_scaled:
        raise ValueError(f"the transform does not make floats from 0 to 1. The evaluator knows {SUPPORTED}")
    if "fit" in found and "crop" not in found:
        raise ValueError("the transform leaves images in different sizes; add a CenterCrop after its ResizeKeepRatio")
    return found


def sizes_of_images(val_dir: Path) -> list[Size]:
    """Those of a few image files. Shards and tables have none."""
    from PIL import Image

    extensions = Image.registered_extensions()
    paths = (path for path in val_dir.rglob("[!.]*") if path.suffix.lower() in extensions)
    sizes = []
    for path in islice(paths, IMAGES_MEASURED):
        with suppress(OSError), Image.open(path) as image:
            sizes.append(Size(image.height, image.width))
    return sizes


def size_after(steps: dict[str, Any], val_dir: Path) -> Size | None:
    """What the transform makes of the images. `None` if that depends on them, and none can be measured."""
    if "crop" in steps or steps.get("keeps_aspect") is False:
        return Size.of(steps.get("crop", steps["resize"]))
    sizes = sizes_of_images(val_dir)
    if shorter := steps.get("resize"):
        sizes = [Size.of([shorter * side // min(size) for side in size]) for size in sizes] or [Size.of(shorter)]
    other = next((size for size in sizes if size != sizes[0]), None)
    if other and any(size.height != size.width for size in sizes):
        raise ValueError(
            f"the transform leaves images in different sizes, such as {sizes[0]} and {other} pixels, and the "
            "evaluator scores at one; give it a Resize and then a CenterCrop"
        )
    return sizes[0] if sizes else None


def read(transform: Any, val_dir: Path, image_size: SizeLike | None) -> tuple[dict[str, Any], Size]:
    """What a checkpoint records of the preprocessing, and the size of the network's input."""
    if hasattr(transform, "image_processor"):
        transform = transform.image_processor
    if hasattr(transform, "to_json_string") and hasattr(transform, "preprocess"):
        from PIL import Image

        size = transform(Image.new("RGB", (64, 64)), return_tensors="pt")["pixel_values"].shape[-2:]
        return {"processor": json.loads(transform.to_json_string())}, Size.of(image_size or size)
    steps = read_steps(transform)
    own_size = size_after(steps, val_dir)
    size = Size.of(image_size) if image_size else own_size
    if size is None:
        raise ValueError(f"the transform does not resize, and {val_dir} has no image file to measure; give image_size")
    return {"transform": steps}, size


def are_alike(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two checkpoints' records have the same preprocessing, at whatever size."""

    def without_sizes(record: dict[str, Any]) -> dict[str, Any]:
        keys = record.get("transform", record.get("processor", {}))
        return {key: value for key, value in keys.items() if key not in SIZE_KEYS}

    def crop_shares(record: dict[str, Any]) -> list[float]:
        steps = record.get("transform", {})
        if "crop" not in steps:
            return [1.0, 1.0]
        return [kept / side for kept, side in zip(Size.of(steps["crop"]), Size.of(steps["resize"]), strict=True)]

    pairs = zip(crop_shares(first), crop_shares(second), strict=True)
    is_same_crop = all(abs(one - other) <= ROUNDING_OF_CROP_SHARE for one, other in pairs)
    return is_same_crop and without_sizes(first) == without_sizes(second)
