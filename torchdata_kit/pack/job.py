"""The parallel, resumable job behind ``pack_codec`` and ``pack_mels``."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.errors import ConfigError, DataError, require_choice, with_advice
from torchdata_kit.jobs import check_executor, progress_bar, run_tasks
from torchdata_kit.pack.destination import Destination
from torchdata_kit.pack.index import build_index, stored_shapes
from torchdata_kit.pack.report import PackReport, report_on
from torchdata_kit.pack.rows import split_positions
from torchdata_kit.pack.shards import Stored
from torchdata_kit.pack.tasks import Clip, ClipStream, Loader, Outcome, StoreClips, divide
from torchdata_kit.storage.location import Location
from torchdata_kit.tensors import Ints

T = TypeVar("T")
R = TypeVar("R")

_logger = logging.getLogger("torchdata_kit")


class PackJob:
    """First ``store`` the clips, which workers load and write. Then ``finish`` with the rows.

    A clip is a set of arrays, and a row is an item of the index. Several rows may name one clip.

    Attributes:
        folder: where the pack is written.
        warnings: what the decoder found suspect, by the number of the clip.
    """

    def __init__(
        self, dest: Location, *, on_error: str, overwrite: bool, executor: Executor | None
    ) -> None:
        self._skips = require_choice("on_error", on_error, ("raise", "skip")) == "skip"
        check_executor(executor)
        self._executor = executor
        self._destination = Destination(dest, overwrite)
        self.folder = self._destination.folder
        self.warnings: dict[int, Sequence[str]] = {}
        self._stored = Stored()
        self._seconds: list[NDArray[np.float64]] = []
        self._rejected: dict[int, str] = {}
        self._faults: dict[int, str] = {}
        self._clip_count = self._kept_shards = 0

    def store(
        self,
        loader: Loader[Clip],
        clips: Iterable[tuple[Clip, int]],
        *,
        total: int | None = None,
        reads: Iterable[Location] = (),
    ) -> None:
        """Store each ``(clip, its rough stored size in bytes)``, taking them lazily.

        ``reads`` are the folders that the loader reads from, which every worker must see.
        """
        self.store_tasks(loader, divide(clips), total=total, reads=reads)

    def store_tasks(
        self,
        loader: Loader[Clip],
        tasks: Iterable[list[Clip]],
        *,
        total: int | None = None,
        reads: Iterable[Location] = (),
    ) -> None:
        """Like ``store``, for clips that the caller has divided into tasks."""
        named = ((task, loader.name(task[0])) for task in tasks)
        for _ in self._outcomes(loader, named, total, reads):
            pass

    def store_streams(
        self, loader: Loader[Clip], streams: Sequence[ClipStream[Clip]]
    ) -> Generator[pa.Table, None, None]:
        """Store each stream's clips in a task of its own, and yield the table that it returns."""
        named = ((stream, str(stream.file)) for stream in streams)
        outcomes = self._outcomes(loader, named, None, [stream.file for stream in streams])
        with contextlib.closing(outcomes):
            yield from (outcome.rows for outcome in outcomes)

    def run(
        self, task: Callable[[T], R], inputs: Iterable[T], reads: Sequence[Location]
    ) -> Iterator[R]:
        """The results of other work, which is done where the job's tasks are."""
        return iter(list(run_tasks(task, inputs, self._executor, reads)))

    def reject(self, clip: int, fault: str) -> None:
        """Treat a clip as bad, even if it has been stored already."""
        self.report(fault)
        if clip not in self._faults:
            _logger.warning("Skipped a bad item. %s", fault)
            self._rejected[clip] = fault

    def seconds(self) -> NDArray[np.float64]:
        """Each clip's decoded length, or NaN if it is no audio or was skipped."""
        return np.concatenate([np.empty(0), *self._seconds])

    def report(self, fault: str) -> None:
        """Stop at once for a bad clip that was found before its task, unless such are skipped."""
        if not self._skips:
            raise with_advice(fault)

    def shapes(self, name: str, axes: int) -> Ints:
        """``[clips, axes]``: the shape of each clip's array, or -1s if the clip was skipped."""
        shapes, stored = np.full((self._clip_count, axes), -1), self._stored
        if stored.tables:
            shapes[self._is_stored()] = stored_shapes(stored.table(), name, stored.fields[name])
        return shapes

    def finish(
        self,
        kind: str,
        metadata: Mapping[str, Any],
        rows: pa.Table,
        clips: Ints | None = None,
        positions: Ints | None = None,
    ) -> PackReport:
        """Commit the pack. ``rows`` start with the string columns ``id`` and ``split``.

        ``clips[i]`` is the number of row ``i``'s clip, and defaults to ``i``. Rows whose clip was
        skipped are left out, but still count in the others' ``positions``, which default to each
        row's place in its split.
        """
        folder, is_stored = self.folder, self._is_stored()
        clips = np.arange(len(rows)) if clips is None else clips
        faults = self._faults | self._rejected
        is_kept = ~np.isin(clips, list(faults))
        if not is_kept.any():
            cause = next(iter(faults.values()), None)
            why = f"every item is bad. The first: {cause}" if cause else "the source has no items."
            raise DataError(f"No pack was written at {folder}: {why}")
        for place, name in enumerate(("id", "split")):
            rows = rows.set_column(place, name, rows[name].cast(pa.string()))
        positions = split_positions(rows["split"]) if positions is None else positions
        storage = self._stored.table().take((np.cumsum(is_stored) - 1)[clips[is_kept]])
        index = build_index(rows.filter(is_kept), positions[is_kept], storage)
        header = self._destination.commit(kind, metadata, self._stored, index)
        skipped = tuple(faults[clip] for clip in clips[~is_kept].tolist())
        report = report_on(folder, header, index)
        return replace(report, kept_shards=self._kept_shards, skipped=skipped)

    def _outcomes(
        self,
        loader: Loader[Clip],
        tasks: Iterable[tuple[list[Clip] | ClipStream[Clip], str]],
        total: int | None,
        reads: Iterable[Location],
    ) -> Generator[Outcome, None, None]:
        """Run each ``(task, its name)``, and take note of its outcome before yielding it."""
        names: deque[str] = deque()

        def started() -> Iterator[list[Clip] | ClipStream[Clip]]:
            for task, name in tasks:
                names.append(name)
                yield task

        store_clips = StoreClips(self.folder, loader, self._skips)
        outcomes = run_tasks(store_clips, started(), self._executor, [self.folder, *reads])
        with (
            self._destination.watching_rivals(),
            progress_bar("Packing", total) as bar,
            contextlib.closing(outcomes),
        ):
            for outcome in outcomes:
                first = self._clip_count
                self._stored.extend(outcome.stored, names.popleft())
                for number, cause in outcome.faults.items():
                    _logger.warning("Skipped a bad item. %s", cause)
                    self._faults[first + number] = cause
                self.warnings |= {first + n: texts for n, texts in outcome.warnings.items()}
                self._seconds.append(np.array(outcome.seconds))
                self._clip_count += len(outcome.seconds)
                self._kept_shards += len(outcome.stored.shards) * outcome.was_kept
                bar.update(len(outcome.seconds))
                yield outcome

    def _is_stored(self) -> NDArray[np.bool_]:
        is_stored = np.ones(self._clip_count, bool)
        is_stored[list(self._faults)] = False
        return is_stored


def check_apart(source: Location, dest: Location) -> None:
    """Refuse to pack a folder into itself, where the pack would hide later edits of its source."""
    if source == dest:
        raise ConfigError(f"{dest} is the source. A pack needs a folder of its own.")
