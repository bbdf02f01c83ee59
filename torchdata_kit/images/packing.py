"""Pack InstructPix2Pix image pairs into TSV shards."""

import contextlib
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

from torchdata_kit.errors import ConfigError, require_choice, require_int
from torchdata_kit.images.job import ShardJob, plan_shards
from torchdata_kit.images.rows import parse_seeds
from torchdata_kit.images.shards import (
    INCOMPLETE,
    ImageShard,
    ImageTasks,
    clear_work,
    remove_drafts,
    remove_receipts,
    shard_names,
)
from torchdata_kit.jobs import check_executor, local_processes
from torchdata_kit.storage.location import Location, PathLike, StorageOptions
from torchdata_kit.storage.publishing import remove
from torchdata_kit.storage.reading import is_file, listing, read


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
    writer = ImageTasks(
        Location.of(data_dir, storage_options),
        Location.of(output_dir, storage_options),
        require_int("size", size, 1),
        require_choice("image_format", image_format, ("png", "jpeg")),
        require_choice("on_error", on_error, ("raise", "skip")),
    )
    seeds, output = writer.data_dir / "seeds.json", writer.output_dir
    entries = parse_seeds(read(seeds), seeds)
    shards = plan_shards(entries, max_image)

    existing = shard_names(listing(output))
    is_finished = bool(existing) and not is_file(output / INCOMPLETE)
    if is_finished and not overwrite:
        remove_receipts(output)  # A run may have been killed while it tidied up.
        raise FileExistsError(f"{output / existing[0]} exists. To replace it, pass overwrite=True.")
    remove_drafts(output)
    try:
        with _workers(writer, shards, num_process) as workers:
            job = ShardJob(writer, executor or workers)
            job.keep_finished([shard for shard in shards if shard.name in existing])
            kept = len(job.done)
            job.write(shards, executor, hold_back=is_finished)
    except Exception as error:
        if not isinstance(error, ConnectionError):  # Cleaning up would wait out the outage again.
            with contextlib.suppress(OSError):
                clear_work(output)
        raise
    for name in existing:
        if name not in job.done:
            remove(output / name)
    remove(output / INCOMPLETE)
    clear_work(output)

    parts = [part for shard in shards for part in job.done[shard.name]]
    skipped = tuple(cause for part in parts for cause in part.skipped)
    images = sum(part.images for part in parts)
    rows = len(entries) - len(skipped)
    return ImagePairReport(str(output), len(shards), rows, images, kept, skipped)


def _workers(
    writer: ImageTasks, shards: Sequence[ImageShard], num_process: int | None
) -> contextlib.AbstractContextManager[Executor | None]:
    """The pool that ``num_process`` asks for, with no more workers than there are tasks."""
    if num_process is None:
        return contextlib.nullcontext()
    count = min(num_process, sum(len(shard.parts) for shard in shards))
    is_private = writer.data_dir.is_private or writer.output_dir.is_private
    if count == 1 or is_private or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(count)
    return local_processes(count)
