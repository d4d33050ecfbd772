"""Telling one installation of the libraries from another, without the seconds that importing them takes."""

import hashlib
import os
import sys
from glob import glob
from importlib.util import find_spec

# All of them count for any network, since each may build on the others.
LIBRARIES = ("torch", "torchvision", "timm", "transformers", "peft", "keras", "onnx", "onnxscript")


def fingerprint() -> str:
    """It changes with any package's version, and with the libraries' files, since people edit a clone of timm."""
    digest = hashlib.sha256()
    for folder in sys.path:
        digest.update(os.fsencode(" ".join(sorted(glob("*.dist-info", root_dir=folder or None)))))
    for spec in map(find_spec, LIBRARIES):
        for top in (spec and spec.submodule_search_locations) or []:
            for folder, _, names in sorted(os.walk(top, followlinks=True)):
                for path in sorted(os.path.join(folder, name) for name in names if name.endswith(".py")):
                    file = os.stat(path)
                    digest.update(os.fsencode(f"{path} {file.st_size} {file.st_mtime_ns}\n"))
    return digest.hexdigest()
