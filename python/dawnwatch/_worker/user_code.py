"""Getting a network from the user's file, which may be a training script with no main guard.

The user's files are run one top-level statement at a time, under a guard. An ordinary module is run whole. Of a script,
only the definitions, its setting up of libraries, and what the network needs are run. A name whose statement is left
out stays unbound, so a network that needs it after all fails with the cause, and is never built on a guess.
"""

import importlib.util
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from .guard import Guard, Stopped, is_users_file
from .statements import SourceFile, Statement

REMEDY = "Give --network a function that builds the network without that, with the values that it was trained with"
# The key in a module's namespace for why each name was left out.
LEFT_OUT = "__left_out__"


class LeftOut(ValueError):
    """`is_work` tells training and data from a setting that is not known."""

    def __init__(self, cause: str, is_work: bool) -> None:
        super().__init__(f"it needs {cause}. {REMEDY}")
        self.is_work = is_work


def left_out_by(error: BaseException) -> Exception | None:
    """The reason, if the error comes of a name that was left out."""
    if isinstance(error, LeftOut):
        return error
    if not isinstance(error, NameError):
        return None
    # `from a import *` takes a name from another module than the one that fails.
    namespaces = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
    namespaces += [vars(module) for module in sys.modules.values() if type(module) is ModuleType]
    reasons = (namespace[LEFT_OUT].get(error.name) for namespace in namespaces if LEFT_OUT in namespace)
    return next((reason for reason in reasons if reason), None)


def is_library(value: Any) -> bool:
    return isinstance(value, ModuleType) and not is_users_file(getattr(value, "__file__", None) or "")


def can_change(value: Any) -> bool:
    return not is_library(value) and not isinstance(value, str | bytes | int | float | tuple | Path | None)


def wanted_statements(statements: list[Statement], names: set[str]) -> set[int]:
    """The places of those in a script that `names` may depend on."""
    variables = {name for statement in statements if not statement.is_definition for name in statement.binds}
    wanted: set[int] = set()
    while True:
        count = len(wanted)
        for place, statement in enumerate(statements):
            # Such as `sys.path.append(...)`, or a class that registers itself.
            sets_up = statement.is_decorated or (statement.sets | statement.calls) - variables
            changed = statement.binds | statement.sets | statement.calls | statement.passes
            if not statement.work and (sets_up or changed & names):
                wanted.add(place)
                names = names | statement.reads
        if len(wanted) == count:
            return wanted


