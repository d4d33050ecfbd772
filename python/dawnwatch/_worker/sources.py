"""Which of the user's files a network is built from. The evaluator describes it again when one of them changes."""

import os
import sys
import sysconfig
from typing import Any

SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin", ".py")


class Sources:
    """Make it before the network is built. Python cannot take its hook away again."""

    def __init__(self) -> None:
        self.opened: set[str] = set()
        sys.addaudithook(self.note)

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            path, _mode, flags = arguments
            if str(path).endswith(SETTINGS) and not flags & (os.O_WRONLY | os.O_RDWR):
                self.opened.add(os.path.abspath(path))

    def paths(self) -> list[str]:
        # Some modules import more when they are asked for an attribute.
        modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        paths = {os.path.realpath(path) for path in [*self.opened, *modules] if isinstance(path, str)}
        folders = sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__))
        not_the_users = tuple(os.path.realpath(folder) + os.sep for folder in folders)
        own = (path for path in paths if "-packages" not in path and not path.startswith(not_the_users))
        return sorted(filter(os.path.isfile, own))
