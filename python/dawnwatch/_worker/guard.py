"""Stopping the user's code where it would train or change something.

This is for a script's ordinary doings. It is no sandbox: code that the user names is trusted.
"""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Python's audit events that change a file, with the places of its paths among their arguments.
FILE_EVENTS = {
    **dict.fromkeys(["open", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "os.chmod", "os.utime"], (0,)),
    **dict.fromkeys(["shutil.rmtree", "sqlite3.connect"], (0,)),
    **dict.fromkeys(["os.link", "os.symlink"], (1,)),
    "os.rename": (0, 1),
}
PROCESS_EVENTS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.fork", "os.kill"}
CACHE_VARIABLES = ("XDG_CACHE_HOME", "TORCH_HOME", "HF_HOME", "HF_HUB_CACHE", "KERAS_HOME", "TORCH_EXTENSIONS_DIR")
OWN_FOLDER = os.path.join(os.path.dirname(__file__), "")
STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


class Stopped(BaseException):
    """No `Exception`, since a script may catch those and go on. Its text completes "the code ..."."""

    def __init__(self, action: str, is_training: bool = False) -> None:
        super().__init__(action)
        self.is_training = is_training


def is_users_file(path: str) -> bool:
    return path.endswith(".py") and "-packages" not in path and not path.startswith((STANDARD_LIBRARY, OWN_FOLDER))


def callers() -> Iterator[CodeType]:
    """The libraries' code that is running, from the innermost outwards, as far as the user's or ours."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    while frame and not is_users_file(path := frame.f_code.co_filename) and not path.startswith(OWN_FOLDER):
        yield frame.f_code
        frame = frame.f_back


def is_of_library() -> bool:
    return any("-packages" in code.co_filename for code in callers())


class Guard:
    def __init__(self, scripts_folder: Path) -> None:
        self.is_on = False
        self.allows_connections = True
        # Building a network may download published weights into a library's cache.
        caches = [os.environ.get(name) for name in CACHE_VARIABLES] + ["~/.cache", "~/.keras"]
        folders = (Path(os.path.expanduser(folder)).resolve() for folder in caches if folder)
        self.caches = [folder for folder in folders if not scripts_folder.is_relative_to(folder)]
        self.writable = [Path("/proc")]
        sys.addaudithook(self.audit)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:

            def replace(owner: Any, name: str, value: Any) -> None:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            # PyTorch does these in native code, which raises no audit event.
            with contextlib.suppress(ImportError):
                import torch

                for owner, name, stop in [
                    (torch.autograd, "backward", Stopped("trains", is_training=True)),
                    (torch.utils.data.DataLoader, "__iter__", Stopped("goes through a DataLoader")),
                    (torch, "save", Stopped("calls torch.save")),
                    (torch.jit, "save", Stopped("calls torch.jit.save")),
                ]:
                    if hasattr(owner, name):
                        replace(owner, name, self.stopping(getattr(owner, name), stop))
            # The usual temporary folder may hold the user's own files.
            scratch = tempfile.mkdtemp(prefix="scratch-")
            self.writable.append(Path(scratch).resolve())
            replace(tempfile, "tempdir", scratch)
            replace(self, "is_on", True)
            yield

    def stopping(self, function: Callable[..., Any], stop: Stopped) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*arguments: Any, **options: Any) -> Any:
            if self.is_on:
                raise stop
            return function(*arguments, **options)

        return guarded

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.is_on:
            return
        if event in FILE_EVENTS:
            path = self.changed_path(event, arguments)
            action = path and f"changes {path}"
        elif event in PROCESS_EVENTS:
            # A library may ask a program about the machine, or compile an extension.
            action = None if is_of_library() else "starts or signals a process"
        elif event == "socket.connect" and not self.allows_connections:
            action = "connects to a server"
        else:
            return
        # What a library does on being imported is not the script's doing.
        if action and not any(code.co_filename.startswith("<frozen importlib") for code in callers()):
            raise Stopped(action)

    def changed_path(self, event: str, arguments: tuple[Any, ...]) -> Path | None:
        if event == "open" and not arguments[2] & WRITING:
            return None
        # `rmtree` removes by a folder's descriptor, and has its own event.
        if event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1):
            return None
        for given in (arguments[place] for place in FILE_EVENTS[event]):
            if isinstance(given, int) or given == ":memory:":
                continue
            path = Path(os.fsdecode(given)).resolve()
            if not self.is_writable(path, event) and not (event == "os.mkdir" and path.is_dir()):
                return path
        return None

    def is_writable(self, path: Path, event: str) -> bool:
        if any(map(path.is_relative_to, self.writable)) or (event == "open" and path.is_char_device()):
            return True
        # The user may keep data in a cache's folder too.
        return any(map(path.is_relative_to, self.caches)) and (is_of_library() or not path.exists())