class ModuleRun:
    """The running of one file."""

    def __init__(self, module: ModuleType, source: SourceFile, guard: Guard) -> None:
        self.namespace = vars(module)
        self.source = source
        self.guard = guard
        self.left_out: dict[str, Exception] = {}
        self.is_script = any(statement.work for statement in source.statements)
        # The names that were bound when the training began.
        self.trained_with: set[str] | None = None
        # The text of the statement that last bound each name.
        self.bound_by: dict[str, str] = {}

    def run(self, names: set[str]) -> None:
        self.namespace |= {"__doc__": self.source.docstring, LEFT_OUT: self.left_out}
        wanted = wanted_statements(self.source.statements, names)
        for place, statement in enumerate(self.source.statements):
            if statement.work:
                self.skip_work(statement, statement.work, statement.trains)
            elif self.trained_with is not None and not statement.is_definition:
                self.run_after_training(statement, place in wanted, self.trained_with)
            elif statement.is_definition or place in wanted or not self.is_script:
                self.execute(statement)
            else:
                self.leave_out(statement.binds, statement, "is part of a script, and was not seen to be needed")
        if self.left_out:
            self.explain_missing_attributes()

    def run_after_training(self, statement: Statement, is_wanted: bool, trained_with: set[str]) -> None:
        """A checkpoint may be from before such a statement or from after it."""
        rebound = {name for name in statement.binds & trained_with if self.bound_by.get(name) != statement.text}
        changed = rebound | self.changeable(statement.sets & trained_with)
        is_about_later_names = (statement.binds | statement.sets | statement.calls | statement.passes) - trained_with
        if is_wanted and not changed and is_about_later_names and not statement.binds & trained_with:
            self.execute(statement)
        else:
            self.leave_out(changed | statement.binds - trained_with, statement, "comes after the training has begun")

    def execute(self, statement: Statement) -> None:
        allowed_before = self.guard.allows_connections
        # A statement that keeps nothing of what it fetches is reporting to someone.
        self.guard.allows_connections = bool(statement.binds) or statement.is_definition
        try:
            exec(statement.code, self.namespace)
        except Stopped as stop:
            self.skip_work(statement, str(stop), stop.is_training)
        except SystemExit:
            self.skip_work(statement, "ends the program", trains=False)
        except Exception as error:
            reason = left_out_by(error)
            if reason is None and not self.is_script:
                raise
            self.is_script = True
            self.fail(statement, reason or error)
        else:
            for name in statement.binds:
                self.bound_by[name] = statement.text
                if name in self.namespace:
                    self.left_out.pop(name, None)
        finally:
            self.guard.allows_connections = allowed_before

    def skip_work(self, statement: Statement, action: str, trains: bool) -> None:
        self.is_script = True
        if trains and self.trained_with is None:
            self.trained_with = set(self.namespace)
        names = statement.binds | self.changeable(statement.sets)
        if statement.reads_command_line and not trains:
            names |= self.changeable(statement.calls | statement.passes) - set(self.source.functions)
        self.leave_out(names, statement, action, is_work=not statement.reads_command_line)

    def fail(self, statement: Statement, reason: Exception) -> None:
        changed = statement.sets
        # Giving a network to a loader's loop, or to a log that was never opened, changes nothing of it.
        if not (isinstance(reason, LeftOut) and reason.is_work):
            changed = changed | statement.passes | {name for name in statement.calls if not self.is_function(name)}
        self.unbind(statement.binds | self.changeable(changed), reason)

    def is_function(self, name: str) -> bool:
        return callable(value := self.namespace.get(name)) and hasattr(value, "__qualname__")

    def changeable(self, names: set[str]) -> set[str]:
        return {name for name in names if can_change(self.namespace.get(name))}

    def leave_out(self, names: set[str], statement: Statement, action: str, is_work: bool = True) -> None:
        source = f"line {statement.line} of {self.source.path}, which is not run because it {action}"
        for name in names:
            self.unbind({name}, LeftOut(f"`{name}` from {source}", is_work))

    def unbind(self, names: set[str], reason: Exception) -> None:
        for name in names:
            self.namespace.pop(name, None)
            self.left_out[name] = reason

    def explain_missing_attributes(self) -> None:
        own = self.namespace.get("__getattr__")

        def get(name: str) -> Any:
            if name in self.left_out:
                raise self.left_out[name]
            if own is None:
                raise AttributeError(f"module {self.namespace['__name__']!r} has no attribute {name!r}")
            return own(name)

        self.namespace["__getattr__"] = get


class Importer:
    """Finds and loads the user's own modules, in place of Python. It writes no `__pycache__`."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        # What the files so far may take from the next.
        self.words: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        others = (other for other in sys.meta_path if hasattr(other, "find_spec") and not isinstance(other, Importer))
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec and type(spec.loader) is SourceFileLoader and is_users_file(spec.origin or ""):
            spec.loader = Loader(name, spec.origin or "", self)
        return spec

    def run(self, module: ModuleType, path: str, names: set[str]) -> SourceFile:
        source = SourceFile(Path(path).read_bytes(), path)
        self.words = self.words | source.words
        ModuleRun(module, source, self.guard).run(names)
        return source


class Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, importer: Importer) -> None:
        super().__init__(name, path)
        self.importer = importer

    def exec_module(self, module: ModuleType) -> None:
        self.importer.run(module, self.path, self.importer.words)


def is_model(value: Any) -> bool:
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(value).__mro__}
    return bool(kinds & {"torch.Module", "keras.Model"})


def load_model(path: Path, name: str) -> Any:
    """What the file's function or class returns, or the model that is bound to that name."""
    # As when it is run as a script, but under a name that leaves its main part out.
    sys.path[:0] = [str(path.parent), os.getcwd()]
    sys.argv = [str(path)]
    os.environ["MPLBACKEND"] = "Agg"
    guard = Guard(path.parent)
    importer = Importer(guard)
    spec = importlib.util.spec_from_file_location(path.stem, path, loader=Loader(path.stem, str(path), importer))
    if spec is None:
        raise ValueError(f"{path} is not a Python file")
    module = importlib.util.module_from_spec(spec)
    with guard.watching():
        sys.modules.setdefault(path.stem, module)
        # It stays, since a network may import more when it runs.
        sys.meta_path.insert(0, importer)
        source = importer.run(module, str(path), {name})
        found = getattr(module, name, None)
        if is_model(found):
            return found
        if not callable(found):
            raise ValueError(f"{path} has no function or class called {name}")
        try:
            # The guard sees only PyTorch's training.
            if "keras" in sys.modules and source.trains(name):
                raise Stopped("trains")
            return found()
        except Stopped as stop:
            raise ValueError(
                f"{name}() {stop}, so it was stopped. Name a function that only builds the network"
            ) from None
