"""Scores a TFLite file with LiteRT, as an --eval_command: litert_scorer.py MODEL COMMAND...

COMMAND prints the validation images, each as an int32 label and then the model's input in float32, little-endian.
The tflite_accuracy benchmark runs it, from a copy that is built into the trainer.
"""

import json
import os
import subprocess
import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def main() -> None:
    model, *command = sys.argv[1:]
    interpreter = Interpreter(model, num_threads=os.cpu_count())
    interpreter.allocate_tensors()
    (model_input,) = interpreter.get_input_details()
    (model_output,) = interpreter.get_output_details()
    record = np.dtype([("label", "<i4"), ("pixels", "<f4", tuple(model_input["shape"]))])
    counts = {"images": 0, "top1_correct": 0, "top5_correct": 0}
    with subprocess.Popen(command, stdout=subprocess.PIPE) as feeder:
        assert feeder.stdout
        while data := feeder.stdout.read(record.itemsize):
            label, pixels = np.frombuffer(data, record)[0]
            interpreter.set_tensor(model_input["index"], pixels)
            interpreter.invoke()
            logits = interpreter.get_tensor(model_output["index"])[0]
            # Equal logits, which int8 makes common, rank by class index.
            rank = int((logits > logits[label]).sum() + (logits[:label] == logits[label]).sum())
            is_finite = bool(np.isfinite(logits).all())
            counts["images"] += 1
            if is_finite and rank < 1:
                counts["top1_correct"] += 1
            if is_finite and rank < 5:
                counts["top5_correct"] += 1
    if feeder.returncode != 0:
        sys.exit("the images could not be read")
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
