"""Answering the evaluator's requests on standard input and output.

A message is a line of JSON, followed by as many bytes as its `bytes` says.
"""

import ctypes
import json
import os
import queue
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from typing import Any, BinaryIO

from . import libraries
from .user_code import left_out_by

Message = tuple[dict[str, Any], bytes | bytearray]
PR_SET_PDEATHSIG = 1


def read_requests(source: BinaryIO, requests: "queue.Queue[Message]", own_folder: str) -> None:
    """On a thread of its own, so that the evaluator's end is noticed in the middle of any work."""
    while line := source.readline():
        request = json.loads(line)
        requests.put((request, bytearray(source.read(request["bytes"]))))
    shutil.rmtree(own_folder, ignore_errors=True)
    os._exit(0)


class Server:
    network: Any
    images: Any

    def answer(self, request: dict[str, Any], payload: bytes | bytearray) -> Message:
        if request["do"] == "fingerprint":
            return {"fingerprint": libraries.fingerprint()}, b""

        import numpy as np

        from . import building, describing, sources

        values = np.frombuffer(payload, np.float32)
        if request["do"] == "open_images":
            from .script_images import ScriptImages

            self.images = ScriptImages(request, values)
            return self.images.facts(), b""
        if "shape" in request:
            self.network.channels = request["shape"][-1]
        match request["do"]:
            case "build":
                files = sources.Sources()
                self.network = building.build(
                    request["recipe"], request["shapes"], request["device"], request["threads"]
                )
                built = {"contents": describing.contents(self.network), "device": self.network.device}
                return built | {"sources": files.paths()}, b""
            case "describe":
                return describing.describe(self.network, request["shape"][:2], request["dynamo"])
            case "merge":
                from . import hugging_face

                self.network, config, values = hugging_face.merged(self.network, values)
                return {"contents": describing.contents(self.network), "config": config}, values.tobytes()
            case "read_images":
                answer: Message = self.images.read(request["part"], request["places"])
                return answer
            case "load":
                self.network.load(values)
                return {}, b""
            case "look":
                pixels = np.zeros((2, *request["shape"]), np.float32)
                sample = self.network.run(pixels)
                return {"shape": sample.shape, "ending": self.network.ending(pixels)}, sample[0].tobytes()
            case _:
                return {}, self.network.run(values.reshape(-1, *request["shape"])).tobytes()


def explain(error: Exception) -> dict[str, Any]:
    error = left_out_by(error) or error
    if isinstance(error, ModuleNotFoundError):
        return {"error": f"{sys.executable} has no module `{error.name}`", "kind": "module_missing"}
    from .describing import in_one_line

    frames = traceback.extract_tb(error.__traceback__)
    of_user = [frame for frame in frames if "-packages" not in frame.filename and frame.filename.endswith(".py")]
    of_user = [
        frame for frame in of_user if not frame.filename.startswith((os.path.dirname(__file__), sys.base_prefix))
    ]
    place = f" (line {of_user[-1].lineno} of {of_user[-1].filename})" if of_user else ""
    # Only CUDA's allocator has an exception of its own for this. Its libraries and MPS raise a RuntimeError.
    is_out_of_memory = any(words in str(error) for words in ("out of memory", "_ALLOC_FAILED"))
    return {"error": in_one_line(error) + place, "kind": "out_of_memory" if is_out_of_memory else "raised"}


def main(own_folder: str) -> None:
    # The evaluator removes this folder, however the worker ends.
    tempfile.tempdir = own_folder
    # Ctrl-C is the evaluator's to answer.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        # This works even while native code hangs and holds the interpreter's lock.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # What the frameworks and the user's code print must not get among the answers.
    source, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.Queue[Message] = queue.Queue()
    threading.Thread(target=read_requests, args=(source, requests, own_folder), daemon=True).start()
    server = Server()
    while True:
        try:
            answer, payload = server.answer(*requests.get())
        except Exception as error:
            traceback.print_exc()
            answer, payload = explain(error), b""
        answers.write(json.dumps(answer | {"bytes": len(payload)}).encode() + b"\n")
        answers.write(payload)
        answers.flush()
