"""Reading back what a `Run` has saved, without running whatever else a file may name."""

import io
import pickle
import re
import sys
import types
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

# What only holds data.
PLAIN = re.compile(
    r"""builtins\.(bool|int|float|complex|str|bytes|bytearray|list|tuple|dict|set|frozenset|range|slice|object)
    | _codecs\.encode | copyreg\._reconstructor | collections\.(OrderedDict|Counter|defaultdict|deque) | random\.Random
    | argparse\.Namespace | types\.SimpleNamespace | fractions\.Fraction | decimal\.Decimal
    | datetime\.(date|time|datetime|timedelta|timezone) | pathlib(\._local)?\.\w*Path
    | numpy\.(dtype|ndarray|bool_?|u?int\d+|float\d+) | numpy\._?core\.multiarray\.(scalar|_reconstruct)
    | numpy\.random\.(_pickle\.\w+_ctor | bit_generator\.\w*SeedSequence | _?[a-z]+\d*\.[A-Z]\w+)
    | torch\.(Tensor|Size|device|storage\.\w+Storage|nn\.parameter\.Parameter|serialization\._get_layout)
    | torch\._(utils|tensor)\._rebuild_\w+""",
    re.VERBOSE,
)
# Any other module must be one that the script has imported, since importing runs code.
IMPORTED = re.compile(r"__builtin__|copy_reg|argparse|datetime|decimal|fractions|numpy\.(_?core|random)\.\w+")


def name_of(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def names_in(state: Any) -> set[str]:
    """The classes and functions that its pickle names."""
    names = set()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
                names.add(name_of(value))
            return 0 if isinstance(value, torch.Tensor) else None

    Pickler(io.BytesIO(), torch.serialization.DEFAULT_PROTOCOL).dump(state)
    return names


def load(path: Path, holders: Iterable[Any] = (), mmap: bool = False) -> Any:
    """Besides plain data it makes the script's own classes, and whatever the `holders` have in their states now."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError:
            pass
        own_modules = {"__main__"}
        allowed = {name_of(value) for value in torch.serialization.get_safe_globals()}
        for holder in holders:
            allowed |= names_in(holder.state_dict())
            own_modules.add(type(holder).__module__)

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if module in sys.modules or IMPORTED.fullmatch(module):
                    found = super().find_class(module, name)
                    is_own = isinstance(found, type) and found.__module__ in own_modules
                    is_plain = isinstance(found, torch.dtype) or PLAIN.fullmatch(name_of(found))
                    if is_own or is_plain or name_of(found) in allowed:
                        return found
                raise ValueError(
                    f"{path} names {module}.{name}, which could run any code. If the file is your own, give that to "
                    "torch.serialization.add_safe_globals first"
                )

        only_unpickler: Any = types.SimpleNamespace(__name__=__name__, Unpickler=Unpickler)
        return torch.load(path, "cpu", only_unpickler, weights_only=False, mmap=mmap)
