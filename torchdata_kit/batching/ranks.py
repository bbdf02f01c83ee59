"""Which rank this process is, and warnings about a whole run, which one rank gives for all."""

import os
import sys
import warnings

import torch.distributed as dist
from torch.utils.data import get_worker_info


def process_group() -> tuple[int, int] | None:
    """The world size and rank according to ``torch.distributed``, if it is initialised."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size(), dist.get_rank()
    return None


def warn_on_first_rank(message: str, *, in_first_worker: bool = False) -> None:
    """Warn at the user's own line, unless this is a further rank or a DataLoader's worker.

    ``in_first_worker`` is for what only a worker may get to see.
    """
    if group := process_group():
        rank = str(group[1])
    else:  # Launchers set these before anyone has joined a process group.
        names = ("RANK", "SLURM_PROCID", "LOCAL_RANK")
        rank = next((os.environ[name] for name in names if name in os.environ), "0")
    worker = get_worker_info()
    if rank != "0" or (worker and not (in_first_worker and worker.id == 0)):
        return
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("torchdata_kit."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
