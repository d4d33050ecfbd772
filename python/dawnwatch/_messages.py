"""What a `Run` tells its user, in place of raising into their loop."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def show(text: str, stream: str) -> None:
    """Through Python's own streams, which are the only ones that a notebook shows. They may be closed or full."""
    with suppress(Exception):
        print(text, end="", file=getattr(sys, stream), flush=True)


def say(message: str) -> None:
    show(f"dawnwatch: {message}\n", "stderr")


@contextmanager
def reporting(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        say(f"{failure}: {error}")
