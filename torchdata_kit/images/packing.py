"""Pack InstructPix2Pix image pairs into TSV shards."""

import contextlib
import logging
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice

from torchdata_kit.errors import ConfigError, DataError, require_choice, require_int
from torchdata_kit.images.rows import Entry, parse_seeds
from torchdata_kit.images.shards import (
    INCOMPLETE,
    PART_SUFFIX,
    RECEIPT_SUFFIX,
    EncodedShard,
    ImageTasks,
    Part,
    remove_leftovers,
    shard_names,
)
from torchdata_kit.jobs import check_executor, collect, local_workers, progress_bar, run_tasks
from torchdata_kit.storage.location import Location, PathLike, StorageOptions
from torchdata_kit.storage.publishing import remove, write
from torchdata_kit.storage.reading import is_file, listing, read

_logger = logging.getLogger("torchdata_kit")
# A part ends with the row that brings it to this many files: a fraction of a second's work.
_FILES_PER_PART = 16
_JOINING_THREADS = 4


@dataclass(frozen=True)
class ImagePairReport:
    """What ``pack_image_pairs`` wrote. ``kept`` counts the shards that an earlier run finished."""

    output_dir: str
    shards: int
    rows: int
    images: int
    kept: int
    skipped: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"Packed {self.rows:,} rows ({self.images:,} images) into {self.shards:,} shards in "
            f"{self.output_dir}."
            + (f" Kept {self.kept:,} shards from an earlier run." if self.kept else "")
            + (f" Skipped {len(self.skipped):,} bad rows." if self.skipped else "")
        )


def pack_image_pairs(
    data_dir: PathLike,
    output_dir: PathLike,
    *,
    max_image: int = 1000,
    num_process: int | None = None,
    size: int = 512,
    image_format: str = "png",
    on_error: str = "raise",
    overwrite: bool = False,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> ImagePairReport:
    """Write ``0000.tsv``, ``0001.tsv``, ..., each with the rows of ``max_image`` entries.

    A row has an entry's two prompts, then its images in base64, their shorter side ``size``
    long. ``image_format="jpeg"`` stores an upright RGB JPEG of that size as it is. After a kill
    or a failure, the same call keeps the shards that were finished.
    """
    max_image = require_int("max_image", max_image, 1)
    check_executor(executor)
    if num_process is not None:
        num_process = require_int("num_process", num_process, 1)
        if executor is not None:
            raise ConfigError("Pass num_process or an executor, not both.")
    data, output = Location.of(data_dir, storage_options), Location.of(output_dir, storage_options)
    size = require_int("size", size, 1)
    image_format = require_choice("image_format", image_format, ("png", "jpeg"))
    skips_bad_rows = require_choice("on_error", on_error, ("raise", "skip")) == "skip"
    tasks = ImageTasks(data, output, size, image_format, skips_bad_rows)
    entries = parse_seeds(read(data / "seeds.json"), data / "seeds.json")
    plan = {  # Each shard's name, and the entries of each of its parts.
        f"{number:04d}.tsv": list(_divide(entries[start : start + max_image]))
        for number, start in enumerate(range(0, len(entries), max_image))
    }

    existing = shard_names(listing(output))
    is_finished = bool(existing) and not is_file(output / INCOMPLETE)
    if is_finished and not overwrite:
        remove_leftovers(output, RECEIPT_SUFFIX)  # A run may have been killed while it tidied up.
        raise FileExistsError(f"{output / existing[0]} exists. To replace it, pass overwrite=True.")
    remove_leftovers(output)
    count = min(num_process or 0, sum(map(len, plan.values())))
    try:
        with local_workers(count, [data, output]) if count else contextlib.nullcontext() as pool:
            workers = executor or pool
            earlier = [(name, plan[name]) for name in existing if name in plan and not is_finished]
            checks = run_tasks(tasks.find_finished, earlier, workers, [data, output])
            kept = dict(filter(None, collect(checks, "Checking shards", len(earlier), "shard")))
            wanted = {name: parts for name, parts in plan.items() if name not in kept}
            with contextlib.closing(_encode(tasks, wanted, workers)) as encoded:
                shards = kept | _join(tasks, encoded, kept, executor, is_replacing=is_finished)
    except Exception as error:
        if not isinstance(error, ConnectionError):  # Cleaning up would wait out the outage again.
            with contextlib.suppress(OSError):
                remove_leftovers(output, PART_SUFFIX)
        raise
    for name in existing:
        if name not in plan:
            remove(output / name)
    remove(output / INCOMPLETE)
    remove_leftovers(output, PART_SUFFIX, RECEIPT_SUFFIX)

    parts = [part for name in plan for part in shards[name]]
    skipped = tuple(cause for part in parts for cause in part.skipped)
    rows, images = sum(part.rows for part in parts), sum(part.images for part in parts)
    return ImagePairReport(str(output), len(plan), rows, images, len(kept), skipped)


def _divide(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Cut a shard's entries into parts, in a way that does not depend on the workers."""
    start = files = 0
    for stop, entry in enumerate(entries, 1):
        files += 1 + 2 * len(entry.seeds)
        if files >= _FILES_PER_PART or stop == len(entries):
            yield list(entries[start:stop])
            start, files = stop, 0


def _encode(
    tasks: ImageTasks, plan: dict[str, list[list[Entry]]], executor: Executor | None
) -> Generator[EncodedShard, None, None]:
    """Write the parts, and yield each shard's name and parts as soon as it has them all."""
    inputs = [entries for planned_parts in plan.values() for entries in planned_parts]
    written = run_tasks(tasks.write_part, inputs, executor, [tasks.data_dir, tasks.output_dir])
    with contextlib.closing(written), progress_bar("Packing", sum(map(len, inputs))) as bar:
        for name, planned_parts in plan.items():
            parts = []
            for part in islice(written, len(planned_parts)):
                for cause in part.skipped:
                    _logger.warning("Skipped a row. %s", cause)
                bar.update(part.rows + len(part.skipped))
                parts.append(part)
            yield name, parts


def _join(
    tasks: ImageTasks,
    encoded: Iterator[EncodedShard],
    kept: dict[str, list[Part]],
    executor: Executor | None,
    is_replacing: bool,
) -> dict[str, list[Part]]:
    """Publish each shard while later ones are still being encoded.

    None is published before the first good row. If the shards replace those of a finished job,
    none is published before every row is encoded, so that a bad row leaves the old ones alone.
    """
    waiting = []
    has_rows = any(part.rows for parts in kept.values() for part in parts)
    for name, parts in encoded:
        waiting.append((name, parts))
        has_rows |= any(part.rows for part in parts)
        if has_rows and not is_replacing:
            break
    if not has_rows:
        _, parts = min([*kept.items(), *waiting])
        raise DataError(f"Every row of {tasks.data_dir} is bad. The first: {parts[0].skipped[0]}")
    write(tasks.output_dir / INCOMPLETE, b"Pack again to finish.\n")
    with ThreadPoolExecutor(_JOINING_THREADS) as threads:
        return dict(run_tasks(tasks.join_parts, chain(waiting, encoded), executor or threads))
