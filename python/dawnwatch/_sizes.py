"""The height and width of a network's input, in the forms that the evaluator's `image_size.rs` reads."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

# One side of a square, or a height and a width.
SizeLike = int | Sequence[int]


class Size(NamedTuple):
    height: int
    width: int

    @classmethod
    def of(cls, size: Any) -> "Size":
        sides = list(size) if hasattr(size, "__len__") else [size]
        if len(sides) not in (1, 2) or min(sides) <= 0:
            raise ValueError(f"an image size is a positive number or (height, width), not {size}")
        return cls(operator.index(sides[0]), operator.index(sides[-1]))

    def stored(self) -> int | list[int]:
        return self.height if self.height == self.width else list(self)

    def __str__(self) -> str:
        return str(self.height) if self.height == self.width else f"{self.height}x{self.width}"
