"""What follows from each event in the script: a batch drawn, a module called, an operation, a backward pass, a save."""

import functools
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._worker.describing import in_one_line
from . import tensors
from .channel import Lost, connect
from .interception import Interception
from .labels import Unpairable
from .loaders import Loader, is_sanity_check, weakly
from .observing import Observer
from .passes import Pass
from .progress import Progress
from .reporting import Reporter

# How many batches a loader may fetch before the first reaches a model.
MOST_AHEAD = 8


class Cursor:
    """An iterator's state. One that never ends has a pass for each length of its loader."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.began = time.time()
        # Those that the sampler has given, and whose batches have not come out yet.
        self.indices: deque[Any] = deque()
        self.source: Pass | None = None


def is_from_signal_handler(error: BaseException) -> bool:
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(handler, "__func__", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def script_name() -> str:
    path = Path(getattr(sys.modules["__main__"], "__file__", None) or "python")
    return path.absolute().parent.name if path.stem == "__main__" else path.stem


class Watcher:
    def __init__(self, address: str, save: Callable[..., None]) -> None:
        self.address = address
        self.save = save
        self.is_lost = False
        self.is_stopping = False
        self.progress = Progress()
        self.interception = Interception(self)
        self.observer = Observer(self.progress, self.interception.living_roots, lambda: self.reporter)
        self.loaders: Any = WeakIdKeyDictionary()
        self.cursors: Any = WeakIdKeyDictionary()
        self.draws = 0
        # The passes that may be validation.
        self.open: list[Pass] = []
        # A data set's own loaders, and a model's, are not the script's.
        self.inside = threading.local()
        self.training_thread = threading.main_thread()
        self.saved_at = 0

    @functools.cached_property
    def reporter(self) -> Reporter:
        """A process that never trains or validates never connects."""
        return Reporter(connect(self.address), self.progress, self.save)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For our own work, which is not watched, and whose failures never reach the script."""
        if self.interception.is_here():
            self.interception.turn_off()
        try:
            yield
        except Exception as error:
            self.give_up(error)
        finally:
            self.go_on()

    def go_on(self) -> None:
        if self.open and threading.current_thread() is self.training_thread and not self.is_inside():
            self.interception.turn_on()

    def is_inside(self) -> bool:
        return bool(getattr(self.inside, "depth", 0))

    def run_unwatched(self, run: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self.interception.is_here():
            self.interception.turn_off()
        self.inside.depth = getattr(self.inside, "depth", 0) + 1
        try:
            return run(*arguments, **keywords)
        finally:
            self.inside.depth -= 1
            self.go_on()

    def give_up(self, error: Exception) -> None:
        passes, self.open = self.open, []
        self.interception.turn_off()
        if is_from_signal_handler(error):
            raise error
        if isinstance(error, Lost):
            self.is_lost = True
            with suppress(Exception):
                sys.stderr.write(f"dawnwatch: this process is no longer watched: {error}\n")
            return
        with suppress(Lost):
            place = traceback.extract_tb(error.__traceback__)[-1].name
            cause = f"dawnwatch failed to follow it ({in_one_line(error)}, in {place})"
            self.reporter.no_row(str(error) if isinstance(error, Unpairable) else cause)
            for source in passes:
                self.reporter.forget(source)

    def close(self, source: Pass, is_training: bool = False) -> None:
        self.open.remove(source)
        try:
            if source.called and not is_training:
                self.finish(source)
        except Unpairable as error:
            self.reporter.no_row(str(error))
        finally:
            if source.called:
                self.reporter.forget(source)
            source.batches = []
            if not self.open:
                self.observer.clear()

    def finish(self, source: Pass) -> None:
        if not source.is_whole():
            self.reporter.no_row("each validation was broken off before its loader's end", is_broken_off=True)
            return
        source.is_validation = self.progress.is_report_due = True
        self.observer.settle(source, len(source.batches))
        self.reporter.send(source, [loader.serial for loader in self.loaders.values()])

    def close_ended(self, but: Pass | None = None) -> None:
        for source in [it for it in self.open if it is not but and (it.is_whole() or it.has_been_left())]:
            self.close(source)

    def close_if_done(self, source: Pass) -> None:
        if source in self.open and self.observer.is_done_with(source):
            self.interception.turn_off()
            self.close(source)

    def on_iterator(self, iterator: Any, loader: Any) -> None:
        if self.is_lost or self.is_inside() or torch.utils.data.get_worker_info():
            return
        with self.apart():
            if loader not in self.loaders:
                self.loaders[loader] = Loader(loader, is_indexed=not iterator._dataset_kind)
            else:
                self.loaders[loader].measure(loader)
            self.cursors[iterator] = Cursor(self.loaders[loader])

    def on_indices(self, iterator: Any, indices: Any) -> None:
        if cursor := self.cursors.get(iterator):
            cursor.indices.append(indices)

    def on_draw(self, iterator: Any, draw: Callable[[Any], Any]) -> Any:
        cursor = None if self.is_lost or self.is_inside() else self.cursors.get(iterator)
        if cursor is None:
            return draw(iterator)
        if self.open and threading.current_thread() is self.training_thread:
            with self.apart():
                self.close_ended(but=cursor.source)
        try:
            batch = self.run_unwatched(draw, iterator)
        except StopIteration:
            if source := cursor.source:
                source.has_stopped = True
                if source in self.open and source.is_whole():
                    with self.apart():
                        self.close(source)
            raise
        except Exception:
            # The script may go on without that batch.
            cursor.indices.clear()
            if cursor.source:
                cursor.source.drawn += 1
                self.open = [source for source in self.open if source is not cursor.source]
            raise
        source = cursor.source
        self.draws += 1
        indices = cursor.indices.popleft() if cursor.indices else None
        if source and not source.is_exhausted() and source not in self.open:
            source.drawn, source.drawn_at = source.drawn + 1, self.draws
            return batch
        with self.apart():
            self.note_batch(iterator, cursor, batch, indices if getattr(iterator, "_in_order", True) else None)
        return batch

    def note_batch(self, iterator: Any, cursor: Cursor, batch: Any, indices: Any) -> None:
        source = cursor.source
        if source is None or source.is_exhausted():
            is_here = threading.current_thread() is self.training_thread
            if is_here:
                self.close_ended()
            source = cursor.source = Pass(cursor.loader, iterator, time.time() if source else cursor.began)
            source.first_batch = weakly(tensors.largest_in(batch))
            if is_sanity_check():
                source.is_validation = True
            elif is_here:
                self.open.append(source)
            self.progress.fresh = [*self.progress.fresh[-MOST_AHEAD:], source]
        source.drawn, source.drawn_at = source.drawn + 1, self.draws
        if source in self.open and source.drawn > MOST_AHEAD and not source.called:
            self.close(source)
        elif source in self.open:
            self.observer.add_batch(source, batch, indices)

    def on_call(self, run: Callable[..., Any], module: torch.nn.Module, arguments: Any, keywords: Any) -> Any:
        call, is_opaque = None, True
        with self.apart():
            if torch._C._is_tracing() or torch.compiler.is_compiling() or self.is_training_step(module):
                self.close_all()
            else:
                is_opaque = self.observer.is_model_call(module, arguments, keywords)
                call = self.observer.begin_call(module, arguments, keywords) if is_opaque else None
        if self.open and not is_opaque:
            with self.observer.within(module):
                return run(module, *arguments, **keywords)
        output = self.run_unwatched(run, module, *arguments, **keywords)
        if call:
            with self.apart():
                self.close_if_done(self.observer.end_call(*call, output))
        return output

    def is_training_step(self, module: torch.nn.Module) -> bool:
        """Some scripts validate without `eval` and `no_grad`, which only another loader than the training's shows."""
        if not (module.training and torch.is_grad_enabled() and self.observer.has_weights(module)):
            return False
        return not self.progress.clock or any(self.progress.is_training_loader(it.loader) for it in self.open)

    def on_operation(self, function: Any, arguments: Any, keywords: Any, result: Any) -> None:
        try:
            if batch := self.observer.tracer.note(getattr(function, "__name__", ""), arguments, keywords, result):
                batch.events += 1
                self.close_if_done(batch.source)
        except Exception as error:
            self.give_up(error)

    def on_compiled_function(self) -> bool:
        """Nothing inside one can be seen. A validation step gives that up, and a training step never does."""
        is_training = any(self.progress.is_training_loader(source.loader) for source in self.open)
        if self.open and self.progress.clock and not is_training and not torch.is_grad_enabled():
            return True
        with self.apart():
            self.close_all()
        return False

    def close_all(self) -> None:
        """For a training step. What a teacher has made of its batch is no validation."""
        for source in list(self.open):
            is_trained_on = source.drawn_at == self.draws and (source.length != 1 or source.loader.is_training)
            self.close(source, is_training=is_trained_on and not (source.is_whole() and len(source.batches) > 1))

    def is_validating(self) -> bool:
        """Whether a backward pass is for an attack or a saliency map."""
        source = next((it for it in self.open if it.drawn_at == self.draws and it.called), None)
        if not source or not self.progress.clock or self.progress.is_training_loader(source.loader):
            return False
        calls = source.batches[source.called - 1].calls
        is_known = any(call.model.has_been_validated or self.progress.is_trained(call.module) for call in calls)
        return is_known and not any(call.module.training for call in calls)

    def on_backward(self, roots: Any) -> None:
        progress = self.progress
        if self.is_stopping:
            raise SystemExit(0)
        if self.is_lost or self.is_inside() or (self.open and self.is_validating()):
            return
        if progress.is_report_due or progress.fresh or self.interception.thread:
            with self.apart():
                self.training_thread = threading.current_thread()
                self.close_all()
                if progress.is_report_due or progress.fresh:
                    self.report_step(roots)
        if self.is_stopping:
            raise SystemExit(0)
        progress.count_step()

    def report_step(self, roots: Any) -> None:
        progress, epoch = self.progress, self.progress.epoch
        is_due, progress.is_report_due = progress.is_report_due, False
        is_new = progress.prepare_step(roots, follows_validation=is_due)
        if not (is_new or is_due or progress.epoch is not epoch):
            return
        beginning = None
        if is_new:
            source = progress.epoch.source if progress.epoch else None
            beginning = {
                "at": source.began if source else time.time(),
                "script": script_name(),
                "serial": progress.serial,
                "training_images": source and source.loader.images,
            }
        mark = progress.mark(is_beginning=is_new)
        verdict = self.reporter.channel.ask("training", clock=progress.clock, mark=mark, beginning=beginning)
        self.is_stopping = verdict["stops"]
        if verdict["resumes"]:
            progress.resume(verdict["resumes"])

    def on_save(self) -> None:
        is_elsewhere = threading.current_thread() is not self.training_thread
        if self.is_lost or self.is_inside() or is_elsewhere or not (self.open or self.saved_at != self.progress.clock):
            return
        with self.apart():
            self.close_ended()
            if self.saved_at != self.progress.clock:
                self.saved_at = self.progress.clock
                self.reporter.channel.ask("saving", **self.progress.mark())

    def on_exit(self) -> None:
        if not self.is_lost:
            with self.apart():
                for source in list(self.open):
                    self.close(source)
        if "reporter" in vars(self):
            self.is_lost = True
            self.reporter.channel.requests.close()
            self.reporter.channel.answers.close()
