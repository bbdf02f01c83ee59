"""One task of a pack job: load a run of clips, write their shard, and leave a receipt."""

import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from math import nan
from typing import Generic, Protocol, TypeVar

import pyarrow as pa

from torchdata_kit.errors import DataError, with_advice
from torchdata_kit.jobs.receipts import read_receipt, task_digest, write_receipt
from torchdata_kit.pack.format import SHARD_BYTES, UNFINISHED, parse_fields, parse_shard
from torchdata_kit.pack.shards import ITEM_OVERHEAD_BYTES, Arrays, ShardWriter, Stored
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read_each
from torchdata_kit.storage.versions import version

Clip = TypeVar("Clip")
Clip_contra = TypeVar("Clip_contra", contravariant=True)
Clip_co = TypeVar("Clip_co", covariant=True)

_FIRST_TASK_BYTES = 1 << 20
_TASKS_PER_SIZE = 8
_CLIPS_PER_LOAD = 32
_RECEIPT_VERSION = 3


class Loader(Protocol[Clip_contra]):
    """Makes clips' arrays. It pickles, with every setting that affects them, as do its clips."""

    def load(self, clips: Sequence[Clip_contra]) -> Sequence[Arrays | DataError]:
        """Each clip's arrays, or what is wrong with it."""

    def files(self, clip: Clip_contra) -> Iterable[Location]:
        """The files that a clip is made from."""

    def name(self, clip: Clip_contra) -> str:
        """What to call a clip in a message."""


class ClipStream(Protocol[Clip_co]):
    """A task whose clips only its worker learns of, by reading a file. It pickles."""

    @property
    def file(self) -> Location:
        """The file that is read."""

    def clips(self) -> Generator[Clip_co, None, pa.Table]:
        """Yield the clips, and then return a table about them for the job's caller."""


class AudioArrays(Arrays):
    """The arrays of a decoded clip, with its length and what the decoder found suspect.

    ``key`` is what ``KnownClips`` will know the clip by, once it has been worked out.
    """

    key: str | None = None

    def __init__(self, arrays: Arrays, seconds: float, warnings: Sequence[str]) -> None:
        super().__init__(arrays)
        self.seconds, self.warnings = seconds, warnings


@dataclass
class Outcome:
    """What became of a task's clips.

    ``seconds`` has each clip's length, or NaN if it was not decoded, and ``keys`` its key if any.
    ``faults`` has the cause for each that was skipped. ``rows`` is what a stream returned.
    """

    stored: Stored
    seconds: list[float] = field(default_factory=list)
    keys: list[str | None] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)
    warnings: dict[int, Sequence[str]] = field(default_factory=dict)
    rows: pa.Table | None = None
    was_kept: bool = False


def divide(clips: Iterable[tuple[Clip, int]]) -> Iterator[list[Clip]]:
    """Group ``(clip, its rough size in bytes)`` into tasks, each of which becomes a shard.

    Tasks start small and double up to a full shard, so that a short job still uses every core.
    The division depends on the clips alone, which keeps a pack's bytes the same on any executor.
    """
    task: list[Clip] = []
    count = total = 0
    limit = min(_FIRST_TASK_BYTES, SHARD_BYTES)
    for clip, clip_bytes in clips:
        task.append(clip)
        total += clip_bytes + ITEM_OVERHEAD_BYTES
        if total >= limit:
            yield task
            task, count, total = [], count + 1, 0
            if count % _TASKS_PER_SIZE == 0:
                limit = min(2 * limit, SHARD_BYTES)
    if task:
        yield task


@dataclass(frozen=True)
class StoreClips(Generic[Clip]):
    """Loads a task's clips and writes them as a shard, unless a receipt shows that this was done.

    It may run twice, even at the same time.
    """

    folder: Location
    loader: Loader[Clip]
    skips_bad_clips: bool

    def __call__(self, clips: list[Clip] | ClipStream[Clip]) -> Outcome:
        if isinstance(clips, list):
            sources = list(
                dict.fromkeys(file for clip in clips for file in self.loader.files(clip))
            )
        else:
            sources = [clips.file]
        versions = [str(each) for each in read_each(sources, version)]
        digest = task_digest(_RECEIPT_VERSION, self.loader, clips, versions)
        receipt = self.folder / UNFINISHED / f"task-{digest}.arrow"
        if result := read_receipt(receipt, self.folder):
            outcome = _parse_outcome(result)
            if self.skips_bad_clips or not outcome.faults:
                return outcome
        outcome = self._store(iter(clips)) if isinstance(clips, list) else self._store_stream(clips)
        if files := [file for shard in outcome.stored.shards for file in shard.values()]:
            write_receipt(receipt, {file.name: file.crc32 for file in files}, _to_bytes(outcome))
        return outcome

    def _store_stream(self, stream: ClipStream[Clip]) -> Outcome:
        rows = None

        def clips() -> Iterator[Clip]:
            nonlocal rows
            rows = yield from stream.clips()

        outcome = self._store(clips())
        outcome.rows = rows
        return outcome

    def _store(self, clips: Iterator[Clip]) -> Outcome:
        # Room to spare, so that a size estimate that is a little low does not leave a sliver.
        writer, outcome = ShardWriter(self.folder, SHARD_BYTES * 3 // 2), Outcome(Stored())
        while some := list(islice(clips, _CLIPS_PER_LOAD)):
            for clip, loaded in zip(some, self.loader.load(some), strict=True):
                number = len(outcome.seconds)
                outcome.seconds.append(loaded.seconds if isinstance(loaded, AudioArrays) else nan)
                outcome.keys.append(loaded.key if isinstance(loaded, AudioArrays) else None)
                if isinstance(loaded, AudioArrays) and loaded.warnings:
                    outcome.warnings[number] = loaded.warnings
                if not isinstance(loaded, DataError):
                    writer.add(loaded, self.loader.name(clip))
                elif self.skips_bad_clips:
                    outcome.faults[number] = str(loaded)
                else:
                    raise with_advice(loaded)
        outcome.stored = writer.finish()
        return outcome


def _to_bytes(outcome: Outcome) -> bytes:
    """The storage table with the facts as its metadata, and then the stream's table if any."""
    stored = outcome.stored
    facts = {
        "fields": {name: asdict(each) for name, each in stored.fields.items()},
        "shards": [{name: asdict(file) for name, file in each.items()} for each in stored.shards],
        "seconds": outcome.seconds,
        "keys": outcome.keys,
        "faults": outcome.faults,
        "warnings": outcome.warnings,
    }
    storage = stored.table().replace_schema_metadata({"facts": json.dumps(facts)})
    sink = pa.BufferOutputStream()
    for table in [storage] if outcome.rows is None else [storage, outcome.rows]:
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
    return bytes(sink.getvalue())


def _parse_outcome(data: bytes) -> Outcome:
    file = pa.BufferReader(data)
    table = pa.ipc.open_stream(file).read_all()
    facts = json.loads(table.schema.metadata[b"facts"])
    fields = parse_fields(facts["fields"])
    shards = [parse_shard(shard, fields) for shard in facts["shards"]]
    return Outcome(
        Stored(fields, shards, [table.replace_schema_metadata()]),
        facts["seconds"],
        facts["keys"],
        {int(number): cause for number, cause in facts["faults"].items()},
        {int(number): texts for number, texts in facts["warnings"].items()},
        pa.ipc.open_stream(file).read_all() if file.tell() < len(data) else None,
        was_kept=True,
    )
