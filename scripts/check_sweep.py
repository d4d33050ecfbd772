"""Twelve runs of timm, Hugging Face's Trainer and Lightning, four at once, beside one evaluator that is killed again
and again. Its rows must be those of twelve evaluators that are left alone.

The trainers keep all their checkpoints, since one that is deleted while no evaluator runs cannot be scored.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from measuring import binary
from real_trainers.cases import HERE, TIMM_FLAGS
from real_trainers.photos import PLAIN, write_photos

EPOCHS = 3
AT_ONCE = 4
# Hugging Face's checkpoints do not name their data, and Lightning's do not plan their end. timm's do both.
FLAGS = ["--data_dir", PLAIN.name, "--train_epochs", str(EPOCHS), "--python", sys.executable]
TRAINERS = {
    "timm": ("train_timm_library.py", TIMM_FLAGS, (0.02, 0.002), "output/train/*"),
    "hf": ("train_hugging_face.py", "{data} --keep-all", (2e-4, 2e-5), "trainer_output"),
    "lightning": ("train_lightning.py", "{data} --keep-all", (0.003, 0.0003), "lightning_logs/version_0"),
}


def start(cleanup: ExitStack, command: list[str], folder: Path, log: Path) -> subprocess.Popen[bytes]:
    folder.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
    cleanup.callback(process.kill)
    return process


def train_beside_evaluators(root: Path, cleanup: ExitStack) -> tuple[list[str], int]:
    """Returns the runs' names, and the number of kills."""
    chance, evaluate = random.Random(0), [str(binary("dawnwatch").resolve()), "eval", *FLAGS]
    waiting = list(product((1, 2), (0, 1), TRAINERS))
    names, alone = [], []
    training: list[subprocess.Popen[bytes]] = []
    sweep, kills = start(cleanup, [*evaluate, "sweep"], root, root / "sweep.log"), 0
    next_kill = time.monotonic() + 15
    while waiting or training:
        if waiting and len(training) < AT_ONCE:
            seed, rate, trainer = waiting.pop()
            script, flags, rates, _ = TRAINERS[trainer]
            names.append(name := f"{trainer}-{rate}-{seed}")
            words = f"{flags} --epochs {EPOCHS} --lr {rates[rate]} --seed {seed}".format(data=f"../../{PLAIN.name}")
            own = [*evaluate, f"sweep/{name}", "--output_dir", f"alone/{name}"]
            alone.append(start(cleanup, own, root, root / f"{name}.alone.log"))
            command = [sys.executable, str(HERE / script), *words.split()]
            training.append(start(cleanup, command, root / "sweep" / name, root / f"{name}.log"))
        time.sleep(chance.uniform(0, 3))
        if any(process.poll() for process in training) or sweep.poll() is not None:
            sys.exit(f"a trainer failed, or the evaluator ended early; see the logs in {root}")
        training = [process for process in training if process.poll() is None]
        if time.monotonic() > next_kill:
            sweep.kill()
            sweep.wait()
            time.sleep(chance.uniform(0, 5))
            sweep, kills = start(cleanup, [*evaluate, "sweep"], root, root / "sweep.log"), kills + 1
            next_kill = time.monotonic() + chance.uniform(2, 30)
    if any(statuses := [process.wait() for process in [sweep, *alone]]):
        sys.exit(f"the evaluators ended with {statuses}; see the logs in {root}")
    return names, kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photographs", type=Path, required=True, help="a folder with at least 12 JPEG files")
    parser.add_argument("--keep", type=Path, help="a new folder to work in, which stays")
    args = parser.parse_args()
    with ExitStack() as cleanup:
        root = (args.keep or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))).resolve()
        write_photos(PLAIN, args.photographs, root / PLAIN.name)
        names, kills = train_beside_evaluators(root, cleanup)
        for name, table in product(names, ["results.tsv", "metrics.tsv"]):
            [run] = (root / "sweep" / name).glob(TRAINERS[name.split("-")[0]][3])
            ours = next(filter(Path.exists, [run / table.replace("metrics", "metrics.dawnwatch"), run / table]))
            rows, expected = ours.read_text(), (root / "alone" / name / table).read_text()
            if rows != expected or rows.count("\n") != EPOCHS + 1:
                sys.exit(f"{name} has\n{rows}\nand its own evaluator gave\n{expected}")
        subprocess.run([binary("dawnwatch").resolve(), "report", "sweep"], cwd=root, check=True)
        print(f"\n{len(names)} runs have the rows of their own evaluators, through {kills} kills")


if __name__ == "__main__":
    main()
