"""Installs dawnwatch in a new virtual environment, and runs the demo there with no Rust on the PATH."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

MAX_WHEEL_MB = 80
READ_ROWS = "import dawnwatch; rows = dawnwatch.results('run'); print(len(rows), rows[-1]['top1'])"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", help="a wheel, a source distribution or a git+ address, as pip takes it")
    package = parser.parse_args().package
    is_wheel = package.endswith(".whl")
    if is_wheel and (megabytes := os.path.getsize(package) / 1e6) > MAX_WHEEL_MB:
        sys.exit(f"the wheel has {megabytes:.0f} MB, and the limit is {MAX_WHEEL_MB}")
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "venv"), with_pip=True)
        scripts = str(Path(folder, "venv", "Scripts" if os.name == "nt" else "bin"))
        bare = os.environ | {"PATH": scripts, "PYTHONPATH": ""}

        def run(name: str, *words: str) -> str:
            command = [shutil.which(name, path=scripts) or name, *words]
            return subprocess.run(command, cwd=folder, env=bare, check=True, stdout=subprocess.PIPE, text=True).stdout

        began = time.monotonic()
        install = [shutil.which("python", path=scripts) or "python", "-m", "pip", "install", "--quiet", package]
        subprocess.run([*install, "--no-index"] if is_wheel else install, env=bare if is_wheel else None, check=True)
        installed = time.monotonic()
        table = run("dawnwatch", "train_and_eval", "run")
        seconds = time.monotonic() - installed
        rows, top1 = run("python", "-c", READ_ROWS).split()
        if int(rows) != len(table.splitlines()) - 1 or float(top1) < 90:
            sys.exit(f"dawnwatch.results gives {rows} rows that end at {top1}%, and the demo printed:\n{table}")
        if run("evaluator", "--model_dir", "run") != table or not run("trainer", "--version").startswith("trainer "):
            sys.exit("trainer and evaluator do not work as they should")
    print(f"installed in {installed - began:.0f} s, and the demo reached {top1}% in {seconds:.0f} s")


if __name__ == "__main__":
    main()
