"""A quick part of scripts/check_trainers.py: one run of each trainer, with the evaluator given only the folders."""

import subprocess
import sys

import pytest
from conftest import shared
from measuring import ROOT
from real_trainers.sources import IMAGENET_SCRIPT, ORIGINS, TIMM_SCRIPT, default_folder

# The slow mode takes minutes for each trainer.
QUICK_MODES = ["beside", "afterwards", "wrong_mean"]


def check(case, modes=QUICK_MODES):
    command = [sys.executable, ROOT / "scripts/check_trainers.py", "--photographs", shared("imagenet-sample/val")]
    command += ["--quick", "--cases", case, "--modes", *modes]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "not run" not in finished.stdout


@pytest.mark.parametrize("case", ["timm-library", "hugging-face", "lightning", "torchvision"])
def test_every_epoch_has_the_trainers_own_numbers(case):
    check(case)


def test_a_network_that_python_builds_has_them_on_both_engines():
    check("hugging-face-vit", ["beside", "pytorch"])


@pytest.mark.parametrize(("case", "script"), [("timm", TIMM_SCRIPT), ("imagenet-example", IMAGENET_SCRIPT)])
def test_scripts_that_no_package_holds(case, script):
    if not (default_folder() / script).exists():
        pytest.skip(f"{default_folder() / script} is missing; it is {ORIGINS[script]}")
    check(case)
