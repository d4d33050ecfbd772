"""Talking to the `dawnwatch` command. `crates/watcher/src/messages.rs` has the messages."""

import hashlib
import json
import os
import socket
import sys
from typing import IO, Any

import torch

from .._descriptors import keep_from_children

ADDRESS = "DAWNWATCH_WATCHER"
# A command that is stopped or stuck must not hold up the training for ever.
PATIENCE_SECONDS = 120


class Lost(OSError):
    """The command cannot be reached."""


class Refused(ValueError):
    """The command cannot do what was asked."""


def rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


class Channel:
    def __init__(self, requests: IO[bytes], answers: IO[bytes]) -> None:
        self.requests = requests
        self.answers = answers
        # A signal's handler may raise in the middle of a message.
        self.is_in_step = True
        # The ids of the pickles that have been sent, by their hashes.
        self.pickles: dict[bytes, str] = {}

    def exchange(self, kind: str, payload: Any, fields: dict[str, Any], is_answered: bool) -> Any:
        content = memoryview(payload).cast("B")
        line = json.dumps({"is": kind, "bytes": len(content), **fields}, ensure_ascii=False, allow_nan=False)
        if not self.is_in_step:
            raise Lost("a message was interrupted")
        self.is_in_step = False
        try:
            self.write(line.encode(errors="replace") + b"\n", content)
            answer = json.loads(self.answers.readline()) if is_answered else None
        except (OSError, ValueError) as error:
            raise Lost(str(error)) from error
        self.is_in_step = True
        return answer

    def write(self, *parts: Any) -> None:
        """Nothing is buffered, so a forked child has nothing to write again."""
        for part in [memoryview(part) for part in parts]:
            while part:
                part = part[self.requests.write(part) :]

    def tell(self, kind: str, payload: Any = b"", **fields: Any) -> None:
        self.exchange(kind, payload, fields, is_answered=False)

    def ask(self, kind: str, payload: Any = b"", **fields: Any) -> dict[str, Any]:
        answer: dict[str, Any] = self.exchange(kind, payload, fields, is_answered=True)
        if "error" in answer:
            raise Refused(answer["error"])
        return answer

    def last_error(self) -> str | None:
        """What a command that has ended said last."""
        line = self.answers.readline()
        return json.loads(line).get("error") if line.endswith(b"\n") else None

    def store_pickle(self, pickle: memoryview) -> str:
        digest = hashlib.sha256(pickle).digest()
        if digest not in self.pickles:
            self.pickles[digest] = self.ask("pickle", pickle, python=sys.executable)["id"]
        return self.pickles[digest]


def connect(address: str) -> Channel:
    port, token = address.split()
    rank, world = rank_and_world()
    meeting = [os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")]
    job = " ".join([*meeting, str(world)]) if world > 1 else str(os.getpid())
    try:
        with socket.socket() as connection:
            connection.settimeout(PATIENCE_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.connect(("127.0.0.1", int(port)))
            channel = Channel(connection.makefile("wb", 0), connection.makefile("rb", 0))  # type: ignore[arg-type]
        keep_from_children(channel.requests)
        channel.tell("hello", token=token, pid=os.getpid(), job=job, rank=rank, world=world)
    except OSError as error:
        raise Lost(str(error)) from error
    return channel
