"""One task of a pack job: load a run of clips, write their shard, and leave a receipt."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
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

_FIRST_TASK_BYTES = 1 << 20
_TASKS_PER_SIZE = 8
_CLIPS_PER_LOAD = 32


class Loader(Protocol[Clip_contra]):
    """Makes clips' arrays. It pickles, with every setting that affects them, as do its clips."""

    def load(self, clips: Sequence[Clip_contra]) -> Sequence[Arrays | DataError]:
        """Each clip's arrays, or what is wrong with it."""

    def files(self, clip: Clip_contra) -> Iterable[Location]:
        """The files that a clip is made from."""

    def name(self, clip: Clip_contra) -> str:
        """What to call a clip in a message."""


@dataclass
class Outcome:
    """What became of a task's clips. ``faults`` has the cause for each that was skipped."""

    stored: Stored
    faults: dict[int, str] = field(default_factory=dict)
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
    """The task itself. It may run twice, even at the same time."""

    folder: Location
    loader: Loader[Clip]
    skips_bad_clips: bool

    def __call__(self, clips: list[Clip]) -> Outcome:
        sources = list(dict.fromkeys(file for clip in clips for file in self.loader.files(clip)))
        versions = [str(each) for each in read_each(sources, version)]
        digest = task_digest(self.loader, clips, versions)
        receipt = self.folder / UNFINISHED / f"task-{digest}.arrow"
        if result := read_receipt(receipt, self.folder):
            outcome = _parse_outcome(result)
            if self.skips_bad_clips or not outcome.faults:
                return outcome
        outcome = self._store(clips)
        if files := [file for shard in outcome.stored.shards for file in shard.values()]:
            write_receipt(receipt, {file.name: file.crc32 for file in files}, _to_bytes(outcome))
        return outcome

    def _store(self, clips: list[Clip]) -> Outcome:
        # Room to spare, so that a size estimate that is a little low does not leave a sliver.
        writer, faults = ShardWriter(self.folder, SHARD_BYTES * 3 // 2), {}
        for first in range(0, len(clips), _CLIPS_PER_LOAD):
            some = clips[first : first + _CLIPS_PER_LOAD]
            for number, loaded in enumerate(self.loader.load(some), first):
                if not isinstance(loaded, DataError):
                    writer.add(loaded, self.loader.name(clips[number]))
                elif self.skips_bad_clips:
                    faults[number] = str(loaded)
                else:
                    raise with_advice(loaded)
        return Outcome(writer.finish(), faults)


def _to_bytes(outcome: Outcome) -> bytes:
    stored = outcome.stored
    facts = {
        "fields": {name: asdict(each) for name, each in stored.fields.items()},
        "shards": [{name: asdict(file) for name, file in each.items()} for each in stored.shards],
        "faults": outcome.faults,
    }
    table = pa.concat_tables(stored.tables).replace_schema_metadata({"facts": json.dumps(facts)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return bytes(sink.getvalue())


def _parse_outcome(data: bytes) -> Outcome:
    table = pa.ipc.open_stream(data).read_all()
    facts = json.loads(table.schema.metadata[b"facts"])
    fields = parse_fields(facts["fields"])
    shards = [parse_shard(shard, fields) for shard in facts["shards"]]
    faults = {int(number): cause for number, cause in facts["faults"].items()}
    return Outcome(Stored(fields, shards, [table.replace_schema_metadata()]), faults, was_kept=True)
