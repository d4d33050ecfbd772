"""Checks the evaluator, given no flags but the folders, against real trainers' own epochs, accuracies and times.

    python scripts/check_trainers.py --photographs FOLDER_OF_JPEGS

Each case trains a network once, and each mode is an evaluator of that run:

    beside      started together with the trainer
    slow        the same, with a validation set so large that it scores at a third of the trainer's pace
    afterwards  started with --once when the trainer has ended
    wrong_mean  given a wrong --mean, so it must withhold every row, and name that flag
    pytorch     started together with the trainer, with --engine pytorch; for the runs that name their network

No package holds timm's train.py or PyTorch's ImageNet example. Put them in the --trainers folder, as timm/train.py and
imagenet/main.py. Cases that lack their script are listed as not run. torchvision's script is downloaded to that folder.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from measuring import binary
from real_trainers.cases import CASES
from real_trainers.modes import Mode, Outcome, run_case
from real_trainers.photos import write_photos
from real_trainers.sources import ORIGINS, default_folder, find_script


def parse_args() -> argparse.Namespace:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photographs", type=Path, required=True, help="a folder with a dozen JPEG files or more")
    parser.add_argument("--trainers", type=Path, default=default_folder(), help="$DAWNWATCH_TRAINERS, or %(default)s")
    parser.add_argument("--cases", nargs="+", choices=names, default=names, metavar="CASE", help=", ".join(names))
    parser.add_argument(
        "--modes", nargs="*", type=Mode, choices=list(Mode), default=list(Mode), help="none only trains"
    )
    parser.add_argument("--quick", action="store_true", help="train for only two epochs")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs and every log")
    return parser.parse_args()


def print_table(outcomes: list[Outcome], not_run: dict[str, str]) -> None:
    print(f"{'case':21}{'mode':12}{'rows':6}result")
    for outcome in outcomes:
        result = f"FAILED: {'; '.join(outcome.faults)}" if outcome.faults else "ok"
        note = f" ({outcome.note})" if outcome.note else ""
        print(f"{outcome.case:21}{outcome.mode:12}{outcome.rows:<6}{result}{note}")
    for name, reason in not_run.items():
        print(f"{name:39}not run: {reason}")


def check(args: argparse.Namespace, root: Path) -> bool:
    trainers = args.trainers.resolve()
    outcomes = []
    not_run = {}
    for case in (case for case in CASES if case.name in args.cases):
        script = find_script(case.script, trainers)
        if script is None:
            not_run[case.name] = f"copy {ORIGINS[case.script]} to {trainers / case.script}"
            continue
        if not (root / case.photos.name).exists():
            write_photos(case.photos, args.photographs, root / case.photos.name)
        if args.quick:
            case = replace(case, epochs=2)
        modes = [mode for mode in dict.fromkeys(args.modes) if mode != Mode.PYTORCH or case.trainer.names_network]
        outcomes += run_case(case, modes, root, script, trainers / "bytecode")
    print_table(outcomes, not_run)
    return not any(outcome.faults for outcome in outcomes)


def main() -> None:
    args = parse_args()
    binary("evaluator")
    if args.keep:
        args.keep.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        passed = check(args, (args.keep or Path(scratch)).resolve())
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
