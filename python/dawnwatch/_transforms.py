"""Reading a validation transform as plain data. The evaluator's `python_run.rs` gives that its meaning."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
SUPPORTED = "Resize, CenterCrop, Grayscale, ToTensor (or ToImage and ToDtype) and Normalize, in that order"
# They change no value of an RGB image, or only make it grey, as the evaluator does for a network with one channel.
WITHOUT_EFFECT = {"RGB", "ToPureTensor", "Identity", "Grayscale"}
TO_BYTES = {"ToImage", "PILToTensor", "MaybePILToTensor"}
TO_FLOATS = {"ToTensor", "MaybeToTensor", "ConvertImageDtype", "ToDtype"}
SIZE_KEYS = {"resize", "crop", "size", "crop_size"}
ROUNDING_OF_CROP_SHARE = 0.02
IMAGES_MEASURED = 16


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


def sides(step: Any) -> list[int]:
    found = [step.size] if isinstance(step.size, int) else list(step.size or [])
    if len(set(found)) != 1:
        raise refusal(step, f" to {step.size}, which is not square")
    return found


def read_resize(step: Any, is_tensor: bool) -> dict[str, Any]:
    mode = step.interpolation
    interpolation = FILTERS.get(mode) if isinstance(mode, int) else getattr(mode, "value", mode)
    if interpolation not in FILTERS.values() or step.max_size is not None:
        raise refusal(step, f" with {mode} and a max_size of {step.max_size}")
    if is_tensor and (not step.antialias or interpolation == "nearest"):
        raise refusal(step, " of a tensor without antialiasing")
    return {"resize": sides(step)[0], "keeps_aspect": len(sides(step)) == 1, "interpolation": interpolation}


def read_steps(transform: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    is_tensor = is_scaled = False
    for step in steps_of(transform):
        kind = type(step).__name__ if type(step).__module__.startswith(("torchvision.", "timm.", "torch.")) else ""
        if kind == "Resize" and not found:
            found = read_resize(step, is_tensor)
        elif kind == "CenterCrop" and "crop" not in found and sides(step)[0] <= found.get("resize", 0):
            found["crop"] = sides(step)[0]
        elif kind == "Normalize" and is_scaled and "mean" not in found:
            found |= {key: [float(value) for value in getattr(step, key)] for key in ("mean", "std")}
        elif kind in TO_FLOATS and getattr(step, "scale", True):
            is_tensor = is_scaled = True
        elif kind in TO_BYTES:
            is_tensor = True
        elif kind not in WITHOUT_EFFECT or getattr(step, "num_output_channels", 1) != 1:
            raise refusal(step)
    if not is_scaled:
        raise ValueError(f"the transform does not make floats from 0 to 1. The evaluator knows {SUPPORTED}")
    return found


def sizes_of_images(val_dir: Path) -> list[tuple[int, int]]:
    """Those of a few image files. Shards and tables have none."""
    from PIL import Image

    extensions = Image.registered_extensions()
    paths = (path for path in val_dir.rglob("[!.]*") if path.suffix.lower() in extensions)
    sizes = []
    for path in islice(paths, IMAGES_MEASURED):
        with suppress(OSError), Image.open(path) as image:
            sizes.append(image.size)
    return sizes


def read(transform: Any, val_dir: Path, image_size: int | None) -> tuple[dict[str, Any], int]:
    """What a checkpoint records of the preprocessing, and the size of the network's input."""
    if hasattr(transform, "image_processor"):
        transform = transform.image_processor
    if hasattr(transform, "to_json_string") and hasattr(transform, "preprocess"):
        from PIL import Image

        size = transform(Image.new("RGB", (64, 64)), return_tensors="pt")["pixel_values"].shape[-1]
        return {"processor": json.loads(transform.to_json_string())}, image_size or size
    steps = read_steps(transform)
    sizes = [] if "crop" in steps or steps.get("keeps_aspect") is False else sizes_of_images(val_dir)
    for width, height in sizes:
        if width != height:
            raise ValueError(
                f"the transform leaves an image of {width}×{height} pixels not square, and the evaluator scores only "
                "squares; add a CenterCrop after its Resize"
            )
    size = image_size or steps.get("crop") or steps.get("resize") or (sizes[0][0] if sizes else None)
    if size is None:
        raise ValueError(f"the transform does not resize, and {val_dir} has no image file to measure; give image_size")
    return {"transform": steps}, size


def are_alike(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two checkpoints' records have the same preprocessing, at whatever size."""

    def without_sizes(record: dict[str, Any]) -> dict[str, Any]:
        keys = record.get("transform", record.get("processor", {}))
        return {key: value for key, value in keys.items() if key not in SIZE_KEYS}

    def crop_share(record: dict[str, Any]) -> float:
        steps = record.get("transform", {})
        return float(steps["crop"] / steps["resize"]) if "crop" in steps else 1.0

    is_same_crop = abs(crop_share(first) - crop_share(second)) <= ROUNDING_OF_CROP_SHARE
    return is_same_crop and without_sizes(first) == without_sizes(second)
