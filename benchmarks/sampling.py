"""How much compute each sampler wastes, how well windows shuffle, and what planning costs.

The lengths are generated, so ``--data`` is not used.
"""

import contextlib
import io
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import islice, zip_longest
from types import SimpleNamespace

import numpy as np

from benchmarks.harness import Targets, arguments, interleave
from benchmarks.scale import private_bytes
from tests.sampling.cases import next_fit, speech_lengths, with_texts
from tests.support.originals import load_originals
from torchdata_kit import DDPIndexBatchSampler
from torchdata_kit.sampling.sampler import progress_of
from torchdata_kit.sampling.state import Position

RANKS, BUDGET, FRAME_RATE = 8, 20_000, 50
ROWS = {"row_length": 4096, "max_tokens": 4 * 4096}
MACHINES, LOCAL_RANKS, SHARD, WINDOW = 4, 4, 500, 64
MANY = 10_000_000


def two_epochs(make, read=list, ranks=RANKS):
    """``[epoch][step][rank]`` batches, from a sampler for each rank."""
    samplers = [make(rank=rank) for rank in range(ranks)]
    epochs = []
    for epoch in range(2):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        # The original can give some ranks a step more. Under DDP they would hang, so it is cut.
        epochs.append(list(zip(*map(read, samplers), strict=False)))
    return epochs


def ours(ranks=RANKS, **settings):
    return two_epochs(partial(DDPIndexBatchSampler, num_replicas=ranks, **settings), ranks=ranks)


def by_windows(count):
    return {"shards": np.arange(count) // SHARD, "window": WINDOW, "ranks_per_node": LOCAL_RANKS}


def original(folder, lengths):
    """It has no budget, so its batch size must fit the longest item. A ragged batch crashes it."""
    sampler = load_originals(folder).load("mel_dataset").DDPIndexBatchSampler
    order, size = np.argsort(lengths, kind="stable").tolist(), BUDGET // lengths.max()
    with contextlib.redirect_stdout(io.StringIO()):
        return two_epochs(partial(sampler, order, size, RANKS, drop_last=True))


def lhotse(lengths):
    """To even out its last step, it repeats items under ids such as ``7_dup0``."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from lhotse import CutSet, MonoCut
        from lhotse.dataset.sampling import DynamicBucketingSampler

        cuts = CutSet([MonoCut(str(i), 0, n / FRAME_RATE, 0) for i, n in enumerate(lengths)])
        make = partial(
            DynamicBucketingSampler,
            cuts,
            max_duration=BUDGET / FRAME_RATE,
            num_buckets=30,
            shuffle=True,
            world_size=RANKS,
        )
        return two_epochs(
            make, lambda sampler: [[int(c.id.split("_")[0]) for c in cuts] for cuts in sampler]
        )


def lit_data(count, batch_size, workers=2):
    """LitData's own shuffle of chunks of this size, for a cache that is smaller than the data."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # It would ask the package index.
    from litdata.streaming.shuffle import FullShuffle
    from litdata.utilities.env import _DistributedEnv

    chunks = [[start, start, start + SHARD, start + SHARD] for start in range(0, count, SHARD)]
    config = SimpleNamespace(_chunks=[{"chunk_bytes": 2}] * len(chunks))
    reader = SimpleNamespace(_config=config, _max_cache_size=1)
    cache = SimpleNamespace(get_chunk_intervals=lambda: chunks, _reader=reader)
    shuffle, world = (
        FullShuffle(cache, 42, True),
        _DistributedEnv(MACHINES * LOCAL_RANKS, 0, MACHINES),
    )

    def batches(numbers, intervals, epoch):
        items = []
        for number, (_, start, end, _) in zip(numbers, intervals, strict=True):
            items += shuffle(np.arange(start, end), len(chunks), epoch, number)
        return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]

    def steps(epoch):
        dealt = shuffle.get_chunks_and_intervals_per_workers(world, workers, batch_size, epoch)
        each = [batches(*worker, epoch) for worker in zip(*dealt, strict=True)]
        ranks = [
            [batch for turn in zip_longest(*each[n : n + workers]) for batch in turn if batch]
            for n in range(0, len(each), workers)
        ]
        return list(zip(*ranks, strict=False))

    return [steps(1), steps(2)]


