"""Measures what `dawnwatch run` costs a script, how soon its rows come, and what a large snapshot takes.

Linux only. The snapshot needs 9 GB in the temporary directory.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from measuring import Background, binary, link_images, run
from turns import Contestant, run_in_turns

LOOP = [sys.executable, Path(__file__).with_name("plain_loop.py")]


def watched(model_dir: Path, command: Sequence[object]) -> list[object]:
    return [binary("dawnwatch"), "run", "--model_dir", model_dir, *command]


def has_ended(program: Background) -> bool:
    return os.waitid(os.P_PID, program.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def final_peak_mb(program: Background) -> float:
    """Waits for its end. The Python that it starts does not count."""
    peak = 0.0
    while not has_ended(program):
        # A process that is ending has no figure.
        with suppress(IndexError):
            peak = program.own_peak_mb()
        time.sleep(0.01)
    return peak


def measure_overhead(folder: Path, command: Sequence[object]) -> None:
    """From the command's start to its end, so the first snapshot and the wait for the last row count."""
    programs: dict[str, Background] = {}

    def start(name: str, words: Sequence[object]) -> Contestant:
        program = programs[name] = Background(words)
        return Contestant([program.process], lambda: has_ended(program))

    finished = run_in_turns(
        {"alone": lambda: start("alone", command), "watched": lambda: start("watched", watched(folder, command))}
    )
    alone, with_us = (finished[name].seconds_running(0, time.time()) for name in programs)
    hashes = {program.finish().split()[-2] for program in programs.values()}
    weights = "the same" if len(hashes) == 1 else "DIFFERENT"
    print(f"ResNet-18: {alone:.1f} s alone, {with_us:.1f} s watched ({with_us / alone - 1:+.1%}); {weights} weights")


def measure_delays(folder: Path, command: Sequence[object], epochs: int) -> None:
    program, table, delays = Background(watched(folder, command)), folder / "results.tsv", []
    for epoch in range(1, epochs + 1):
        validated_at = float(program.read_line().split()[1])
        while not (table.exists() and table.read_text().count("\n") > epoch):
            time.sleep(0.01)
        delays.append(time.time() - validated_at)
    program.finish()
    print("From the end of a validation to its row:", ", ".join(f"{delay:.2f} s" for delay in delays))


def measure_snapshot(folder: Path, command: Sequence[object], images: int) -> None:
    command = [*command, "--shifted", images]
    alone = run(command)
    program, began = Background(watched(folder / "large", command)), time.perf_counter()
    writer_mb = final_peak_mb(program)
    seconds = time.perf_counter() - began
    script_mb = float(program.finish().split()[-1]) - float(alone.output.split()[-1])
    largest = max(sum(file.stat().st_size for file in path.glob("*")) for path in folder.glob("cache/snapshots/*"))
    print(f"A snapshot of {images:,} images: {largest / 1e9:.2f} GB, {seconds - alone.seconds:.0f} s more in all")
    print(f"Writing it: {writer_mb:.0f} MB, and {script_mb:+.0f} MB in the script")

    reader = Background(
        [binary("dawnwatch"), "eval", folder / "large", "--eval_name=again", "--python", sys.executable]
    )
    reader_mb = final_peak_mb(reader)
    reader.finish()
    print(f"Reading it: {reader_mb:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photographs", type=Path, required=True, help="a folder with JPEG files below it")
    parser.add_argument("--only", choices=["overhead", "delays", "snapshot"])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--snapshot_images", type=int, default=50_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["DAWNWATCH_CACHE"] = str(folder / "cache")
        parts = [
            link_images(options.photographs, folder / name, count) for name, count in [("train", 320), ("val", 80)]
        ]
        command = [*LOOP, *parts, "--epochs", options.epochs]
        if options.only in (None, "overhead"):
            measure_overhead(folder / "timed", command)
        if options.only in (None, "delays"):
            measure_delays(folder / "live", command, options.epochs)
        if options.only in (None, "snapshot"):
            measure_snapshot(folder, [*LOOP, *parts], options.snapshot_images)


if __name__ == "__main__":
    main()
