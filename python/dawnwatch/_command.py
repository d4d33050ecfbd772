"""Finding the `dawnwatch` command that came with this package."""

import os
import shutil
import sysconfig
from pathlib import Path


def command() -> str:
    folders = [
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user")),
        # Where `pip install --target` puts it.
        str(Path(__file__).parent.parent / "bin"),
    ]
    found = shutil.which("dawnwatch", path=os.pathsep.join(folders)) or shutil.which("dawnwatch")
    if found is None:
        raise FileNotFoundError("the dawnwatch command is neither beside this Python nor on the PATH; install it again")
    return found
