"""How far the training has got through one pass over its loader."""

from .passes import Pass

# The steps on one batch, as for a GAN, beyond which the loader is not what feeds them.
MOST_STEPS_PER_BATCH = 8


class Epoch:
    """A pass over the training loader."""

    def __init__(self, source: Pass, length: int | None) -> None:
        self.source = source
        self.length = length
        # How many batches are fetched before they are trained on.
        self.ahead = source.drawn - 1
        self.steps = 0
        self.drawn = 0
        # As measured when the latest batch was drawn.
        self.steps_per_batch = 1

    def count_step(self) -> None:
        done = self.source.drawn - self.ahead - 1
        if self.source.drawn > self.drawn and done > 0:
            self.steps_per_batch = max(round(self.steps / done), 1)
        self.steps, self.drawn = self.steps + 1, self.source.drawn

    def has_batches_waiting(self) -> bool:
        return 0 < self.source.drawn - self.steps <= self.ahead

    def batches_done(self) -> int | None:
        if self.steps > self.drawn:
            per_batch = round(self.steps / self.drawn)
            if per_batch > MOST_STEPS_PER_BATCH:
                return None
            return self.drawn if self.ahead == 0 else min(self.drawn, self.steps // self.steps_per_batch)
        if self.drawn - self.steps <= self.ahead and not (self.ahead == 0 and self.source.has_stopped):
            return self.steps
        # Some batches had no step.
        return self.source.drawn if self.source.has_stopped else self.drawn

    def share(self) -> float | None:
        if not self.steps:
            return 0.0
        source, done = self.source, self.batches_done()
        if source.is_kept() and self.steps > source.drawn * self.steps_per_batch:
            return self.steps / self.steps_per_batch / source.drawn
        if done is None:
            return None
        if source.has_stopped and not (source.loader.is_indexed and source.length):
            return done / source.drawn
        if not source.loader.is_indexed and not source.length and source.has_been_left() and source.drawn > 1:
            # An endless stream is cut into epochs.
            return 1.0
        if self.length:
            return min(done / self.length, 1)
        return done * source.loader.share_of_batch if source.loader.share_of_batch else None
