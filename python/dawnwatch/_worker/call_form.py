"""How a model is called on a batch, so that the evaluator can call it in the same way on a snapshot's images."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch


class CallForm(NamedTuple):
    # `nchw`, `nhwc`, `nhw`, or `flat` for one row an image.
    layout: str = "nchw"
    # The name of its input's type, if that is not a float.
    dtype: str | None = None
    # The images' place among `arguments`, or their keyword.
    place: int | str = 0
    arguments: tuple[Any, ...] = (None,)
    keywords: tuple[tuple[str, Any], ...] = ()
    # The keys and indices that lead to the logits in what it returns. `None` takes the usual ones.
    output: tuple[Any, ...] | None = None

    def call(self, model: torch.nn.Module, planes: torch.Tensor) -> Any:
        """`planes` are floats, as `[images, channels, height, width]`."""
        images = planes
        if self.layout == "nhwc":
            images = planes.permute(0, 2, 3, 1).contiguous()
        elif self.layout != "nchw":
            images = planes[:, 0] if self.layout == "nhw" else planes.flatten(1)
        if self.dtype:
            images = images.to(getattr(torch, self.dtype))
        arguments = [images if place == self.place else value for place, value in enumerate(self.arguments)]
        keywords = dict(self.keywords) | ({self.place: images} if isinstance(self.place, str) else {})
        return self.logits_in(model(*arguments, **keywords))

    def logits_in(self, output: Any) -> Any:
        if self.output is not None:
            for key in self.output:
                output = output[key] if isinstance(output, Mapping | tuple | list) else getattr(output, key)
            return output
        if isinstance(output, Mapping):
            output = output.get("logits", next(iter(output.values()), None))
        return output[0] if isinstance(output, tuple | list) else output


USUAL_FORM = CallForm()
