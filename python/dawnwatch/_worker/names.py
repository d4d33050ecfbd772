"""What the names in a Python file stand for: libraries, constants, settings or its own functions."""

import ast
import importlib.util
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from . import known_calls as known
from .guard import is_users_file

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# For each local name, one that no other function has.
Scope = dict[str, str]


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    parameters: list[str]
    is_method: bool
    is_constructor: bool


def last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def dotted(node: ast.AST) -> str:
    """`a.b.c` of `a.b[0].c`. It starts with a dot if `a` is no name."""
    if isinstance(node, ast.Subscript):
        return dotted(node.value)
    return f"{dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else last_name(node)


def at_once(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These and the nodes inside them, but for the bodies of functions."""
    for node in nodes:
        yield node
        if not isinstance(node, (*FUNCTIONS, ast.Lambda)):
            yield from at_once(ast.iter_child_nodes(node))


def is_library(module: str) -> bool:
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return False
    return bool(spec and spec.origin and not is_users_file(spec.origin))


class Names:
    def __init__(self, body: list[ast.stmt]) -> None:
        # By how they are called: `function`, `Class` or `.method`.
        self.functions: dict[str, list[Function]] = defaultdict(list)
        self.lambdas: dict[ast.AST, Function] = {}
        self.imports: set[str] = set()
        self.modules: set[str] = set()
        self.libraries: set[str] = set()
        # Such as `fc` of `self.fc = ...`.
        self.attributes: set[str] = set()
        # Those that may stand for a method, as after `add = net.add_module`.
        self.aliases: set[str] = set()
        for node in body:
            self.collect(node, {})
        values = assigned_values(body)
        self.constants = self.made_of(values, known.CONSTANT, set(), (ast.List, ast.Dict, ast.Set, ast.Attribute))
        # A library is taken to change these only if it is given them whole.
        self.definitions = definitions = {node.name for node in body if isinstance(node, (*FUNCTIONS, ast.ClassDef))}
        calls = known.one_of(known.CONSTANT.pattern, known.SETTINGS.pattern)
        self.settings = definitions | self.made_of(values, calls, definitions, ())

    def functions_of(self, node: ast.AST, scope: Scope) -> list[Function]:
        if isinstance(node, ast.Lambda):
            return [self.lambdas[node]]
        if isinstance(node, ast.Attribute):
            is_imported = dotted(node).partition(".")[0] in self.libraries or dotted(node.value) in self.modules
            return [] if is_imported else self.functions.get(f".{node.attr}", [])
        return self.functions.get(scope.get(last_name(node), last_name(node)), [])

    def collect(self, node: ast.AST, scope: Scope, owner: str | None = None) -> None:
        if isinstance(node, (*FUNCTIONS, ast.Lambda)):
            function = new_function(node, scope, in_class=owner is not None)
            if isinstance(node, ast.Lambda):
                self.lambdas[node] = function
            else:
                key = node.name if owner is None else owner if function.is_constructor else f".{node.name}"
                self.functions[scope.get(key, key)].append(function)
            scope, owner = function.scope, None
        elif isinstance(node, ast.ClassDef):
            owner = node.name
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.collect_import(node)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            self.attributes.add(node.attr)
        for child in ast.iter_child_nodes(node):
            self.collect(child, scope, owner)
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            if isinstance(node.value, ast.Lambda | ast.Name):
                self.functions[scope.get(target.id, target.id)] += self.functions_of(node.value, scope)
            elif isinstance(node.value, ast.Attribute) or last_name(getattr(node.value, "func", node)) == "partial":
                self.aliases.add(target.id)

    def collect_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            self.imports.add(name)
            if isinstance(node, ast.Import):
                self.modules.add(name)
            module = alias.name if isinstance(node, ast.Import) else not node.level and node.module
            if module and is_library(module):
                self.libraries.add(name)

    def made_of(
        self, values: dict[str, list[ast.AST]], calls: re.Pattern[str], given: set[str], barred: tuple[type, ...]
    ) -> set[str]:
        """The names that only ever get literals, these calls' results, and what is computed from such names."""

        def fits(node: ast.AST) -> bool:
            if isinstance(node, ast.Call):
                name = last_name(node.func)
                is_copy = name in ("dict", "list", "tuple", "sorted") or name.endswith("Namespace")
                parts = [*node.args, *node.keywords] if is_copy else []
                return bool(calls.fullmatch(name)) and all(map(fits, parts))
            if isinstance(node, ast.Name):
                return node.id in found or node.id in given
            is_barred = isinstance(node, (ast.stmt, ast.comprehension, ast.Lambda, *barred))
            return isinstance(node, ast.JoinedStr) or (not is_barred and all(map(fits, ast.iter_child_nodes(node))))

        found = set(values)
        while misfits := {name for name in found if not all(map(fits, values[name]))}:
            found -= misfits
        return found


def assigned_values(body: list[ast.stmt]) -> dict[str, list[ast.AST]]:
    """What is put in each global name, or into its object. A statement stands for a value that is not known."""
    values: dict[str, list[ast.AST]] = defaultdict(list)
    plain: set[ast.AST] = set()
    for node in at_once(body):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                plain.add(target)
                if isinstance(target, ast.Name) or dotted(target).partition(".")[0] in values:
                    values[dotted(target).partition(".")[0]].append(node.value)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node not in plain:
            values[node.id].append(ast.Pass())
        elif isinstance(node, ast.Call) and known.CHANGING.fullmatch(last_name(node.func)):
            values.get(dotted(node.func).partition(".")[0], []).extend(node.args)
    for node in (inner for statement in body for inner in ast.walk(statement)):
        for name in node.names if isinstance(node, ast.Global) else []:
            values[name].append(ast.Pass())
    return values


def new_function(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, outer: Scope, in_class: bool) -> Function:
    signature = node.args
    given = [*signature.posonlyargs, *signature.args, signature.vararg, *signature.kwonlyargs, signature.kwarg]
    parameters = [parameter.arg for parameter in given if parameter]
    inside = list(at_once(node.body if isinstance(node.body, list) else [node.body]))
    own = {inner.id for inner in inside if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store)}
    own |= {inner.name for inner in inside if isinstance(inner, (*FUNCTIONS, ast.ClassDef))}
    own -= {name for inner in inside if isinstance(inner, ast.Global | ast.Nonlocal) for name in inner.names}
    scope = outer | {name: f"{node.lineno}:{node.col_offset}:{name}" for name in [*own, *parameters, "return"]}
    is_static = "staticmethod" in map(last_name, getattr(node, "decorator_list", []))
    is_method = in_class and bool(parameters) and not is_static
    return Function(node, scope, parameters, is_method, is_method and getattr(node, "name", "") == "__init__")
