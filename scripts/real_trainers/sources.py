"""The trainers' own scripts, which are kept outside this repository."""

import hashlib
import io
import os
import sys
import tarfile
from pathlib import Path, PurePosixPath
from urllib.request import urlopen

TIMM_SCRIPT = "timm/train.py"
IMAGENET_SCRIPT = "imagenet/main.py"
TORCHVISION_SCRIPT = "torchvision/train.py"

# No package holds these two, so the user brings them.
ORIGINS = {
    TIMM_SCRIPT: "train.py of huggingface/pytorch-image-models",
    IMAGENET_SCRIPT: "imagenet/main.py of pytorch/examples",
}

TORCHVISION_URL = "https://deb.debian.org/debian/pool/main/p/pytorch-vision/pytorch-vision_0.21.0.orig.tar.gz"
TORCHVISION_SHA256 = "0a4a967bbb7f9810f792cd0289a07fb98c8fb5d1303fae8b63e3a6b05d720058"


def default_folder() -> Path:
    return Path(os.environ.get("DAWNWATCH_TRAINERS", Path.home() / ".cache/dawnwatch-trainers"))


def download_torchvision(folder: Path) -> None:
    """Unpacks references/classification, which torchvision's wheel leaves out."""
    with urlopen(TORCHVISION_URL, timeout=60) as response:
        packed = response.read()
    if hashlib.sha256(packed).hexdigest() != TORCHVISION_SHA256:
        sys.exit(f"{TORCHVISION_URL} does not have the expected SHA-256")
    files = {}
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        for member in archive:
            path = PurePosixPath(member.name)
            if path.match("references/classification/*.py") and (file := archive.extractfile(member)):
                files[path.name] = file.read()
    folder.mkdir(parents=True, exist_ok=True)
    # train.py goes last, since it is what marks the folder as complete.
    for name in sorted(files, key=lambda name: name == "train.py"):
        (folder / name).write_bytes(files[name])


def find_script(script: str, folder: Path) -> Path | None:
    path = folder / script
    if script == TORCHVISION_SCRIPT and not path.exists():
        download_torchvision(path.parent)
    return path if path.exists() else None
