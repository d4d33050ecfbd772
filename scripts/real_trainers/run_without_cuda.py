"""Runs a script with torch.cuda.synchronize doing nothing. Older versions of timm's train.py call it on the CPU too."""

import runpy
import sys
from unittest.mock import patch

if __name__ == "__main__":
    sys.argv.pop(0)
    with patch("torch.cuda.synchronize"):
        runpy.run_path(sys.argv[0], run_name="__main__")
