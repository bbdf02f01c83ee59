"""The world size and rank of this process, and how many ranks share its machine."""

import math
import os
import re
import warnings

import torch

from torchdata_kit.batching.ranks import process_group
from torchdata_kit.errors import ConfigError, require_int


def find_world(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    """The given values, else ``torch.distributed``'s, else the environment's, else 1 and 0."""
    group = process_group()
    if num_replicas is None:
        num_replicas = group[0] if group else _from_environment("WORLD_SIZE", "1")
    num_replicas = require_int("num_replicas", num_replicas, 1)
    if rank is None and num_replicas == 1:
        rank = 0
    elif rank is None and group:
        rank = group[1]
    elif rank is None:
        if "RANK" not in os.environ and _from_environment("WORLD_SIZE", "1") > 1:
            raise ConfigError(
                "WORLD_SIZE is set but RANK is not, so every process would read the same batches. "
                "Pass rank, or build the sampler once torch.distributed is initialised (in "
                "Lightning, inside train_dataloader)."
            )
        if "RANK" not in os.environ:
            warnings.warn(
                f"num_replicas is {num_replicas}, but no rank is known, so this is rank 0. If "
                "every process does so, they all read the same part of the data. Pass rank.",
                stacklevel=3,
            )
        rank = _from_environment("RANK", "0")
    if require_int("rank", rank, 0) >= num_replicas:
        raise ConfigError(
            f"rank must be from 0 to {num_replicas - 1} with num_replicas={num_replicas}, "
            f"but is {rank}."
        )
    return num_replicas, int(rank)


def find_ranks_per_node(num_replicas: int, rank: int) -> int:
    """The ranks on a machine, as torchrun or Slurm tells them. Otherwise, all ranks."""
    if num_replicas == 1:
        return 1
    if "LOCAL_WORLD_SIZE" in os.environ:
        local = _from_environment("LOCAL_WORLD_SIZE", "")
        machines = _from_environment("GROUP_WORLD_SIZE", "0")
        if machines and machines * local != _from_environment("WORLD_SIZE", "1"):
            raise ConfigError(
                "The machines have different numbers of ranks, so they would make different "
                "plans. Pass the same ranks_per_node on all: a number that divides each one's."
            )
        return min(local, num_replicas)
    tasks = os.environ.get("SLURM_NTASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    if counts := re.findall(r"(?:^|,)(\d+)", tasks):  # "4(x2),2" means 4, 4 and 2.
        return min(math.gcd(*map(int, counts)), num_replicas)
    if num_replicas > torch.cuda.device_count() and is_first_rank(rank):
        warnings.warn(
            f"All {num_replicas} ranks are taken to share one machine, which has "
            f"{torch.cuda.device_count()} GPUs. If there are several, each will fetch every "
            "shard. Pass ranks_per_node.",
            stacklevel=3,
        )
    return num_replicas


def is_first_rank(rank: int) -> bool:
    """Whether this process is the one to warn. Tensor-parallel peers share a sampler's rank."""
    group = process_group()
    return (group[1] if group else rank) == 0


def _from_environment(name: str, default: str) -> int:
    value = os.environ.get(name, default)
    try:
        return int(value)
    except ValueError:
        raise ConfigError(f"The variable {name} must be an integer, but is {value!r}.") from None
