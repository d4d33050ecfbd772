"""What each top-level statement of a Python file reads, binds and does, as far as its text shows."""

import __future__

import ast
import dis
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from . import known_calls as known
from .effects import EVERYTHING, Effects, Handover, Links, is_reading
from .names import FUNCTIONS, Names, dotted, last_name

DEFINITIONS = (*FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom)
# Stands for whatever another file gives to a function of this one.
ARGUMENT = "__argument__"


@dataclass
class Statement:
    line: int
    text: str
    code: CodeType
    # An import, a function or a class.
    is_definition: bool
    # The rest take in the file's own functions that it calls. All the names are global ones.
    reads: set[str]
    binds: set[str]
    # It changes the objects of these, perhaps by another name.
    sets: set[str]
    handovers: list[Handover]
    # The imported names that it may call.
    callees: set[str]
    # As in `net(example)`, which gives lazy layers their shapes.
    tries_out: set[str]
    # Such as `sys.path.append(...)`, or a class that registers itself.
    sets_up: bool
    trains: bool
    # Why it is never run, to complete "line 5 ...".
    work: str | None
    reads_command_line: bool

    @property
    def may_change(self) -> set[str]:
        return self.sets.union(*(handover.names for handover in self.handovers))


def global_names(code: CodeType, is_top: bool = True) -> tuple[set[str], set[str]]:
    """Those that it reads and those that it binds, with all the code inside it."""
    reads, binds = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            reads.add(instruction.argval)
        elif instruction.opname == "STORE_GLOBAL" or (is_top and instruction.opname == "STORE_NAME"):
            binds.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            reads |= global_names(inner, is_top=False)[0]
    return reads, binds


def simple_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Without the main part, and with one name to each import, so that one can fail by itself."""
    for node in body:
        if isinstance(node, ast.If) and ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__"):
            yield from simple_statements(node.orelse)
        elif isinstance(node, ast.Import):
            yield from (ast.copy_location(ast.Import([name]), node) for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (ast.copy_location(ast.ImportFrom(node.module, [name], node.level), node) for name in node.names)
        else:
            yield node


class SourceFile:
    def __init__(self, source: bytes, path: str) -> None:
        self.path = path
        tree = ast.parse(source, path)
        self.docstring = ast.get_docstring(tree, clean=False)
        # Any of these may be a name in a file that it imports.
        self.words = {node.name if isinstance(node, ast.alias) else last_name(node) for node in ast.walk(tree)}
        self.flags = 0
        body = list(simple_statements(tree.body[self.docstring is not None :]))
        for node in body:
            if isinstance(node, ast.ImportFrom) and node.module == "__future__":
                self.flags |= getattr(__future__, node.names[0].name).compiler_flag
        self.names = Names(body)
        self.links: Links = defaultdict(set)
        self.variables: set[str] = set()
        self.statements = [self.statement(node) for node in body]

    def compile(self, node: ast.stmt) -> CodeType:
        code: CodeType = compile(ast.Module([node], []), self.path, "exec", self.flags, dont_inherit=True)
        return code

    def call_of(self, name: str) -> Statement:
        """A call of the file's function or class from elsewhere."""
        return self.statement(ast.parse(f"{name}(*{ARGUMENT})").body[0])

    def statement(self, node: ast.stmt) -> Statement:
        code = self.compile(node)
        reads, binds = global_names(code)
        effects = Effects(node, self.names, self.links)
        binds |= {name for inner in effects.nodes if isinstance(inner, ast.Global) for name in inner.names}
        is_definition = isinstance(node, DEFINITIONS)
        if not is_definition:
            self.variables |= binds
        sets = effects.sets()
        if EVERYTHING in sets:
            sets |= self.variables
        called = [inner for inner in effects.nodes if isinstance(inner, ast.Call)]
        names = [last_name(call.func) for call in called]
        trains = any(map(known.TRAINING.fullmatch, names))
        reads_command_line = any(map(parses_command_line, called)) or any(map(is_given_argument, effects.nodes))
        work = next((f"calls {name}" for name in names if known.WORK.fullmatch(name)), None)
        work = "trains" if trains else "reads the command line" if reads_command_line else work
        patches = bool(sets & self.names.imports or sets - self.variables - self.names.definitions - {ARGUMENT})
        return Statement(
            line=node.lineno,
            text=ast.dump(node),
            code=code,
            is_definition=is_definition,
            reads=reads,
            binds=binds,
            sets=sets,
            handovers=effects.handovers(),
            callees=effects.callees,
            tries_out=tried_out(node) & self.variables,
            sets_up=patches or bool(getattr(node, "decorator_list", None)) or self.sets_up(effects, called),
            trains=trains,
            work=work,
            reads_command_line=reads_command_line,
        )

    def sets_up(self, effects: Effects, called: list[ast.Call]) -> bool:
        imported = [call for call in called if dotted(call.func) in effects.callees and not is_reading(call)]
        if any(known.FINDING_FILES.fullmatch(dotted(call.func)) for call in imported):
            return True
        names = {last_name(call.func) for call in imported}
        seeds = set(filter(known.SEEDING.fullmatch, names))
        settings = set(filter(known.SETTING_UP.fullmatch, names)) | set(filter(known.LOADING.fullmatch, names))
        # Code that prepares data often starts with a seed.
        return bool(settings - seeds) or effects.sets_switches or (bool(seeds) and names == seeds)


def tried_out(node: ast.stmt) -> set[str]:
    match node:
        case (
            ast.Expr(value=ast.Call(func=callee)) | ast.Assign(targets=[ast.Name(id="_")], value=ast.Call(func=callee))
        ):
            return {callee.id} if isinstance(callee, ast.Name) else set()
    return set()


def parses_command_line(call: ast.Call) -> bool:
    """A notebook gives the parser a list of its own."""
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    has_list = any(isinstance(value, ast.List | ast.Tuple) for value in arguments)
    return bool(known.PARSING.fullmatch(last_name(call.func))) and not has_list


def is_given_argument(node: ast.AST) -> bool:
    """`sys.argv[0]` is only the script's name."""
    is_argument = isinstance(node, ast.Subscript) and last_name(node.value) == "argv"
    return is_argument and not ast.unparse(node).endswith("[0]")
