"""What reading by windows gives beyond the promises that all modes share."""

import gc
import tracemalloc
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.sampling.cases import (
    all_ranks,
    cases,
    epoch_of,
    flat,
    speech_lengths,
    windows_of,
    with_texts,
)
from tests.sampling.test_resuming import loader_of, saved, state_after
from torchdata_kit import ConfigError, DDPIndexBatchSampler
from torchdata_kit.sampling.sampler import progress_of
from torchdata_kit.sampling.state import Position

COUNT, SHARD, WINDOW = 20_000, 100, 24
LENGTHS = speech_lengths(COUNT)
SOURCES = np.searchsorted([150, 5000], np.arange(COUNT), "right")
MODES = {
    "budget": {"max_tokens": 3000},
    "batch size": {"batch_size": 8, "drop_last": True},
    "rows": {"max_tokens": 4096, "row_length": 2048},
    "two axes": {"max_tokens": 4000, "lengths": with_texts(LENGTHS)},
    "sorted by length": {"max_tokens": 3000, "lengths": np.sort(LENGTHS)},
    "sources": {"max_tokens": 3000, "groups": SOURCES, "group_weights": {0: 3.5, 2: 0.5}},
    "speakers": {"batch_size": 8, "groups": np.arange(COUNT) // 130},
    "mixed in each shard": {"max_tokens": 3000, "groups": np.arange(COUNT) % 3},
}


def two_machines(**settings):
    return all_ranks(4, **{"lengths": LENGTHS, **windows_of(COUNT, SHARD, WINDOW, 2), **settings})


def windows(sampler, epoch, step=0):
    return list(progress_of(sampler).windows(Position(epoch, step)))


@given(cases(sharded=True), st.integers(0, 5))
def test_a_machines_windows_list_what_its_ranks_read_in_order_of_first_use(case, start):
    samplers = case.samplers()[-case.local_ranks :]
    ranks = epoch_of(samplers, 1)
    listed = windows(samplers[-1], 1, start)
    assert listed == windows(samplers[0], 1, start)
    reads = [
        (step, case.shards[index])
        for step in range(start, len(ranks[0]))
        for rank in ranks
        for index in flat(rank[step : step + 1])
    ]
    in_use = {(n, shard) for w in listed for n in range(w.start, w.end) for shard in w.shards}
    assert set(reads) <= in_use
    first_uses = dict.fromkeys(flat(window.shards for window in listed))
    assert list(first_uses) == list(dict.fromkeys(shard for _, shard in reads))
    assert all(len(window.shards) <= case.window for window in listed)


@pytest.mark.parametrize("mode", MODES)
def test_a_machine_reads_its_own_shards_and_never_more_than_two_windows_of_them(mode):
    samplers = two_machines(**MODES[mode])
    ranks, fetched = epoch_of(samplers, 2), 0
    for machine in ranks[:2], ranks[2:]:
        steps = [{index // SHARD for index in flat(step)} for step in zip(*machine, strict=True)]
        last = {shard: n for n, step in enumerate(steps) for shard in step}
        held = set()
        for n, step in enumerate(steps):
            held = {shard for shard in held | step if last[shard] >= n}
            assert len(held) <= 2 * WINDOW
        fetched += len(last)
    assert fetched <= 1.05 * COUNT / SHARD


def test_shards_are_dealt_anew_in_each_epoch_and_looking_ahead_moves_nothing():
    sampler = two_machines(max_tokens=3000)[0]
    first, second = (set(flat(w.shards for w in windows(sampler, epoch))) for epoch in range(2))
    assert 0.3 < len(first & second) / len(first) < 0.7
    assert {index // SHARD for index in flat(sampler)} == first


def test_without_shards_there_are_no_windows():
    assert windows(DDPIndexBatchSampler(range(12), 4), 0) == []


def test_without_shuffling_shards_come_in_their_order():
    sampler = DDPIndexBatchSampler(range(40), 4, shuffle=False, **windows_of(40, 10, 2))
    assert flat(sampler) == list(range(40))
    assert windows(sampler, 1) == [([0, 1], 0, 5), ([2, 3], 5, 10)]
    assert windows(sampler, 1, step=3) == [([1], 3, 5), ([2, 3], 5, 10)]


def test_each_window_has_its_share_of_every_source_even_of_one_with_two_shards():
    samplers = two_machines(**MODES["sources"])
    ranks = epoch_of(samplers, 0)
    for window in windows(samplers[0], 0):
        items = flat(flat(rank[window.start : window.end] for rank in ranks[:2]))
        shares = np.bincount(SOURCES[items], minlength=3) / len(items)
        assert shares == pytest.approx(np.array([525, 4850, 7500]) / 12_875, rel=0.35)


def test_many_sources_are_spread_over_the_windows_to_within_a_shard():
    sources = np.arange(COUNT) // 2000
    sampler = DDPIndexBatchSampler(range(COUNT), 8, groups=sources, **windows_of(COUNT, SHARD, 20))
    for window in windows(sampler, 0):
        assert Counter(shard // 20 for shard in window.shards) == dict.fromkeys(range(10), 2)


def test_a_step_has_batches_of_similar_lengths_on_all_machines():
    assert two_machines(batch_size=8)[0].summary().waiting < 0.05


def windowed_loader(shard_size=10, window=3):
    reading = windows_of(120, shard_size, window) if window else {}
    return loader_of(DDPIndexBatchSampler(lengths=speech_lengths(120), max_tokens=4000, **reading))


@pytest.mark.parametrize("change", [{"shard_size": 20}, {"window": None}])
def test_an_epoch_that_was_read_by_windows_resumes_only_on_the_same_shards(change):
    loader = windowed_loader()
    windowed_loader(**change).load_state_dict(saved(loader))  # Nothing has been read yet.
    list(islice(loader, 3))
    with pytest.raises(ConfigError, match="only the same shards"):
        windowed_loader(**change).load_state_dict(saved(loader))


def test_a_full_shuffle_resumes_by_windows_that_hold_only_what_is_left():
    loader = windowed_loader(shard_size=2)
    loader.load_state_dict(state_after(3))
    progress = progress_of(loader.batch_sampler)
    needed = flat(window.shards for window in progress.windows(progress.reached))
    before, after = flat(islice(loader_of(), 3)), flat(loader)
    assert sorted(before + after) == [(index, 0, 0) for index in range(120)]
    assert sorted(needed) == sorted({index // 2 for index, _, _ in after})


@pytest.fixture
def ranks_per_node(monkeypatch):
    """What a sampler for 8 ranks finds, in an environment with only these variables of ours."""

    def find(variables, rank=0, gpus=8):
        monkeypatch.setattr("os.environ", variables)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        sampler = DDPIndexBatchSampler(range(8), 1, 8, rank, shards=range(8), window=2)
        monkeypatch.undo()
        return progress_of(sampler).planner.settings.ranks_per_node

    return find


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LOCAL_WORLD_SIZE": "2", "SLURM_NTASKS_PER_NODE": "4"}, 2),
        ({"LOCAL_WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "2", "WORLD_SIZE": "8"}, 4),
        ({"SLURM_NTASKS_PER_NODE": "4"}, 4),
        ({"SLURM_TASKS_PER_NODE": "4(x2)"}, 4),
        ({"SLURM_TASKS_PER_NODE": "4,2(x2)"}, 2),
        ({}, 8),
    ],
)
def test_the_launcher_tells_the_ranks_of_a_machine(ranks_per_node, variables, expected):
    assert ranks_per_node(variables) == expected


def test_machines_that_would_disagree_on_the_plan_are_refused(ranks_per_node):
    with pytest.raises(ConfigError, match="different numbers of ranks"):
        ranks_per_node({"LOCAL_WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "3", "WORLD_SIZE": "8"})


@pytest.mark.parametrize(("rank", "gpus", "count"), [(0, 4, 1), (1, 4, 0), (0, 8, 0)])
def test_more_ranks_than_gpus_on_one_machine_get_a_warning(ranks_per_node, rank, gpus, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ranks_per_node({}, rank, gpus)
    assert sum("Pass ranks_per_node" in str(each.message) for each in caught) == count


@pytest.mark.parametrize("reading", [{}, windows_of(10 * COUNT, 500, 64)], ids=["all", "windows"])
def test_an_iterating_sampler_keeps_under_32_bytes_an_item(reading):
    lengths = speech_lengths(10 * COUNT) / 50
    tracemalloc.start()
    try:
        sampler = DDPIndexBatchSampler(lengths=lengths, max_tokens=400, **reading)
        batches = iter(sampler)
        next(batches)
        windows(sampler, 1)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 32 * len(lengths)
    finally:
        tracemalloc.stop()
