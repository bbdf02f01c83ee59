"""How much compute each sampler wastes, and how soon ours reaches its first batch.

The lengths are generated, so ``--data`` is not used.
"""

import contextlib
import io
import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np

from benchmarks.harness import Targets, arguments, interleave
from tests.support.originals import load_originals
from torchdata_kit import DDPIndexBatchSampler

RANKS, BUDGET, FRAME_RATE = 8, 20_000, 50


def speech_lengths(count):
    return np.random.default_rng(0).lognormal(5.6, 0.6, count).clip(50, 1500).astype(np.int64)


def two_epochs(make, read=list):
    """``[epoch][step][rank]`` batches, from a sampler for each rank."""
    samplers = [make(rank=rank) for rank in range(RANKS)]
    epochs = []
    for epoch in range(2):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        # The original can give some ranks a step more. Under DDP they would hang, so it is cut.
        epochs.append(list(zip(*map(read, samplers), strict=False)))
    return epochs


def ours(**settings):
    return two_epochs(partial(DDPIndexBatchSampler, num_replicas=RANKS, **settings))


def original(folder, lengths):
    """It has no budget, so its batch size must fit the longest item. A ragged batch crashes it."""
    sampler = load_originals(folder).load("mel_dataset").DDPIndexBatchSampler
    order, size = np.argsort(lengths, kind="stable").tolist(), BUDGET // lengths.max()
    with contextlib.redirect_stdout(io.StringIO()):
        return two_epochs(partial(sampler, order, size, RANKS, drop_last=True))


def lhotse(lengths):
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
        return two_epochs(make, lambda sampler: [[int(c.id) for c in cuts] for cuts in sampler])


def measure(lengths, epochs):
    """Shares of the first epoch, counted from the batches themselves."""
    first, second = ([list(batch) for step in steps for batch in step] for steps in epochs)
    real = sum(lengths[batch].sum() for batch in first)
    costs = np.reshape([len(batch) * lengths[batch].max() for batch in first], (-1, RANKS))
    paid = RANKS * costs.max(axis=1).sum()

    next_batch = -1 - np.arange(len(lengths))  # An item that is left out meets nobody.
    for number, batch in enumerate(second):
        next_batch[batch] = number
    together = np.concatenate([np.unique(next_batch[b], return_counts=True)[1] for b in first])
    pairs = sum(len(batch) * (len(batch) - 1) for batch in first)
    return {
        "useful": real / paid,
        "budget fill": real / (len(first) * BUDGET),
        "mates again": (together * (together - 1)).sum() / pairs,
        "padding": 1 - real / costs.sum(),
        "waiting": 1 - costs.sum() / paid,
    }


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
    print(f"{len(lengths):,} items, {RANKS} ranks, max_tokens={BUDGET:,}")
    print(" " * 26 + "".join(f"{column:>13}" for column in shares["torchdata_kit"]))
    for name, row in shares.items():
        print(f"{name:26}" + "".join(f"{share:13.3f}" for share in row.values()))
    targets.at_least("useful", shares["torchdata_kit"]["useful"], 0.975)
    targets.at_least("budget fill", shares["torchdata_kit"]["budget fill"], 0.93)
    targets.at_most("batch-mates again", shares["torchdata_kit"]["mates again"], 0.20)
    for form, items in {"lengths": lengths, "main_indices": lengths.argsort()}.items():
        waiting = measure(lengths, ours(batch_size=32, **{form: items}))["waiting"]
        targets.at_most(f"waiting, {form} and batch_size=32", waiting, 0.10)


def start_up(targets):
    frames = speech_lengths(10_000_000)
    seconds = (frames - np.random.default_rng(1).random(len(frames))) / FRAME_RATE
    for unit, lengths, budget in (
        ("frames", frames, BUDGET),
        ("seconds", seconds, BUDGET / FRAME_RATE),
    ):

        def argsort(lengths=lengths):
            np.argsort(lengths, kind="stable")
            return 1

        def first_batch(lengths=lengths, budget=budget):
            next(
                iter(
                    DDPIndexBatchSampler(
                        lengths=lengths, max_tokens=budget, num_replicas=64, rank=0
                    )
                )
            )
            return 1

        cost = interleave({"argsort": argsort, "first batch": first_batch}, rounds=3)
        times = ", ".join(f"{name} {value:.2f} s" for name, value in cost.items())
        print(f"{len(lengths):,} lengths in {unit}, 64 ranks: {times}")
        targets.at_most(f"first batch / argsort, {unit}", cost["first batch"] / cost["argsort"], 3)


def main():
    options = arguments(__doc__).parse_args()
    targets = Targets()
    efficiency(options.original, targets)
    start_up(targets)
    targets.finish()


if __name__ == "__main__":
    main()