def measure(lengths, epochs, max_tokens=BUDGET, row_length=None):
    """Shares of the first epoch, counted from the batches themselves."""

    def cost(batch):
        if row_length:
            return row_length * len(next_fit(lengths[batch].tolist(), row_length))
        return len(batch) * lengths[batch].max(axis=0).sum()

    first, second = ([list(batch) for step in steps for batch in step] for steps in epochs)
    real = sum(lengths[batch].sum() for batch in first)
    ranks = len(epochs[0][0])
    costs = np.reshape([cost(batch) for batch in first], (-1, ranks))
    paid = ranks * costs.max(axis=1).sum()

    next_batch = -1 - np.arange(len(lengths))  # An item that is left out meets nobody.
    for number, batch in enumerate(second):
        next_batch[batch] = number
    together = np.concatenate([np.unique(next_batch[b], return_counts=True)[1] for b in first])
    pairs = sum(len(batch) * (len(batch) - 1) for batch in first)
    return {
        "useful": real / paid,
        "budget fill": real / (len(first) * max_tokens),
        "mates again": (together * (together - 1)).sum() / pairs,
        "padding": 1 - real / costs.sum(),
        "waiting": 1 - costs.sum() / paid,
        "worst/budget": costs.max() / max_tokens,
    }


def print_table(title, rows):
    print(f"\n{title}")
    print(" " * 28 + "".join(f"{column:>14}" for column in next(iter(rows.values()))))
    for name, row in rows.items():
        print(f"{name:28}" + "".join(f"{figure:14.3f}" for figure in row.values()))


def efficiency(folder, targets):
    lengths = speech_lengths(50_000)
    runs = {
        "torchdata_kit": ours(lengths=lengths, max_tokens=BUDGET),
        "torchdata_kit, drop_last": ours(lengths=lengths, max_tokens=BUDGET, drop_last=True),
    }
    if folder:
        runs["original"] = original(folder, lengths)
    else:
        print("The original is left out: pass --original.")
    if find_spec("lhotse"):
        runs["Lhotse, 30 buckets"] = lhotse(lengths.tolist())
    else:
        print("Lhotse is left out: it is not installed.")

    shares = {name: measure(lengths, epochs) for name, epochs in runs.items()}
    print_table(f"{len(lengths):,} items, {RANKS} ranks, max_tokens={BUDGET:,}", shares)
    targets.at_least("useful", shares["torchdata_kit"]["useful"], 0.975)
    targets.at_least("budget fill", shares["torchdata_kit"]["budget fill"], 0.93)
    targets.at_most("batch-mates again", shares["torchdata_kit"]["mates again"], 0.20)
    for form, items in {"lengths": lengths, "main_indices": lengths.argsort()}.items():
        waiting = measure(lengths, ours(batch_size=32, **{form: items}))["waiting"]
        targets.at_most(f"waiting, {form} and batch_size=32", waiting, 0.10)


def language_models(targets):
    pairs = with_texts(speech_lengths(50_000))
    whole = pairs.sum(axis=1)
    shares = {
        "rows of 4,096, four a batch": measure(whole, ours(lengths=whole, **ROWS), **ROWS),
        "two axes": measure(pairs, ours(lengths=pairs, max_tokens=BUDGET)),
        "one axis: audio": measure(pairs, ours(lengths=pairs[:, 0], max_tokens=BUDGET)),
        "one axis: audio + text": measure(pairs, ours(lengths=whole, max_tokens=BUDGET)),
    }
    if find_spec("lhotse"):
        shares["Lhotse: audio + text"] = measure(pairs, lhotse(whole.tolist()))
    print_table(f"{len(pairs):,} items with texts, {RANKS} ranks", shares)
    for name, useful, mates in (
        ("rows of 4,096, four a batch", 0.99, 0.05),
        ("two axes", 0.95, 0.35),
    ):
        targets.at_least(f"useful, {name}", shares[name]["useful"], useful)
        targets.at_most(f"batch-mates again, {name}", shares[name]["mates again"], mates)


