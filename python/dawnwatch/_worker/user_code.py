"""Getting a network from the user's file, which may be a training script with no main guard.

The user's files are run one top-level statement at a time, under a guard. An ordinary module is run whole. Of a script,
only the definitions, its setting up of libraries, and what builds or may change the network are run. Where a statement
is left out, the names that it binds or may change are unbound, so a network that needs them fails with the cause.
"""

import functools
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from .guard import Guard, Stopped, is_users_file
from .statements import ARGUMENT, SourceFile, Statement

REMEDY = "Give --network a function that builds the network without that, with the values that it was trained with"
# The key in a module's namespace for why each name was left out.
LEFT_OUT = "__left_out__"
# Gives the error for a name that is left out.
Reason = Callable[[str], Exception]


class LeftOut(ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"it needs {cause}. {REMEDY}")
        self.cause = cause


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


def can_change(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(can_change, value))
    return not isinstance(value, str | bytes | int | float | Path | None)


def parts(value: Any) -> dict[int, Any]:
    """The objects in it that can change, by their identities. It does not look into code."""
    found: dict[int, Any] = {}
    pending = [value]
    while pending:
        part = pending.pop()
        if id(part) in found or isinstance(part, ModuleType | FunctionType | type) or not can_change(part):
            continue
        if isinstance(part, dict | list | tuple | set):
            pending += part.values() if isinstance(part, dict) else part
        elif isinstance(attributes := getattr(part, "__dict__", None), dict):
            pending += attributes.values()
        else:
            continue
        found[id(part)] = part
    return found


def needed_names(statements: list[Statement], names: set[str]) -> set[str]:
    """These, and all that they may depend on."""
    while True:
        wanted = (statement for statement in statements if not statement.work and is_wanted(statement, names))
        more = names.union(*(statement.reads for statement in wanted))
        if more == names:
            return names
        names = more


def is_wanted(statement: Statement, needed: set[str]) -> bool:
    return statement.sets_up or bool((statement.binds | statement.may_change | statement.tries_out) & needed)


