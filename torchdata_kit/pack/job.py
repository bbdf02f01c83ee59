"""The parallel, resumable job behind the packers of codes, mels and waves."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.errors import ConfigError, DataError, require_choice, with_advice
from torchdata_kit.jobs import check_executor, progress_bar, run_tasks
from torchdata_kit.pack.append import Appender
from torchdata_kit.pack.destination import Destination
from torchdata_kit.pack.format import Field
from torchdata_kit.pack.index import build_index, stored_shapes
from torchdata_kit.pack.known_clips import KnownClips
from torchdata_kit.pack.report import PackReport, report_on
from torchdata_kit.pack.rows import split_positions
from torchdata_kit.pack.shards import Arrays, Stored
from torchdata_kit.pack.small_shards import as_one_shard, note_joining, runs_of_shards
from torchdata_kit.pack.tasks import Clip, ClipStream, Loader, Outcome, StoreClips, divide
from torchdata_kit.storage.location import Location
from torchdata_kit.tensors import Ints

T = TypeVar("T")
R = TypeVar("R")

_logger = logging.getLogger("torchdata_kit")
_COMPARED_AT_A_TIME = 32


class PackJob:
    """First ``store`` the clips, which workers load and write. Then ``finish`` with the rows.

    A clip is a set of arrays, and a row is an item of the index. Several rows may name one clip.

    With ``append``, a packer first calls ``check``, and leaves out each row that the pack ``has``.
    ``store_corpus`` does the latter for any corpus of audio.

    Attributes:
        folder: where the pack is written.
        skips_bad_items: whether a bad item is left out. Otherwise it stops the job.
        metadata, fields: those of the pack that is appended to, and otherwise empty.
        warnings: what the decoder found suspect, by the number of the clip.
    """

    def __init__(
        self,
        dest: Location,
        *,
        on_error: str,
        overwrite: bool,
        executor: Executor | None,
        append: bool = False,
    ) -> None:
        if append and overwrite:
            raise ConfigError("Pass either append=True or overwrite=True, not both.")
        self.skips_bad_items = require_choice("on_error", on_error, ("raise", "skip")) == "skip"
        check_executor(executor)
        self._executor = executor
        self._appender = Appender(dest) if append else None
        self._destination = self._appender or Destination(dest, overwrite)
        self.metadata: Mapping[str, Any] = self._appender.metadata if self._appender else {}
        self.fields: Mapping[str, Field] = self._appender.fields if self._appender else {}
        self.folder = self._destination.folder
        self.warnings: dict[int, Sequence[str]] = {}
        self._stored = Stored()
        self._seconds: list[NDArray[np.float64]] = []
        self._keys: list[pa.Array] = []
        self._rejected: dict[int, str] = {}
        self._faults: dict[int, str] = {}
        self._clip_count = self._kept_shards = self._already_packed = 0
        self._skipped: tuple[str, ...] = ()

    def check(self, kind: str, metadata: Mapping[str, Any]) -> None:
        """Refuse, before any work, to append items of another kind or with other settings."""
        if self._appender:
            self._appender.check(kind, metadata)

    def rows_with_known_ids(self, ids: pa.ChunkedArray, rows: Ints) -> Ints:
        """Those of the rows whose id the pack that is appended to has. The others are new."""
        return rows[:0] if self._known is None else rows[self._known.has_ids(ids.take(rows))]

    def has(self, id: str, key: str | None, load: Callable[[], Arrays | DataError]) -> bool:
        """Whether the pack that is appended to has this row, which the report then counts.

        ``load`` gives the clip's arrays as they would be stored. See ``KnownClips.has``.
        """
        if (known := self._known) is None:
            return False

        def array() -> NDArray[Any]:
            if isinstance(arrays := load(), DataError):
                raise arrays
            return arrays[known.array]

        is_packed = known.has(id, key, array)
        self._already_packed += is_packed
        return is_packed

    def has_each(
        self,
        ids: pa.ChunkedArray,
        keys: Sequence[str | None],
        load: Callable[[slice], Sequence[Arrays | DataError]],
    ) -> NDArray[np.bool_]:
        """For each of many rows, whether the pack ``has`` it.

        ``load(some)`` gives the arrays of a slice of the rows. It is called only when needed.
        """

        @lru_cache(maxsize=1)
        def batch(number: int) -> Sequence[Arrays | DataError]:
            return load(slice(number * _COMPARED_AT_A_TIME, (number + 1) * _COMPARED_AT_A_TIME))

        def arrays(row: int) -> Arrays | DataError:
            return batch(row // _COMPARED_AT_A_TIME)[row % _COMPARED_AT_A_TIME]

        rows = enumerate(zip(ids, keys, strict=True))
        return np.array(
            [self.has(id.as_py(), key, partial(arrays, n)) for n, (id, key) in rows], bool
        )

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
        """Run other work, such as listing a tar, on the job's executor, and give its results."""
        return iter(list(run_tasks(task, inputs, self._executor, reads)))

    def reject(self, clip: int, fault: str) -> None:
        """Treat a clip as bad, even if it has been stored already."""
        self.raise_unless_skipping(fault)
        if clip not in self._faults:
            _logger.warning("Skipped a bad item. %s", fault)
            self._rejected[clip] = fault

    def seconds(self) -> NDArray[np.float64]:
        """Each clip's decoded length, or NaN if it is no audio or was skipped."""
        return np.concatenate([np.empty(0), *self._seconds])

    def keys(self) -> pa.ChunkedArray:
        """The key by which an append will know each clip, or null if its loader gave none."""
        return pa.chunked_array(self._keys, pa.string())

    def raise_unless_skipping(self, fault: str) -> None:
        """Stop the job for a bad clip that was found outside a task, unless it skips bad items."""
        if not self.skips_bad_items:
            raise with_advice(fault)

    def shapes(self, name: str, axes: int) -> Ints:
        """``[clips, axes]``: the shape of each clip's array, or -1s if the clip was skipped."""
        shapes, stored = np.full((self._clip_count, axes), -1), self._stored
        if stored.tables:
            shapes[self._is_stored()] = stored_shapes(stored.table(), name, stored.fields[name])
        return shapes

    def join_small_shards(self) -> None:
        """Write what has been stored again as full shards. The commit deletes the small ones."""
        if len(self._stored.shards) < 2:
            return
        joined, runs = Stored(), runs_of_shards(self._stored)
        with self._destination.watching_rivals():
            for shard in self.run(partial(as_one_shard, self.folder), runs, [self.folder]):
                joined.extend(shard, self.folder)
            note_joining(self.folder, self._stored, joined)
        self._stored = joined

    def finish(
        self,
        kind: str,
        metadata: Mapping[str, Any],
        rows: pa.Table,
        clips: Ints | None = None,
        positions: Ints | None = None,
    ) -> PackReport:
        """Build the index of these rows, as ``items`` does, and ``commit`` the pack."""
        return self.commit(kind, metadata, *self.items(rows, clips, positions))

    def items(
        self, rows: pa.Table, clips: Ints | None = None, positions: Ints | None = None
    ) -> tuple[Stored, pa.Table]:
        """The shards, and the index of ``rows``, whose first columns are ``id`` and ``split``.

        ``clips[i]`` is the number of row ``i``'s clip, and defaults to ``i``. Rows whose clip was
        skipped are left out, but still count in the others' ``positions``, which default to each
        row's place in its split. Only an append to a standing pack may have no items.
        """
        clips = np.arange(len(rows)) if clips is None else clips
        faults = self._faults | self._rejected
        is_kept = ~np.isin(clips, list(faults))
        self._skipped = tuple(faults[clip] for clip in clips[~is_kept].tolist())
        if not is_kept.any():
            if self.fields:
                return Stored(), pa.table({})
            cause = next(iter(faults.values()), None)
            why = f"every item is bad. The first: {cause}" if cause else "the source has no items."
            raise DataError(f"No pack was written at {self.folder}: {why}")
        for place, name in enumerate(("id", "split")):
            rows = rows.set_column(place, name, rows[name].cast(pa.string()))
        positions = split_positions(rows["split"]) if positions is None else positions
        storage = self._stored.table().take((np.cumsum(self._is_stored()) - 1)[clips[is_kept]])
        return self._stored, build_index(rows.filter(is_kept), positions[is_kept], storage)

    def commit(
        self, kind: str, metadata: Mapping[str, Any], stored: Stored, index: pa.Table
    ) -> PackReport:
        """Publish the pack of these items, or add them to the one that is appended to."""
        if isinstance(self._destination, Appender):
            report = self._destination.commit(kind, metadata, stored, index)
            report = replace(report, appended=len(index), already_packed=self._already_packed)
        else:
            header = self._destination.commit(kind, metadata, stored, index)
            report = report_on(self.folder, header, index)
        return replace(report, kept_shards=self._kept_shards, skipped=self._skipped)

    @cached_property
    def _known(self) -> KnownClips | None:
        return self._appender.known_clips() if self._appender else None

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

        store_clips = StoreClips(self.folder, loader, self.skips_bad_items)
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
                self._keys.append(pa.array(outcome.keys, pa.string()))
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
