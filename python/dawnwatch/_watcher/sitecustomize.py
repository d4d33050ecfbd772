"""Python runs this as it starts, from the folder that `dawnwatch run` has put on `PYTHONPATH`.

It waits for the import of PyTorch, and gives way to the `sitecustomize` that would have run in its place.
"""

from __future__ import annotations

import os
import sys

# Importing `typing` would slow every Python that the command starts.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(__file__)
PACKAGE = "dawnwatch_watching"
OLDEST_PYTHON = (3, 10)


def start_watching() -> None:
    import importlib.util

    if sys.version_info < OLDEST_PYTHON:
        raise RuntimeError("it is older than 3.10")
    spec = importlib.util.spec_from_file_location(PACKAGE, os.path.join(FOLDER, PACKAGE, "__init__.py"))
    assert spec
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(PACKAGE + "._watcher.patches").install()


class TorchFinder:
    """Has the usual finders find `torch`, and starts watching once that has been run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        finders: list[Any] = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and hasattr(spec.loader, "exec_module") and not isinstance(spec.loader, type):
            self.wrap(spec.loader)
        return spec

    def wrap(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_watch(module: Any) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                try:
                    start_watching()
                except Exception as error:
                    sys.stderr.write(f"dawnwatch: this Python cannot be watched: {error}\n")

        loader.exec_module = execute_and_watch


def give_way() -> None:
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != FOLDER]
    # Under two commands, one inside the other, the inner one comes first and watches.
    if not any(type(finder).__name__ == TorchFinder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, TorchFinder())
    give_way()
