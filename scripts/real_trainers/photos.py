"""Small data sets of seeded crops from photographs, which a ResNet half learns in a few epochs."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

# With one photograph in each class the accuracy is soon 100%, where a wrong crop no longer shows.
PHOTOGRAPHS_PER_CLASS = 2


@dataclass(frozen=True)
class Photos:
    """The counts are for each class. No batch size divides their totals, so the steps in an epoch are rounded."""

    name: str
    classes: Sequence[str] = ("ant", "bee", "cat", "dog", "eel", "fox")
    train: int = 50
    val: int = 25
    shorter_side: tuple[int, int] = (80, 110)
    square: bool = False

    @property
    def val_images(self) -> int:
        return self.val * len(self.classes)


PLAIN = Photos("data")
# timm sorts these as ant, Bee, c2, c10, cat, Dog, and torchvision as Bee, Dog, ant, c10, c2, cat.
MIXED_CASE = Photos("data-mixed", classes=("ant", "Bee", "cat", "Dog", "c2", "c10"))
TINY = Photos("data-32", shorter_side=(32, 32), square=True)
LARGE = Photos("data-224", train=25, val=15, shorter_side=(240, 300))


def random_crop(photograph: Image.Image, photos: Photos, rng: random.Random) -> Image.Image:
    shorter = rng.randint(*photos.shorter_side)
    longer = shorter if photos.square else round(shorter * rng.uniform(1.15, 1.6))
    width, height = rng.choice([(shorter, longer), (longer, shorter)])
    scale = min(photograph.width / width, photograph.height / height) * rng.uniform(0.55, 1)
    left = rng.uniform(0, photograph.width - width * scale)
    top = rng.uniform(0, photograph.height - height * scale)
    box = (left, top, left + width * scale, top + height * scale)
    return photograph.resize((width, height), Image.Resampling.LANCZOS, box)


def write_photos(photos: Photos, source: Path, folder: Path) -> None:
    """Writes train/CLASS/N.jpg and val/CLASS/N.jpg from the JPEG files under `source`."""
    rng = random.Random(0)
    files = sorted(path for path in source.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    rng.shuffle(files)
    for name in photos.classes:
        photographs = [Image.open(files.pop()).convert("RGB") for _ in range(PHOTOGRAPHS_PER_CLASS)]
        for split, count in (("train", photos.train), ("val", photos.val)):
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                crop = random_crop(photographs[index % len(photographs)], photos, rng)
                crop.save(folder / split / name / f"{index}.jpg", quality=92)


def repeat_validation(data: Path, folder: Path, repeats: int) -> None:
    """The same data with each validation image linked several times: the same accuracy for more work."""
    for image in data.glob("*/*/*.jpg"):
        relative = image.relative_to(data)
        (folder / relative.parent).mkdir(parents=True, exist_ok=True)
        for copy in range(repeats if relative.parts[0] == "val" else 1):
            os.link(image, folder / relative.with_stem(f"{image.stem}-{copy}"))
