"""Fetch a machine's next window of shards while its current one trains.

Every rank runs a prefetcher, and they never talk. Each holds the same two windows in the cache,
whose locks see to it that a shard is downloaded once. A window's room is free when the last process
on the machine has let go of it, so a prefetcher that finds no room tries again.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torchdata_kit.batching.dataset import BatchedDataset, shard_files_of
from torchdata_kit.batching.shard_files import DOWNLOADS, ShardFiles
from torchdata_kit.sampling.progress import Pass, Progress
from torchdata_kit.sampling.state import Position
from torchdata_kit.sampling.windows import Window

_logger = logging.getLogger("torchdata_kit")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 2.0


class Prefetcher:
    """Holds and fetches two windows for a loader, until it is stopped or collected."""

    def __init__(self, dataset: BatchedDataset, progress: Progress) -> None:
        self._dataset, self._progress = dataset, progress
        self._windows: list[Window] = []
        self._end: Callable[[], object] | None = None
        self._next_epoch: tuple[int, list[Window]] | None = None  # with its first window

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts idle."""
        return Prefetcher, (self._dataset, self._progress)

    def leave_reading_to_workers(self) -> None:
        """Let go of what this process has read itself, which would never leave the cache."""
        shard_files_of(self._dataset).leave()

    def follow(self, current: Pass, step: int) -> None:
        """Go on to the windows that come from this step of a pass, or in the epoch after it."""
        if len(windows := current.windows_left(step, 2)) < 2:
            windows += self._first_window_of(current.start.epoch + 1)
        if windows == self._windows:
            return
        # Each rank starts on its own share of a window, so that they do not queue for one shard.
        ranks = self._progress.planner.settings.local_ranks
        own = slice(self._progress.rank % ranks, None, ranks)
        shards = list(dict.fromkeys(n for each in windows for n in each.shards[own] + each.shards))
        files, stop = shard_files_of(self._dataset), threading.Event()
        hold = files.hold(shards)
        hold.callback(stop.set)
        self.stop()
        self._windows, self._end = windows, weakref.finalize(self, hold.close)
        _start(_fetch_all, files, shards, stop)

    def stop(self) -> None:
        """Let go of all shards. A download that has begun is finished in the background."""
        if self._end:
            self._end()
        self._windows, self._end = [], None

    def _first_window_of(self, epoch: int) -> list[Window]:
        if self._next_epoch is None or self._next_epoch[0] != epoch:
            self._next_epoch = epoch, list(islice(self._progress.windows(Position(epoch)), 1))
        return self._next_epoch[1]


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
