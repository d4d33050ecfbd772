"""What each top-level statement of a Python file reads, binds and does, as far as its text shows."""

import __future__

import ast
import dis
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
# The rest are names of what is called.
TRAINING = re.compile("backward|fit|fit_generator|fit_one_cycle|fine_tune|train_on_batch|apply_gradients")
# These write in native code, which the guard cannot see, or wait for a person, or are a script's data.
WORK = re.compile(
    r"(im)?(save|write)(?!_hyperparameters|_for_backward)\w*|to_(parquet|feather|hdf)|(im)?show|waitKey|input|"
    "DataLoader|load_dataset"
)
PARSING = re.compile(r"parse_(known_)?(intermixed_)?args\w*")
# As statements, these change nothing of a network but its weights, which a checkpoint replaces, or its device.
IDLE = re.compile("p?print|plt|logger|logging|summary|watch|load_state_dict|load_weights|cuda|to|eval")


@dataclass
class Statement:
    line: int
    text: str
    code: CodeType
    # An import, a function or a class.
    is_definition: bool
    is_decorated: bool
    # The rest take in the file's own functions that it calls. All the names are global ones.
    reads: set[str]
    binds: set[str]
    # It sets an attribute or an item of these.
    sets: set[str]
    # For their effect, it calls these or their methods,
    calls: set[str]
    # and gives them these.
    passes: set[str]
    trains: bool
    # Why it is never run, to complete "line 5 ...".
    work: str | None
    reads_command_line: bool


def root(node: ast.AST) -> set[str]:
    """`a` of `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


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


def at_once(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These and the nodes inside them, but for the bodies of functions."""
    for node in nodes:
        yield node
        if not isinstance(node, (*FUNCTIONS, ast.Lambda)):
            yield from at_once(ast.iter_child_nodes(node))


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
        # By how they are called: `function`, `Class` or `.method`.
        self.functions: dict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]] = {}
        body = list(simple_statements(tree.body[self.docstring is not None :]))
        for node in body:
            if isinstance(node, ast.ImportFrom) and node.module == "__future__":
                self.flags |= getattr(__future__, node.names[0].name).compiler_flag
            elif isinstance(node, FUNCTIONS):
                self.functions.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.ClassDef):
                for method in (inner for inner in node.body if isinstance(inner, FUNCTIONS)):
                    key = node.name if method.name == "__init__" else f".{method.name}"
                    self.functions.setdefault(key, []).append(method)
        self.statements = [self.statement(node) for node in body]

    def compile(self, node: ast.stmt) -> CodeType:
        code: CodeType = compile(ast.Module([node], []), self.path, "exec", self.flags, dont_inherit=True)
        return code

    def called_by(self, node: ast.AST) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
        """The file's functions that running it may call."""
        found: list[ast.FunctionDef | ast.AsyncFunctionDef] = []
        pending = [node]
        while pending:
            for call in (inner for inner in at_once([pending.pop()]) if isinstance(inner, ast.Call)):
                key = ("" if isinstance(call.func, ast.Name) else ".") + last_name(call.func)
                for function in self.functions.get(key, []):
                    if function not in found:
                        found.append(function)
                        pending += function.body
        return found

    def trains(self, name: str) -> bool:
        """Whether a call of the file's function or class would."""
        return self.statement(ast.parse(f"{name}()").body[0]).trains

    def statement(self, node: ast.stmt) -> Statement:
        code = self.compile(node)
        reads, binds = global_names(code)
        sets, calls, passes = effects([node])
        nodes = list(at_once([node]))
        for function in self.called_by(node):
            inside = list(at_once(function.body))
            nodes += inside
            binds |= {name for inner in inside if isinstance(inner, ast.Global) for name in inner.names}
            sets |= effects(function.body)[0] & global_names(self.compile(function))[0]
        called = [inner for inner in nodes if isinstance(inner, ast.Call)]
        names = [last_name(call.func) for call in called]
        trains = any(TRAINING.fullmatch(name) for name in names)
        reads_command_line = any(map(parses_command_line, called)) or any(map(is_given_argument, nodes))
        work = next((f"calls {name}" for name in names if WORK.fullmatch(name)), None)
        work = "trains" if trains else "reads the command line" if reads_command_line else work
        is_definition = isinstance(node, (*DEFINITIONS, *IMPORTS))
        return Statement(
            line=node.lineno,
            text=ast.dump(node),
            code=code,
            is_definition=is_definition,
            is_decorated=bool(getattr(node, "decorator_list", None)),
            reads=reads,
            binds=binds,
            sets=sets,
            calls=calls,
            passes=passes,
            trains=trains,
            work=work,
            reads_command_line=reads_command_line,
        )


def effects(body: list[ast.stmt]) -> tuple[set[str], set[str], set[str]]:
    """`Statement.sets`, `calls` and `passes`."""
    sets: set[str] = set()
    calls: set[str] = set()
    passes: set[str] = set()
    for node in at_once(body):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            sets |= root(node)
        elif isinstance(node, ast.For):
            # As in `for layer in net.modules(): layer.eps = 0.1`.
            changed = set().union(*effects(node.body))
            if changed & {name.id for name in ast.walk(node.target) if isinstance(name, ast.Name)}:
                passes |= {name.id for name in ast.walk(node.iter) if isinstance(name, ast.Name)}
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call) and not is_idle(call):
            calls |= root(call)
            passes |= {name for value in arguments(call) if not isinstance(value, ast.Call) for name in root(value)}
    return sets, calls, passes


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def is_idle(call: ast.Call) -> bool:
    return any(IDLE.fullmatch(name) for name in root(call) | {last_name(call.func)})


def parses_command_line(call: ast.Call) -> bool:
    """A notebook gives the parser a list of its own."""
    has_list = any(isinstance(value, ast.List | ast.Tuple) for value in arguments(call))
    return bool(PARSING.fullmatch(last_name(call.func))) and not has_list


def is_given_argument(node: ast.AST) -> bool:
    """`sys.argv[0]` is only the script's name."""
    is_argument = isinstance(node, ast.Subscript) and last_name(node.value) == "argv"
    return is_argument and not ast.unparse(node).endswith("[0]")
