"""Which objects a statement may change, through other names for them and through the file's own functions."""

import ast
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from . import known_calls as known
from .names import FUNCTIONS, Function, Names, Scope, dotted, last_name

# Stands for every global name, in `globals()[name] = ...` and `exec(...)`.
EVERYTHING = "<globals>"


class Relation(Enum):
    IS = "is the named object"
    PART = "is the named object or anything in it"
    HOLDS = "is another object, with the named one in it"


# How a value is related to names.
Value = set[tuple[str, Relation]]
Links = defaultdict[str, Value]


def related(value: Value, relation: Relation) -> Value:
    return {(name, relation) for name, _ in value}


@dataclass
class Handover:
    """A call of code that is not in this file."""

    callee: str
    # It can reach these,
    names: set[str]
    # and has these whole, not just a value out of them.
    whole: set[str]


class Effects:
    """Those of one statement. It adds to `links`, which has the values that names were given so far."""

    def __init__(self, node: ast.stmt, names: Names, links: Links) -> None:
        self.names = names
        self.links = links
        # All the code that it may run.
        self.nodes: list[ast.AST] = []
        self.entered: set[Function] = set()
        # The imported names that it calls, or gives to something that may.
        self.callees: set[str] = set()
        self.sets_switches = False
        self.changed: Value = set()
        self.updated: Value = set()
        self.handed: list[tuple[str, Value]] = []
        # What one statement gives to a function is not there when the next calls it.
        self.prefix = f"statement {len(links)}"
        links[self.prefix] = set()
        self.visit(node, {})

    def sets(self) -> set[str]:
        """The global names whose objects its text changes."""
        return self.reach(self.changed) | self.reach(self.updated, whole=True) & self.names.settings

    def handovers(self) -> list[Handover]:
        found = []
        for callee, value in self.handed:
            whole = self.reach(value, whole=True) - self.names.libraries
            names = self.reach(related(value, Relation.PART)) - self.names.libraries - self.names.settings
            found.append(Handover(callee, names | whole, whole))
        return found

    def reach(self, value: Value, whole: bool = False) -> set[str]:
        seen: Value = set()
        pending = list(value)
        while pending:
            name, relation = link = pending.pop()
            if link in seen or relation is Relation.HOLDS or (whole and relation is Relation.PART):
                continue
            seen.add(link)
            earlier = self.links.get(name, set())
            pending += earlier if relation is Relation.IS else related(earlier, Relation.PART)
        return {name for name, _ in seen if ":" not in name}

    def local(self, name: str) -> str:
        return f"{self.prefix}:{name}"

    def variable(self, name: str, scope: Scope) -> str:
        return self.local(scope[name]) if name in scope else name

    def visit_all(self, nodes: Iterable[ast.AST], scope: Scope) -> Value:
        return {link for node in nodes for link in self.visit(node, scope)}

    def visit(self, node: ast.AST, scope: Scope) -> Value:
        """Notes what it does, and gives its value."""
        self.nodes.append(node)
        match node:
            case ast.Name(id=name):
                is_constant = name not in scope and name in self.names.constants
                return set() if is_constant else {(self.variable(name, scope), Relation.IS)}
            case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                self.assign(node, set(), scope)
            case ast.Attribute(value=owner, attr=name):
                value = self.visit(owner, scope)
                return set() if known.READING_ATTRIBUTES.fullmatch(name) else related(value, Relation.PART)
            case ast.Subscript(value=owner, slice=index):
                self.visit(index, scope)
                return related(self.visit(owner, scope), Relation.PART)
            case ast.Call():
                return self.call(node, scope)
            case ast.Assign(targets=targets, value=source):
                value = self.visit(source, scope)
                for target in targets:
                    self.assign(target, value, scope)
            case ast.AnnAssign(target=target, value=ast.expr() as new) | ast.NamedExpr(target=target, value=new):
                self.assign(target, value := self.visit(new, scope), scope)
                return value
            case ast.AugAssign(target=target, value=source):
                self.assign(target, related(self.visit(source, scope), Relation.HOLDS), scope)
                if isinstance(target, ast.Name):
                    self.updated |= self.visit(target, scope)
            case ast.For(target=target, iter=source) | ast.comprehension(target=target, iter=source):
                self.assign(target, related(self.visit(source, scope), Relation.PART), scope)
                self.visit_all(node.body + node.orelse if isinstance(node, ast.For) else node.ifs, scope)
            case ast.withitem(context_expr=source, optional_vars=ast.expr() as target):
                self.assign(target, self.visit(source, scope), scope)
            case ast.Return(value=ast.expr() as new) | ast.Yield(value=ast.expr() as new) | ast.YieldFrom(value=new):
                self.links[self.variable("return", scope)] |= self.visit(new, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self.visit_all([*node.decorator_list, node.args], scope)
            case ast.Lambda():
                pass
            case ast.IfExp() | ast.BoolOp() | ast.Starred():
                return self.visit_all(ast.iter_child_nodes(node), scope)
            case _:
                value = self.visit_all(ast.iter_child_nodes(node), scope)
                return set() if isinstance(node, ast.JoinedStr | ast.Compare) else related(value, Relation.HOLDS)
        return set()

    def assign(self, target: ast.expr, value: Value, scope: Scope) -> None:
        match target:
            case ast.Name(id=name):
                self.links[self.variable(name, scope)] |= value
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part in parts:
                    self.assign(part, related(value, Relation.PART), scope)
            case ast.Starred(value=part):
                self.assign(part, value, scope)
            case ast.Attribute(value=owner) | ast.Subscript(value=owner):
                path = dotted(target).split(".")
                container = self.visit(owner, scope)
                if isinstance(target, ast.Subscript):
                    self.visit(target.slice, scope)
                if path[0] in self.names.libraries and any(map(known.SWITCHES.fullmatch, path)):
                    self.sets_switches = True
                elif last_name(target) != "requires_grad":
                    self.store(container, value)

    def store(self, container: Value, value: Value) -> None:
        self.changed |= container
        for name, _ in container:
            self.links[name] |= related(self.without_libraries(value), Relation.HOLDS)

    def without_libraries(self, value: Value) -> Value:
        return {link for link in value if link[0] not in self.names.libraries}

    def call(self, node: ast.Call, scope: Scope) -> Value:
        name, callee = last_name(node.func), dotted(node.func)
        sources = [*node.args, *(keyword.value for keyword in node.keywords)]
        values = [self.visit(source, scope) for source in sources]
        given = self.without_libraries(set().union(*values))
        receiver = self.receiver(node.func, scope)
        results: Value = set()
        if name not in ("isinstance", "issubclass", "super"):
            # As in `map(shrink, files)` and `net.apply(swap)`.
            anything = given | related(given | receiver, Relation.PART)
            for source in sources:
                self.note_callee(source, scope)
                for function in self.names.functions_of(source, scope):
                    results |= self.enter(function, dict.fromkeys(function.parameters, anything))
        if functions := self.names.functions_of(node.func, scope):
            for function in functions:
                results |= self.enter(function, bind(function, node, values, receiver))
            # A library's object may have a method of the same name.
            if not (isinstance(node.func, ast.Attribute) and known.CHANGING.fullmatch(name)):
                return results
        self.note_callee(node.func, scope)
        if callee in ("globals", "locals"):
            return {(EVERYTHING, Relation.IS)}
        if callee == "exec":
            self.changed.add((EVERYTHING, Relation.IS))
        elif callee in ("setattr", "delattr") and values:
            self.store(values[0], values[-1])
        elif receiver and known.CHANGING.fullmatch(name):
            self.store(receiver, given)
        elif is_reading(node):
            return set()
        elif not known.LOOKING.fullmatch(name):
            if name == "update":
                self.updated |= receiver
            self.handed.append((callee, given | related(receiver, Relation.IS)))
        return results | related(given | receiver, Relation.PART)

    def receiver(self, callee: ast.expr, scope: Scope) -> Value:
        """The object whose method this is. Calling a network or a layer itself only runs it."""
        if not isinstance(callee, ast.Attribute):
            value = self.visit(callee, scope)
            is_method = last_name(callee) in self.names.aliases
            return self.without_libraries(related(value, Relation.PART)) if is_method else set()
        value = self.without_libraries(self.visit(callee.value, scope))
        is_layer = callee.attr in self.names.attributes and not self.names.functions_of(callee, scope)
        return set() if is_layer or dotted(callee.value) in self.names.modules else value

    def note_callee(self, node: ast.expr, scope: Scope) -> None:
        root = dotted(node).partition(".")[0]
        if root not in scope and root in self.names.imports:
            self.callees.add(dotted(node))

    def enter(self, function: Function, arguments: dict[str, Value]) -> Value:
        scope = function.scope
        for name, value in arguments.items():
            self.links[self.variable(name, scope)] |= value
        result = self.variable(function.parameters[0] if function.is_constructor else "return", scope)
        if function not in self.entered:
            self.entered.add(function)
            if isinstance(function.node, FUNCTIONS):
                self.visit_all(function.node.body, scope)
            else:
                self.links[result] |= self.visit(function.node.body, scope)
            signature = function.node.args
            positional = [*signature.posonlyargs, *signature.args]
            for parameter, default in zip(reversed(positional), reversed(signature.defaults), strict=False):
                self.links[self.variable(parameter.arg, scope)] |= self.visit(default, {})
        return {(result, Relation.IS)}


def bind(function: Function, call: ast.Call, values: list[Value], receiver: Value) -> dict[str, Value]:
    """What each parameter gets."""
    parameters = function.parameters
    bound: dict[str, Value] = defaultdict(set)
    if function.is_method:
        bound[parameters[0]] = set() if function.is_constructor else set(receiver)
        parameters = parameters[1:]
    is_plain = not function.node.args.vararg and not any(isinstance(value, ast.Starred) for value in call.args)
    places = [parameters[place] if is_plain and place < len(parameters) else None for place in range(len(call.args))]
    for name, value in zip([*places, *(keyword.arg for keyword in call.keywords)], values, strict=True):
        for parameter in [name] if name in parameters else parameters:
            bound[parameter] |= value
    return bound


def is_reading(call: ast.Call) -> bool:
    patterns = (known.READING, known.WORK, known.TRAINING)
    is_known = any(pattern.fullmatch(last_name(call.func)) for pattern in patterns)
    return is_known or any(map(known.READING_LIBRARIES.fullmatch, dotted(call.func).split(".")[:-1]))
