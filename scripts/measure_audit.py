"""Times an audit beside scoring its training images once, on CIFAR-10 and on ten times as many images."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cifar_files
import numpy as np
from cifar_files import Part
from measuring import Finished, binary, run

CHECKPOINTS = 6


def multiplied(part: Part, times: int) -> Part:
    """Each further copy is rolled, and has its colours exchanged, so that few images are alike."""
    copies = [np.roll(part.pixels, (copy, 3 * copy, 7 * copy), (1, 2, 3)) for copy in range(times)]
    return Part(np.concatenate(copies), np.tile(part.labels, times))


def write_data(cifar10: Path, scratch: Path, times: int) -> None:
    train, test = cifar_files.read(cifar10)
    cifar_files.write(scratch / "as-test", test, train)
    cifar_files.write(scratch / "data", multiplied(train, times), multiplied(test, times))


def audit(folder: Path, data: Path, model: str) -> Finished:
    schedule = ["--phases=0:32", f"--train_steps={20 * CHECKPOINTS}", "--save_checkpoints_steps=20"]
    run([binary("dawnwatch"), "train", folder, "--data_dir", data, "--model", model, *schedule])
    run([binary("dawnwatch"), "eval", folder, "--skip_export"])
    finished = run([binary("dawnwatch"), "audit", folder])
    assert f"training images look more like another class, to {CHECKPOINTS} checkpoints" in finished.output
    return finished


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path, help="a folder with CIFAR-10's binary files")
    parser.add_argument("--model", default="resnet20")
    parser.add_argument("--times", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # A child's peak memory includes its parent's, so another process holds the images.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_data, args.cifar10, scratch, args.times).result()
        usual = audit(scratch / "usual", args.cifar10, args.model)
        checkpoint = scratch / f"usual/model.ckpt-{20 * CHECKPOINTS}.safetensors"
        scoring = run([binary("dawnwatch"), "eval", "--checkpoint", checkpoint, "--data_dir", scratch / "as-test"])
        print(f"CIFAR-10: {usual.seconds:.1f} s and {usual.peak_mb:.0f} MB")
        print(f"that is {usual.seconds / scoring.seconds:.1f} times scoring the training images", flush=True)
        if args.times > 1:
            large = audit(scratch / "large", scratch / "data", args.model)
            print(
                f"{args.times} times as many: {large.seconds / usual.seconds:.1f} times as long, {large.peak_mb:.0f} MB"
            )


if __name__ == "__main__":
    main()
