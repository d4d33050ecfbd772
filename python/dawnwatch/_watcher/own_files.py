"""Whether the script has a file of its own by a name that one of ours would take first."""

import functools
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path


@functools.cache
def mentions_metrics_table() -> bool:
    """A script that finds its `metrics.tsv` there already would append to ours, so its own source has to show it."""
    installed = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), str(Path(__file__).parents[1]))
    for module in list(sys.modules.values()):
        with suppress(Exception):
            # A lazy module would import itself for an attribute.
            file = object.__getattribute__(module, "__dict__")["__file__"]
            is_own = file.endswith(".py") and not file.startswith(installed) and "-packages" not in file
            if is_own and b"metrics.tsv" in Path(file).read_bytes():
                return True
    return any("metrics.tsv" in word for word in sys.argv)