def shard_use(steps):
    """The shards that all machines fetch, and the most that one holds from first to last use."""
    fetched = held = 0
    for first_rank in range(0, MACHINES * LOCAL_RANKS, LOCAL_RANKS):
        first, last = {}, {}
        for number, step in enumerate(steps):
            for shard in np.unique(np.concatenate(step[first_rank:][:LOCAL_RANKS]) // SHARD):
                first.setdefault(shard, number)
                last[shard] = number
        arrive, leave = (np.bincount(list(n.values()), minlength=len(steps)) for n in (first, last))
        fetched, held = fetched + len(first), max(held, (np.cumsum(arrive - leave) + leave).max())
    return fetched, held


def speakers_in(batches, speakers):
    """Distinct speakers for each item, on average."""
    return sum(len(np.unique(speakers[batch])) for batch in batches) / sum(map(len, batches))


def windows(targets):
    count, ranks = 400_000, MACHINES * LOCAL_RANKS
    lengths = speech_lengths(count)
    runs = {
        f"window={WINDOW}": ours(ranks, lengths=lengths, max_tokens=BUDGET, **by_windows(count)),
        "full shuffle": ours(ranks, lengths=lengths, max_tokens=BUDGET),
    }
    if find_spec("litdata"):
        runs["LitData, batches of 60"] = lit_data(count, 60)
    else:
        print("LitData is left out: it is not installed.")
    by_speaker = np.arange(count) // 200
    packs = {"mixed": np.random.default_rng(0).permutation(by_speaker), "sorted": by_speaker}

    costs, mixing = {}, {}
    for name, epochs in runs.items():
        shares, (fetched, held) = measure(lengths, epochs), shard_use(epochs[0])
        costs[name] = {
            "useful": shares["useful"],
            "mates again": shares["mates again"],
            "fetched/pack": fetched * SHARD / count,
            "shards held": held,
        }
        batches = [np.array(batch) for step in epochs[0] for batch in step]
        steps = [np.concatenate(step) for step in epochs[0]]
        mixing[name] = {
            f"{pack}, {unit}": speakers_in(items, speakers)
            for pack, speakers in packs.items()
            for unit, items in {"batch": batches, "step": steps}.items()
        }
    print_table(f"{count:,} items in shards of {SHARD}, {MACHINES} x {LOCAL_RANKS} ranks", costs)
    print_table(
        "Distinct speakers an item, with 2,000 speakers mixed or sorted in the pack", mixing
    )
    windowed = costs[f"window={WINDOW}"]
    targets.at_least("useful, windows", windowed["useful"], 0.95)
    targets.at_most("fetched / pack", windowed["fetched/pack"], 1.05)
    targets.at_most("shards that a machine holds", windowed["shards held"], 2 * WINDOW)


def modes(count):
    frames = speech_lengths(count)
    seconds = (frames - np.random.default_rng(1).random(count)) / FRAME_RATE
    return {
        "frames": {"lengths": frames, "max_tokens": BUDGET},
        "seconds": {"lengths": seconds, "max_tokens": BUDGET / FRAME_RATE},
        "rows": {"lengths": frames, **ROWS},
        "two axes": {"lengths": with_texts(frames), "max_tokens": BUDGET},
        "windows": {"lengths": frames, "max_tokens": BUDGET, **by_windows(count)},
    }


def started(settings):
    """A sampler of 64 ranks, and its pass, which has given one batch."""
    sampler = DDPIndexBatchSampler(num_replicas=64, rank=0, **settings)
    batches = iter(sampler)
    next(batches)
    return sampler, batches


def start_up(targets):
    settings = modes(MANY)

    def argsort(unit):
        np.argsort(settings[unit]["lengths"], kind="stable")
        return 1

    def first_batch(mode):
        started(settings[mode])
        return 1

    work = {f"argsort of {unit}": partial(argsort, unit) for unit in ("frames", "seconds")}
    cost = interleave({**work, **{mode: partial(first_batch, mode) for mode in settings}}, rounds=3)
    times = ", ".join(f"{name} {value:.2f} s" for name, value in cost.items())
    print(f"\n{MANY:,} items, 64 ranks, to the first batch: {times}")
    for mode in settings:
        sort = cost["argsort of seconds" if mode == "seconds" else "argsort of frames"]
        bound = 3 if mode in ("frames", "seconds") else 5
        targets.at_most(f"first batch / argsort, {mode}", cost[mode] / sort, bound)


def bytes_an_item(mode):
    """What a sampler holds while it iterates and, with windows, looks into the next epoch."""
    started(modes(100_000)[mode])  # Loads the compiled code.
    settings = modes(MANY)[mode]
    before = private_bytes()
    sampler, batches = started(settings)
    list(islice(batches, 100))
    next(progress_of(sampler).windows(Position(1)), None)
    return (private_bytes() - before) / MANY


def memory(targets):
    for mode in modes(1):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            held = process.submit(bytes_an_item, mode).result()
        targets.at_most(f"private bytes an item, {mode}", held, 32)


def main():
    options = arguments(__doc__).parse_args()
    targets = Targets()
    efficiency(options.original, targets)
    language_models(targets)
    windows(targets)
    start_up(targets)
    memory(targets)
    targets.finish()


if __name__ == "__main__":
    main()
