"""Whether some images are others, but for a scale and an offset in each channel."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .network import Floats

# As a share of the pixels' range. Half precision stays within it.
TOLERANCE = 5e-3


class Scaling(NamedTuple):
    scale: Floats
    offset: Floats

    def is_none(self) -> bool:
        return bool(np.allclose(self.scale, 1, atol=TOLERANCE) and np.allclose(self.offset, 0, atol=TOLERANCE))

    def __str__(self) -> str:
        scale, offset = (", ".join(f"{value:.5g}" for value in values) for values in self)
        return f"multiply the channels by [{scale}], and add [{offset}]"


def between(given: NDArray[Any], wanted: NDArray[Any]) -> Scaling | None:
    """Both have the channels last."""
    given, wanted = (it.reshape(-1, it.shape[-1]).astype(np.float64) for it in (given, wanted))
    spread = given.std(0)
    scale = np.where(spread > 0, wanted.std(0) / np.maximum(spread, 1e-30), 1)
    offset = wanted.mean(0) - scale * given.mean(0)
    fits = np.abs(given * scale + offset - wanted).max() <= TOLERANCE * np.ptp(wanted)
    return Scaling(scale.astype(np.float32), offset.astype(np.float32)) if fits else None
