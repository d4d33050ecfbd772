"""Times a recipe in this build and in another, taking turns. Give the trainer's flags after the other `trainer`."""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from measuring import Background, binary
from turns import Contestant, run_in_turns


def start(trainer: Path, flags: Sequence[object], running: list[Background]) -> Contestant:
    running.append(Background([trainer, *flags]))
    return Contestant([running[-1].process], running[-1].has_output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    running: list[Background] = []
    with tempfile.TemporaryDirectory() as scratch:
        starts = {
            name: partial(start, trainer, [*args.flags, "--model_dir", Path(scratch, name)], running)
            for name, trainer in [("this", binary("trainer")), ("other", args.other)]
        }
        this, other = (sum(end - began for began, end in it.turns) for it in run_in_turns(starts).values())
        for trainer in running:
            trainer.finish()
    print(f"this build {this:.1f} s, the other {other:.1f} s: {this / other:.2f} of its time")


if __name__ == "__main__":
    main()
