"""The `dawnwatch` command as the keeper of snapshots and pickles, in the user's cache."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from ._command import command
from ._descriptors import keep_from_children
from ._watcher.channel import Channel, Lost, Refused


@contextmanager
def store() -> Iterator[Channel]:
    # Ctrl-C is the training's to answer.
    pipes = subprocess.PIPE
    with subprocess.Popen([command(), "store"], 0, stdin=pipes, stdout=pipes, start_new_session=True) as process:
        assert process.stdin and process.stdout
        keep_from_children(process.stdin)
        channel = Channel(process.stdin, process.stdout)
        try:
            yield channel
        except Lost as error:
            # It ends as soon as there is no room, and says so first.
            process.stdin.close()
            raise Refused(channel.last_error() or f"the dawnwatch command has failed: {error}") from None
