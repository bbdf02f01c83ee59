"""Join the chunks that generation jobs pushed as branches of a Hugging Face dataset."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torchdata_kit.errors import ConfigError, DataError, require_extra, require_int
from torchdata_kit.jobs import collect, run_tasks
from torchdata_kit.merging.revision_chunks import Chunk, select_chunks
from torchdata_kit.merging.revision_hub import list_branches, load_chunk, push
from torchdata_kit.storage.location import Location, PathLike, StorageOptions
from torchdata_kit.storage.publishing import publish

_KNOWN_SIZES = {"MATH-500": 500, "lighteval_MATH": 5000}


@dataclass(frozen=True)
class RevisionMergeReport:
    """What ``merge_dataset_revisions`` merged.

    ``revisions`` maps each branch to its commit, in row order. ``destination`` is the pushed
    commit's URL or the Parquet file, and ``None`` in a dry run. ``dataset`` is the result.
    """

    dataset_name: str
    config: str
    split: str
    rows: int
    revisions: dict[str, str]
    destination: str | None
    dry_run: bool
    dataset: Any = field(repr=False, compare=False)

    def __str__(self) -> str:
        lines = [
            f"{'Would merge' if self.dry_run else 'Merged'} {len(self.revisions):,} branches of "
            f"{self.dataset_name} into {self.config} ({self.rows:,} {self.split} rows):",
            *(f"  {commit[:8]}  {branch}" for branch, commit in self.revisions.items()),
        ]
        return "\n".join(lines if self.dry_run else [*lines, f"Saved as {self.destination}"])


def merge_dataset_revisions(
    dataset_name: str,
    *,
    dataset_split: str = "train",
    filter_strings: Iterable[str] = (),
    hub_dataset_private: bool = False,
    unique_column: str | None = "problem",
    expected_rows: int | None = None,
    output: PathLike | None = None,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> RevisionMergeReport:
    """Join the branches ``<config>--chunk-<start>_<stop>`` whose names contain every filter.

    The result is pushed to the main branch as ``<config>``, or written as the Parquet file
    ``output``. Every check comes first, and a dry run makes them all.
    """
    filters = [filter_strings] if isinstance(filter_strings, str) else list(filter_strings)
    if not all(isinstance(each, str) for each in (dataset_name, dataset_split, *filters)):
        raise ConfigError("dataset_name, dataset_split and each of filter_strings must be text.")
    if expected_rows is not None:
        expected_rows = require_int("expected_rows", expected_rows, 1)
    file = None if output is None else Location.of(output, storage_options)

    config, chunks = select_chunks(dataset_name, list_branches(dataset_name), filters)
    if expected_rows is None:
        expected_rows = next((rows for name, rows in _KNOWN_SIZES.items() if name in config), None)
    downloads = run_tasks(partial(load_chunk, dataset_name, dataset_split), chunks, None)
    loaded = collect(downloads, "Loading branches", len(chunks), "branch")
    _check_counts(config, chunks, loaded, expected_rows)
    _check_columns(chunks, loaded)
    if unique_column:
        _check_unique(unique_column, chunks, loaded)
    merged = require_extra("datasets", "hub").concatenate_datasets(loaded)

    if dry_run:
        destination = None
    elif file is None:
        destination = push(merged, dataset_name, config, dataset_split, hub_dataset_private)
    else:
        with publish(file) as stream:
            merged.to_parquet(stream)
        destination = str(file)
    revisions = {chunk.branch: chunk.commit for chunk in chunks}
    return RevisionMergeReport(
        dataset_name, config, dataset_split, len(merged), revisions, destination, dry_run, merged
    )


def _check_counts(
    config: str, chunks: Sequence[Chunk], loaded: Sequence[Any], expected: int | None
) -> None:
    total = sum(map(len, loaded))
    faults = []
    if expected not in (None, total):
        faults.append(f"it has {total:,} rows, but should have {expected:,}")
    for chunk, dataset in zip(chunks, loaded, strict=True):
        if chunk.rows is None or len(dataset) == len(chunk.rows):
            continue
        # The last job's range may reach past the end of the data, if we know where that is.
        if not (chunk is chunks[-1] and len(dataset) < len(chunk.rows) and total == expected):
            faults.append(f"{chunk.branch} has {len(dataset):,} rows, not {len(chunk.rows):,}")
    if faults:
        raise DataError(
            f"Cannot merge {config}: {'; '.join(faults)}. Run the missing rows, or pass "
            "expected_rows if the total is right."
        )


def _check_columns(chunks: Sequence[Chunk], loaded: Sequence[Any]) -> None:
    """Refuse chunks whose columns differ in name or type. A column of ``None`` fits any type."""
    untyped = require_extra("datasets", "hub").Value("null")
    typed: dict[str, tuple[str, Any]] = {}
    for chunk, dataset in zip(chunks, loaded, strict=True):
        if set(dataset.column_names) != set(loaded[0].column_names):
            raise DataError(
                f"The columns differ: {chunks[0].branch} has {loaded[0].column_names}, but "
                f"{chunk.branch} has {dataset.column_names}. Run one of them again."
            )
        for column, kind in dataset.features.items():
            if kind != untyped and typed.setdefault(column, (chunk.branch, kind))[1] != kind:
                branch, first = typed[column]
                raise DataError(
                    f"The columns differ: {column!r} is {first} in {branch}, but {kind} in "
                    f"{chunk.branch}. Run one of them again."
                )


def _check_unique(column: str, chunks: Sequence[Chunk], loaded: Sequence[Any]) -> None:
    if column not in loaded[0].column_names:
        if column == "problem":  # The default applies only to data that has it.
            return
        raise ConfigError(f"unique_column is {column!r}, not one of {loaded[0].column_names}.")
    # As text, since lists and dicts, such as chat messages, cannot be counted as they are.
    values = [list(map(repr, dataset.data.column(column).to_pylist())) for dataset in loaded]
    counts = Counter(value for each in values for value in each)
    if repeated := [value for value, count in counts.items() if count > 1]:
        places = [c.branch for c, each in zip(chunks, values, strict=True) if repeated[0] in each]
        raise DataError(
            f"Found duplicates of {len(repeated):,} values of {column!r}. The first, "
            f"{repeated[0]:.80}, is in {' and '.join(places)}. If that is intended, pass another "
            "unique_column, or an empty one."
        )
