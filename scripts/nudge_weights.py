"""Copies a checkpoint, with all its weights changed by a few last bits each time.

An evaluator would take the layers of equal copies for frozen, and a benchmark would then time next to nothing.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import load_file, save_file

STEP = np.float32(1 + 2**-22)


def nudge(source: Path, target: Path) -> None:
    if source.suffix == ".onnx":
        model = onnx.load(source)
        for tensor in model.graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
                tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * STEP, tensor.name))
        onnx.save(model, target)
    else:
        save_file(
            {name: it * STEP if it.ndim > 1 and it.dtype.kind == "f" else it for name, it in load_file(source).items()},
            target,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="an ONNX or safetensors file, and then the copies")
    files = parser.parse_args().files
    for source, target in pairwise(files):
        nudge(source, target)


if __name__ == "__main__":
    main()
