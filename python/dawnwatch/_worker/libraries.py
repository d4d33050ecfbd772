"""Telling one installation of the libraries from another, without the seconds that importing them takes."""

import hashlib
import os
from importlib.util import find_spec


def fingerprint(packages: list[str]) -> str:
    """It changes with any of their Python files, since people edit timm's and run it from a clone."""
    digest = hashlib.sha256()
    for package in packages:
        spec = find_spec(package)
        for top in (spec and spec.submodule_search_locations) or []:
            for folder, _, names in sorted(os.walk(top, followlinks=True)):
                for path in sorted(os.path.join(folder, name) for name in names if name.endswith(".py")):
                    file = os.stat(path)
                    digest.update(os.fsencode(f"{path} {file.st_size} {file.st_mtime_ns}\n"))
    return digest.hexdigest()
