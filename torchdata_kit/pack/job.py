"""The parallel, resumable job behind ``pack_codec`` and ``pack_mels``."""

import contextlib
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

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
from torchdata_kit.pack.tasks import Clip, Loader, StoreClips, divide
from torchdata_kit.storage.location import Location
from torchdata_kit.tensors import Ints

_logger = logging.getLogger("torchdata_kit")


class PackJob:
    """First ``store`` the clips, which workers load and write. Then ``finish`` with the rows.

    A clip is a set of arrays, and a row is an item of the index. Several rows may name one clip.
    """

    def __init__(
        self, dest: Location, *, on_error: str, overwrite: bool, executor: Executor | None
    ) -> None:
        self._skips = require_choice("on_error", on_error, ("raise", "skip")) == "skip"
        check_executor(executor)
        self._executor = executor
        self._destination = Destination(dest, overwrite)
        self._stored = Stored()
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
        folder = self._destination.folder
        started: deque[tuple[int, str]] = deque()

        def tasks() -> Iterator[list[Clip]]:
            for task in divide(clips):
                started.append((len(task), loader.name(task[0])))
                yield task

        store_clips = StoreClips(folder, loader, self._skips)
        outcomes = run_tasks(store_clips, tasks(), self._executor, [folder, *reads])
        with (
            self._destination.watching_rivals(),
            progress_bar("Packing", total) as bar,
            contextlib.closing(outcomes),
        ):
            for outcome in outcomes:
                count, first_name = started.popleft()
                self._stored.extend(outcome.stored, first_name)
                for number, cause in outcome.faults.items():
                    _logger.warning("Skipped a bad item. %s", cause)
                    self._faults[self._clip_count + number] = cause
                self._clip_count += count
                self._kept_shards += len(outcome.stored.shards) * outcome.was_kept
                bar.update(count)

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
        folder, is_stored = self._destination.folder, self._is_stored()
        clips = np.arange(len(rows)) if clips is None else clips
        is_kept = is_stored[clips]
        if not is_kept.any():
            cause = next(iter(self._faults.values()), None)
            why = f"every item is bad. The first: {cause}" if cause else "the source has no items."
            raise DataError(f"No pack was written at {folder}: {why}")
        positions = split_positions(rows["split"]) if positions is None else positions
        storage = self._stored.table().take((np.cumsum(is_stored) - 1)[clips[is_kept]])
        index = build_index(rows.filter(is_kept), positions[is_kept], storage)
        header = self._destination.commit(kind, metadata, self._stored, index)
        skipped = tuple(self._faults[clip] for clip in clips[~is_kept].tolist())
        report = report_on(folder, header, index)
        return replace(report, kept_shards=self._kept_shards, skipped=skipped)

    def _is_stored(self) -> NDArray[np.bool_]:
        is_stored = np.ones(self._clip_count, bool)
        is_stored[list(self._faults)] = False
        return is_stored


def check_apart(source: Location, dest: Location) -> None:
    """Refuse to pack a folder into itself, where the pack would hide later edits of its source."""
    if source == dest:
        raise ConfigError(f"{dest} is the source. A pack needs a folder of its own.")
