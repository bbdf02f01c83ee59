"""Cut a job into shards and parts, and run their tasks in a safe order."""

import contextlib
import logging
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import islice, takewhile

from torchdata_kit.errors import DataError
from torchdata_kit.images.rows import Entry
from torchdata_kit.images.shards import (
    INCOMPLETE,
    ImageShard,
    ImageTasks,
    Part,
)
from torchdata_kit.jobs import progress_bar, run_tasks
from torchdata_kit.storage.publishing import write

_logger = logging.getLogger("torchdata_kit")
# A task ends with the row that brings it to this many files: a fraction of a second's work.
_FILES_PER_PART = 16
_JOINING_THREADS = 4


def plan_shards(entries: Sequence[Entry], max_image: int) -> list[ImageShard]:
    """The shards and their parts, which do not depend on the number of workers."""
    return [
        ImageShard(f"{number:04d}.tsv", list(_in_parts(entries[start : start + max_image])))
        for number, start in enumerate(range(0, len(entries), max_image))
    ]


class ShardJob:
    """Hands out the tasks, and knows each encoded shard's parts."""

    def __init__(self, writer: ImageTasks, executor: Executor | None) -> None:
        self.writer = writer
        self.executor = executor
        self.touches = (writer.data_dir, writer.output_dir)
        self.done: dict[str, list[Part]] = {}
        self.fault: str | None = None

    def keep_finished(self, shards: Sequence[ImageShard]) -> None:
        """Count as done those that an earlier run made from the same files."""
        found = run_tasks(self.writer.finished_parts, shards, self.executor, self.touches)
        with progress_bar("Checking shards", len(shards), "shard") as bar:
            for shard, parts in zip(shards, found, strict=True):
                bar.update()
                if parts is not None:
                    self.done[shard.name] = parts

    def write(self, shards: Sequence[ImageShard], joiner: Executor | None, hold_back: bool) -> None:
        """Join each shard while later ones are encoded; or, with ``hold_back``, after them all."""
        wanted = [shard for shard in shards if shard.name not in self.done]
        with (
            ThreadPoolExecutor(_JOINING_THREADS) as threads,
            contextlib.closing(self._encode(wanted)) as parts,
        ):
            ready = self._ready(wanted, parts, hold_back)
            for _ in run_tasks(self.writer.join_parts, ready, joiner or threads):
                pass
        if self.fault:
            raise DataError(self.fault)

    def _encode(self, shards: Sequence[ImageShard]) -> Generator[Part, None, None]:
        """Yield parts in order, up to a fault.

        A fault lets the tasks under way end, since a cluster cannot stop them, and they would
        write after the clean-up.
        """
        batches = [entries for shard in shards for entries in shard.parts]
        started = takewhile(lambda _: not self.fault, batches)
        written = run_tasks(self.writer.write_part, started, self.executor, self.touches)
        with contextlib.closing(written), progress_bar("Packing", sum(map(len, batches))) as bar:
            for part, entries in zip(written, batches, strict=False):
                if part.skipped and self.writer.on_error == "raise" and not self.fault:
                    self.fault = f'{part.skipped[0]} Repair it, or pass on_error="skip".'
                if not self.fault:
                    for cause in part.skipped:
                        _logger.warning("Skipped a row. %s", cause)
                    bar.update(len(entries))
                    yield part

    def _ready(
        self, shards: Sequence[ImageShard], parts: Iterator[Part], hold_back: bool
    ) -> Iterator[tuple[str, list[Part]]]:
        """Yield the shards whose parts are written. None comes before the first good row."""
        waiting: list[str] = []
        has_rows, is_marked = bool(self.done), False
        for shard in shards:
            self.done[shard.name] = own = list(islice(parts, len(shard.parts)))
            if self.fault:
                return
            has_rows |= sum(len(part.skipped) for part in own) < sum(map(len, shard.parts))
            waiting.append(shard.name)
            if has_rows and (not hold_back or shard is shards[-1]):
                if not is_marked:
                    write(self.writer.output_dir / INCOMPLETE, b"Pack again to finish.\n")
                    is_marked = True
                yield from ((name, self.done[name]) for name in waiting)
                waiting.clear()
        if not has_rows:
            cause = self.done[shards[0].name][0].skipped[0]
            self.fault = f"Every row of {self.writer.data_dir} is bad. The first: {cause}"


def _in_parts(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    start = files = 0
    for stop, entry in enumerate(entries, 1):
        files += 1 + 2 * len(entry.seeds)
        if files >= _FILES_PER_PART or stop == len(entries):
            yield list(entries[start:stop])
            start, files = stop, 0
