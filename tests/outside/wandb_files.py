"""Prints the runs in W&B's offline files as JSON. They are LevelDB's logs of its client's own records."""

import json
import struct
import sys
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
ENDS_A_RECORD = (1, 4)


def records(content):
    assert content.startswith(b":W&B")
    at, parts = HEADER, b""
    while at < len(content):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        parts += content[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in ENDS_A_RECORD:
            yield Record.FromString(parts)
            parts = b""


def read(path):
    found = {"history": []}
    for record in records(Path(path).read_bytes()):
        if record.HasField("run"):
            found |= {"name": record.run.display_name, "group": record.run.run_group, "project": record.run.project}
        if record.HasField("history"):
            row = {it.key or it.nested_key[0]: json.loads(it.value_json) for it in record.history.item}
            found["history"].append(row | {"step": record.history.step.num})
    return found


if __name__ == "__main__":
    print(json.dumps([read(path) for path in sys.argv[1:]]))