class ModuleRun:
    """The running of one file."""

    def __init__(self, module: ModuleType, source: SourceFile, importer: "Importer") -> None:
        self.namespace = vars(module)
        self.source = source
        self.guard = importer.guard
        self.runs = importer.runs
        self.left_out: dict[str, Exception] = {}
        self.is_script = any(statement.work for statement in source.statements)
        # The names that were bound when the training began.
        self.trained_with: set[str] | None = None
        # The text of the statement that last bound each name.
        self.bound_by: dict[str, str] = {}
        self.has_ended = False
        self.call_of = functools.cache(source.call_of)

    def run(self, names: set[str]) -> None:
        self.namespace |= {"__doc__": self.source.docstring, LEFT_OUT: self.left_out}
        statements = self.source.statements
        # The user's other files may read what this one imports from them, or gives to their functions.
        shared = self.source.names.imports - self.source.names.libraries
        given = {
            name
            for statement in statements
            if statement.reads & shared and not statement.binds
            for name in statement.reads
        }
        needed = needed_names(statements, names | shared | given & self.source.names.settings & self.source.variables)
        for statement in statements:
            # A function that builds the network may have a branch that saves it, which only running it can tell.
            elsewhere = [] if statement.binds & needed else self.calls_elsewhere(statement)
            worker = next((each for each in [statement, *(call for _, call in elsewhere)] if each.work), None)
            if worker and worker.work:
                self.skip_work(statement, worker.work, worker.trains)
            elif statement.is_definition:
                count = len(self.runs)
                self.execute(statement)
                if len(self.runs) > count and not self.is_script:
                    self.is_script = any(call.trains for each in statements for _, call in self.calls_elsewhere(each))
            elif self.trained_with is not None:
                self.run_after_training(statement, self.is_needed(statement, needed), self.trained_with)
            elif not self.is_script or self.is_needed(statement, needed):
                self.execute(statement)
            else:
                self.unbind(
                    statement.binds, self.cause(statement, "is part of a script, and was not seen to be needed")
                )
        self.has_ended = True
        if self.left_out:
            self.explain_missing_attributes()

    def is_needed(self, statement: Statement, needed: set[str]) -> bool:
        if statement.sets_up or (statement.binds | statement.sets | statement.tries_out) & needed:
            return True
        calls = (call for _, call in self.calls_elsewhere(statement))
        changes_a_module = any(call.sets_up or call.binds or call.sets - {ARGUMENT} for call in calls)
        return changes_a_module or bool(self.changed_by(statement) & needed)

    def find(self, callee: str) -> tuple["ModuleRun", Statement] | None:
        """A call of it, if it is a function or a class in another of the user's files."""
        root, *attributes = callee.split(".")
        value = self.namespace.get(root)
        for attribute in attributes:
            value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
        if not isinstance(value, FunctionType | type):
            return None
        run = self.runs.get(value.__module__)
        is_known = run and run is not self and value.__qualname__ in run.source.names.functions
        return (run, run.call_of(value.__qualname__)) if run and is_known else None

    def calls_elsewhere(self, statement: Statement) -> list[tuple["ModuleRun", Statement]]:
        """What it may call in the user's other files, directly or not."""
        found = [(self, statement)]
        for run, caller in found:
            for call in filter(None, map(run.find, run.imported_by(caller))):
                if not any(call[1] is other for _, other in found):
                    found.append(call)
        return found[1:]

    def imported_by(self, statement: Statement) -> Iterator[str]:
        yield from statement.callees
        # These may have come by `import *`.
        yield from (handover.callee for handover in statement.handovers)

    def changed_by(self, statement: Statement, trains: bool = False) -> set[str]:
        """The names whose objects it may change. Training changes only weights, unless its text shows more."""
        changed = set(statement.sets)
        for handover in statement.handovers:
            names, whole = handover.names, handover.whole
            if found := self.find(handover.callee):
                call = found[1]
                if ARGUMENT in call.sets:
                    changed |= names
                if call.trains or ARGUMENT not in call.may_change:
                    continue
                if not any(ARGUMENT in inner.whole for inner in call.handovers):
                    whole = set()
            if not trains:
                changed |= whole | {name for name in names if self.holds_a_model(name)}
        return {name for name in changed if can_change(self.namespace.get(name))}

    def holds_a_model(self, name: str) -> bool:
        return any(map(is_model, parts(self.namespace.get(name)).values()))

    def run_after_training(self, statement: Statement, is_needed: bool, trained_with: set[str]) -> None:
        """A checkpoint may be from before such a statement or from after it."""
        rebound = {name for name in statement.binds & trained_with if self.bound_by.get(name) != statement.text}
        changed = self.changed_by(statement)
        changed |= self.sharing([self.namespace.get(name) for name in changed])
        if is_needed and not (changed | statement.binds | statement.tries_out) & trained_with:
            self.execute(statement)
        else:
            reason = self.cause(statement, "comes after the training has begun")
            self.unbind(rebound | changed | statement.binds - trained_with, reason)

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
            self.leave_out(statement, self.failure(statement, reason or error))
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
        self.leave_out(statement, self.cause(statement, action), trains)

    def leave_out(self, statement: Statement, reason: Reason, trains: bool = False) -> None:
        for run, call in self.calls_elsewhere(statement):
            run.forget(call.binds | call.sets & run.source.variables, reason)
        self.forget(self.changed_by(statement, trains), reason)
        self.unbind(statement.binds, reason)

    def forget(self, names: set[str], reason: Reason) -> None:
        """Unbinds these, and in every file the variables that have a part in common with them."""
        values = [self.namespace.get(name) for name in names]
        modules = {value.__name__ for value in values if isinstance(value, ModuleType)}
        for name, run in self.runs.items():
            run.unbind(run.source.variables if name in modules else run.sharing(values), reason)
        self.unbind(names, reason)

    def sharing(self, values: list[Any]) -> set[str]:
        """The variables that have a part in common with these, as a network has with its layers."""
        changed = parts(values).keys()
        others = self.source.variables if values else set()
        return {name for name in others if not changed.isdisjoint(parts(self.namespace.get(name)))}

    def cause(self, statement: Statement, action: str) -> Reason:
        source = f"line {statement.line} of {self.source.path}, which is not run because it {action}"
        return lambda name: LeftOut(f"`{name}` from {source}")

    def failure(self, statement: Statement, error: Exception) -> Reason:
        if not isinstance(error, LeftOut):
            return lambda name: error
        cause = f"{error.cause}. So line {statement.line} of {self.source.path} cannot be run"
        return lambda name: error if name in statement.binds else LeftOut(f"{cause}, and it may change `{name}`")

    def unbind(self, names: set[str], reason: Reason) -> None:
        for name in names:
            self.namespace.pop(name, None)
            self.left_out[name] = reason(name)
        if names and self.has_ended:
            self.explain_missing_attributes()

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
        self.runs: dict[str, ModuleRun] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        others = (other for other in sys.meta_path if hasattr(other, "find_spec") and not isinstance(other, Importer))
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec and type(spec.loader) is SourceFileLoader and is_users_file(spec.origin or ""):
            spec.loader = Loader(name, spec.origin or "", self)
        return spec

    def run(self, module: ModuleType, path: str, names: set[str]) -> SourceFile:
        source = SourceFile(Path(path).read_bytes(), path)
        self.words = self.words | source.words
        run = self.runs[module.__name__] = ModuleRun(module, source, self)
        run.run(names)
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
            if "keras" in sys.modules and source.call_of(name).trains:
                raise Stopped("trains")
            return found()
        except Stopped as stop:
            raise ValueError(
                f"{name}() {stop}, so it was stopped. Name a function that only builds the network"
            ) from None
