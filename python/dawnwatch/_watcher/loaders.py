"""What is known of a `DataLoader`: its length, how it divides the images, and what the script calls it."""

import functools
import itertools
import linecache
import math
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch.utils.data import WeightedRandomSampler

from .._worker import datasets
from .channel import rank_and_world

ROLES = {"validation": r"val|valid|validation|dev", "test": r"test|testing", "training": r"train|training"}
# As in `test_loader`, `testLoader`, `valid_dl` and `loaders["val"]`.
NAME_OF_IMAGES = re.compile(r"""\w*(?:loaders?|dls?|ds|set|data|iter)\w*(?:\[['"]\w+['"]\])?""", re.IGNORECASE)
# Lightning's and Hugging Face's.
TESTING_FUNCTIONS = {"_test_impl", "predict"}
# The packages whose samplers draw from the whole data set, or show which part.
WHOLE_SAMPLERS = {"builtins", "torch", "accelerate", "transformers", "timm", "lightning", "pytorch_lightning"}
MOST_FRAMES, MOST_LINES, NAMES_COMPARED = 40, 12, 50
_serials = itertools.count(1)


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith(__name__.partition(".")[0] + "."):
            yield frame
        frame = frame.f_back


def is_sanity_check() -> bool:
    return any(frame.f_code.co_name == "_run_sanity_check" for frame in frames())


def statements() -> Iterator[str]:
    """Those that are running, from the innermost outwards. Reading a frame's variables would keep them alive."""
    for frame in itertools.islice(frames(), MOST_FRAMES):
        text = ""
        for line in range(MOST_LINES):
            text += linecache.getline(frame.f_code.co_filename, (frame.f_lineno or 0) + line).partition("#")[0]
            if text.count("(") <= text.count(")"):
                break
        yield text


def global_names(value: Any) -> list[str]:
    """What the script's own module calls it, or its entry in a dictionary there."""
    names = []
    for name, other in list(vars(sys.modules["__main__"]).items()):
        entries = other.items() if type(other) is dict and len(other) <= len(ROLES) else [(name, other)]
        names += [str(key) for key, entry in entries if entry is value]
    return names


def words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def roles_in(text: str) -> set[str]:
    stems = [re.sub(r"(data)?(loader|set|data|dl|ds)$", "", word) for word in words(text)]
    return {role for role, pattern in ROLES.items() if any(re.fullmatch(pattern, stem) for stem in stems)}


def role_by_name(loader: Any) -> str | None:
    if len(roles := roles_in(" ".join(global_names(loader)))) == 1:
        return roles.pop()
    if any(frame.f_code.co_name in TESTING_FUNCTIONS for frame in frames()):
        return "test"
    found = None
    # A function's caller knows better than its parameter's name, as in `validate(model, test_loader)`.
    for statement in statements():
        roles = roles_in(" ".join(NAME_OF_IMAGES.findall(statement)))
        if len(roles) > 1 or found == "training" or (found and "training" in roles):
            break
        found = next(iter(roles), found)
    return found


def samplers(loader: Any) -> Iterator[Any]:
    pending = [getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
    for sampler in itertools.islice(pending, MOST_FRAMES):
        inner = datasets.attributes(sampler)
        pending += [inner[name] for name in ("sampler", "batch_sampler") if name in inner]
        yield sampler


def is_sharded(loader: Any) -> bool:
    shares = (datasets.attributes(it).get(key) for it in samplers(loader) for key in ("num_replicas", "num_processes"))
    return any(isinstance(count, int) and count > 1 for count in shares)


def chosen_indices(loader: Any) -> Any:
    """If a sampler keeps to a part of the data set."""
    return next((it.indices for it in samplers(loader) if "indices" in datasets.attributes(it)), None)


def has_own_sampler(loader: Any) -> bool:
    """One that may leave out images without showing which."""
    return any(type(it).__module__.partition(".")[0] not in WHOLE_SAMPLERS for it in samplers(loader))


def real(loader: Any) -> Any:
    """fastai hands PyTorch a stand-in."""
    return loader.d if type(loader).__name__ == "_FakeLoader" else loader


def weakly(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: None


class Loader:
    """It keeps neither the loader nor its data set alive. A loader often ends before its iterator does."""

    def __init__(self, loader: Any, is_indexed: bool) -> None:
        self.serial = next(_serials)
        self.is_indexed = is_indexed
        self.reference = weakref.ref(loader)
        self.named_role = role_by_name(real(loader))
        self.is_training = False
        self.is_sharded = is_sharded(loader)
        self.is_in_order = is_indexed or not getattr(real(loader), "shuffle", True)
        self.source: Any = None
        self.measure(loader)

    def measure(self, given: Any) -> None:
        """A script may change it between passes."""
        loader, chosen = real(given), chosen_indices(given)
        self.weak_dataset = weakly(loader.dataset)
        self.chosen = chosen
        self.weighted = next((it for it in samplers(given) if isinstance(it, WeightedRandomSampler)), None)
        self.has_own_sampler = has_own_sampler(given)
        self.images = datasets.length(loader.dataset if chosen is None else chosen)
        # Equal for two loaders of the same images.
        self.source, earlier = (id(loader.dataset), id(chosen), self.images), self.source
        if self.source != earlier:
            vars(self).pop("names", None)
        # For a sampler that never ends. Each rank has one.
        size = getattr(loader, "batch_size", None) or getattr(
            getattr(loader, "batch_sampler", None), "batch_size", None
        )
        self.share_of_batch = size * rank_and_world()[1] / self.images if size and self.images else None
        if self.is_indexed or loader is not given:
            self.batches = datasets.length(loader)
        else:
            # Asking such a loader has it warn later, if the answer was wrong.
            rounded = math.floor if loader.drop_last else math.ceil
            self.batches = rounded(self.images / (loader.batch_size or 1)) if self.images else None

    @property
    def dataset(self) -> Any:
        loader = self.reference()
        return self.weak_dataset() if loader is None else real(loader).dataset

    @functools.cached_property
    def names(self) -> list[str] | None:
        return datasets.file_names(self.dataset) if self.is_in_order else None

    def drawn_indices(self) -> list[int] | None:
        """`None` if it has all of its data set, as far as that shows."""
        if self.chosen is not None:
            return [int(index) for index in self.chosen]
        return None if self.weighted is None else self.weighted.weights.nonzero().flatten().tolist()

    def repeats(self, training: "Loader") -> bool:
        """Whether it has the training's images."""
        if self.source == training.source:
            return True
        if not self.names or self.chosen is not None or not training.names:
            return False
        return set(training.names).issuperset(self.names[:: len(self.names) // NAMES_COMPARED + 1])

    def role(self, training: "Loader | None") -> str:
        if self.is_training:
            return "training"
        by_files = roles_in(" ".join(self.names[0].split(os.sep)[-3:-1])) if self.names else set()
        named = self.named_role or (by_files.pop() if len(by_files) == 1 and "training" not in by_files else None)
        if named in ("validation", "test"):
            return named
        is_as_large = training is not None and self.images is not None and self.images == training.images
        if training and (self.repeats(training) or (named and is_as_large)):
            return "training"
        return "maybe_training" if named or is_as_large else "unknown"
