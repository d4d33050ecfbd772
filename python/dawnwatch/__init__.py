"""Time to accuracy for a training loop of your own. The work is done by the `dawnwatch` command."""

from ._logits import Logits, logits
from ._results import Row, results
from ._run import Run

__all__ = ["Logits", "Row", "Run", "logits", "results"]
