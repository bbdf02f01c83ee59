"""Choose and order the branches that make up one config, from their names alone."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchdata_kit.errors import DataError

_logger = logging.getLogger("torchdata_kit")
_RANGE = re.compile(r"-([0-9]{1,18})_([0-9]{1,18})")
_MOST_LISTED = 20


class Chunk(NamedTuple):
    """A branch, pinned to a commit. ``rows`` is ``None`` for a run that was not cut in chunks."""

    branch: str
    commit: str
    rows: range | None


def matches(branch: str, wanted: str) -> bool:
    """Whether a name contains a filter, with no number cut short: seed-1 is not in seed-10."""
    ending = r"(?!\.?\d)" if wanted[-1:].isdigit() else ""
    return re.search(re.escape(wanted) + ending, branch) is not None


def select_chunks(
    repository: str, commits: Mapping[str, str], filters: Sequence[str]
) -> tuple[str, list[Chunk]]:
    """The one config that the filters select, and its chunks in row order, without a gap."""
    branches = sorted(set(commits) - {"main"})
    found = [branch for branch in branches if all(matches(branch, each) for each in filters)]
    if not found:
        raise DataError(
            f"No branch of {repository} matches {list(filters)}. Besides main, it has:"
            + (_one_per_line(branches) or " none.")
        )
    if chunked := [branch for branch in found if "--chunk" in branch]:
        for branch in sorted(set(found) - set(chunked)):
            _logger.warning("Leaving out the branch %s, which is not a chunk.", branch)
        found = chunked
    configs = sorted({branch.partition("--chunk")[0] for branch in found})
    if len(configs) > 1:
        raise DataError(
            f"The branches of {repository} that match {list(filters)} belong to {len(configs)} "
            f"configs. Add filter strings that leave one of:{_one_per_line(configs)}"
        )
    if not chunked:
        return configs[0], [Chunk(found[0], commits[found[0]], None)]

    ranges = {branch: _parse_range(branch) for branch in found}
    found.sort(key=lambda branch: (ranges[branch].start, ranges[branch].stop))
    faults, end = [], 0
    for branch in found:
        rows = ranges[branch]
        if rows.start > end:
            faults.append(f"a gap: no chunk has rows {end}_{rows.start}")
        elif rows.start < end:
            faults.append(f"an overlap: rows {rows.start}_{min(end, rows.stop)} come twice")
        end = max(end, rows.stop)
    if faults:
        listed = ", ".join(f"{ranges[branch].start}_{ranges[branch].stop}" for branch in found)
        raise DataError(
            f"{repository}: {configs[0]} has {'; '.join(faults)}. Its chunks are {listed}. "
            "Push what is missing, and delete what is repeated."
        )
    return configs[0], [Chunk(branch, commits[branch], ranges[branch]) for branch in found]


def _parse_range(branch: str) -> range:
    match = _RANGE.fullmatch(branch.partition("--chunk")[2])
    if not match or int(match[1]) >= int(match[2]):
        raise DataError(
            f"The branch {branch} does not end in a range of rows, as --chunk-0_50 does."
        )
    return range(int(match[1]), int(match[2]))


def _one_per_line(names: Sequence[str]) -> str:
    more = [f"and {len(names) - _MOST_LISTED} more"] if len(names) > _MOST_LISTED else []
    return "".join(f"\n  {name}" for name in [*names[:_MOST_LISTED], *more])
