"""Fetch a machine's next window of shards while its current one trains.

Every rank runs a prefetcher, and they never talk. Each holds the same two windows in the cache,
whose locks see to it that a shard is downloaded once. A window's room is free when the last process
on the machine has let go of it, so a prefetcher that finds no room tries again.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchdata_kit.batching.shard_files import DOWNLOADS, ShardFiles

_logger = logging.getLogger("torchdata_kit")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 2.0


class Prefetcher:
    """Holds and fetches the shards of some windows, until it is told others or is collected.

    It is one of ``local_ranks`` on its machine. Each starts on its own share of a window.
    """

    def __init__(self, local_rank: int, local_ranks: int) -> None:
        self._local_rank, self._local_ranks = local_rank, local_ranks
        self._windows: Sequence[Sequence[int]] = []
        self._end: Callable[[], object] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts idle."""
        return Prefetcher, (self._local_rank, self._local_ranks)

    def keep(self, files: ShardFiles, windows: Sequence[Sequence[int]]) -> None:
        """Go on to these windows, the most urgent first, and let go of all other shards."""
        if windows == self._windows:
            return
        shards: list[int] = []
        for window in windows:
            shards += [*window[self._local_rank :: self._local_ranks], *window]
        shards = list(dict.fromkeys(shards))
        hold, stop = files.hold(shards), threading.Event()
        hold.callback(stop.set)
        self.stop()
        self._windows, self._end = windows, weakref.finalize(self, hold.close)
        _start(_fetch_all, files, shards, stop)

    def stop(self) -> None:
        """Let go of all shards. A download that has begun is finished in the background."""
        if self._end:
            self._end()
        self._windows, self._end = [], None


def _fetch_all(files: ShardFiles, shards: list[int], stop: threading.Event) -> None:
    pause = _FIRST_PAUSE_SECONDS
    while True:
        queue, refused = iter(shards), set[int]()
        for thread in [_start(_fetch_some, files, queue, refused, stop) for _ in range(DOWNLOADS)]:
            thread.join()
        shards = [shard for shard in shards if shard in refused]
        if not shards or stop.wait(pause):
            return
        files.hold(shards).close()  # It makes the cache look for room again at once.
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)


def _fetch_some(
    files: ShardFiles, queue: Iterator[int], refused: set[int], stop: threading.Event
) -> None:
    for shard in queue:
        if stop.is_set():
            return
        try:
            if not files.fetch(shard):
                refused.add(shard)
        except Exception as error:  # If it lasts, the batch that needs this shard raises it.
            _logger.debug("Could not fetch shard %d ahead: %s", shard, error)


def _start(work: Callable[..., None], *arguments: object) -> threading.Thread:
    """As a daemon, so that a program can end in the middle of a download or of an outage."""
    thread = threading.Thread(target=work, args=arguments, name="prefetcher", daemon=True)
    thread.start()
    return thread
