"""Shuffled batches of 32 from our packs, beside four other libraries, the originals and a copy."""

import contextlib
import io
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from benchmarks import codec, mel
from benchmarks.corpora import text_corpus
from benchmarks.harness import Targets, arguments, interleave
from benchmarks.peer_loaders import PEERS
from tests.support.originals import load_originals
from torchdata_kit import (
    CodecConfig,
    CodecMaskDataset,
    DDPIndexBatchSampler,
    MelSpecDataset,
    Pack,
    pack_codec,
    pack_mels,
)

OURS, COPY, ORIGINAL = "torchdata_kit", "plain copy", "original script"
# How many times as fast as the fastest peer we must be.
LEAD = {"codec": 4, "mel": 1}


def epochs(loader, items, count):
    """A function that runs through a loader ``count`` times, and returns how many items that is."""

    def work():
        for _ in range(count):
            for _ in loader:
                pass
        return items * count

    return work


def ours(dataset, count):
    """With its sampler, as the peers' shuffling is timed too. Equal lengths make mates random."""
    sampler = DDPIndexBatchSampler(lengths=np.ones(len(dataset)), batch_size=codec.BATCH_SIZE)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=dataset.collate)
    return epochs(loader, len(dataset), count)


def peers(scratch, items):
    """Each peer's work, once it has shown that an epoch of it has every frame."""
    work, main = {}, next(iter(items[0]))
    for name, make in PEERS.items():
        with contextlib.redirect_stdout(io.StringIO()):
            loader = make(scratch / make.__name__, items)
        frames = sum(int(batch[f"{main}_lens"].sum()) for batch in loader)
        if frames != sum(item[main].shape[-1] for item in items):
            raise SystemExit(f"{name} is set up wrongly: an epoch has {frames:,} frames.")
        work[name] = epochs(loader, len(items), 1)
    return work


def codec_contenders(scratch, options):
    corpus, pack = text_corpus(scratch / "corpus", options.data), scratch / "pack"
    pack_codec(corpus, pack)
    dataset, copy = CodecMaskDataset(pack), codec.PlainCopy(pack)
    items = [
        {key: item[key].astype(np.int16) for key in ("codes", "text")}
        for item in Pack(pack)
        if item["split"] == "train"
    ]
    batches = codec.shuffled_batches(dataset)
    work = {
        COPY: codec.epoch(copy, batches * 3),
        OURS: ours(dataset, 3),
        f"{OURS}, no masks": ours(CodecMaskDataset(pack, config=CodecConfig(layout="raw")), 3),
        **peers(scratch, items),
    }
    if options.original:
        originals = load_originals(options.original)
        script = originals.load("codec_dataset")
        original = script.dataset(originals.codec_args(corpus, scratch), "train")
        work[ORIGINAL] = codec.epoch(original, batches[:4])
    return work


def mel_contenders(scratch, options):
    # One row for each clip, or else the peers would store five copies of what a pack stores once.
    manifest = mel.audiocaps_mels(scratch / "audiocaps", options.data)
    rows = pd.read_csv(manifest, sep="\t").drop_duplicates("name")
    rows.to_csv(manifest, sep="\t", index=False)
    pack_mels(manifest, scratch / "pack")
    dataset = MelSpecDataset(scratch / "pack")
    items = [{**item, "mel": item["mel"].numpy()} for item in dataset]
    batches = codec.shuffled_batches(dataset)
    work = {
        COPY: mel.epoch(mel.PlainCopy(manifest), batches * 3),
        OURS: ours(dataset, 3),
        **peers(scratch, items),
    }
    if options.original:
        with contextlib.redirect_stdout(io.StringIO()):
            original = load_originals(options.original).load("mel_dataset").TestManifest(manifest)
        work[ORIGINAL] = mel.epoch(original, batches)
    return work


def draw(costs, path):
    from matplotlib.figure import Figure

    figure = Figure((10, 3.2), layout="constrained")
    for panel, (kind, cost) in zip(figure.subplots(1, len(costs)), costs.items(), strict=True):
        names = sorted(cost, key=cost.get, reverse=True)
        colours = ["#E69F00" if name.startswith(OURS) else "#999999" for name in names]
        bars = panel.barh(names, [1 / cost[name] for name in names], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set(title=f"{kind}: items a second, on one core", xticks=[], xmargin=0.3)
    figure.savefig(path)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--chart", type=Path, help="save a picture of the results")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    costs, targets = {}, Targets()
    goals = Targets()  # Printed as met or missed, but they do not decide the exit status.
    for kind, contenders in (("codec", codec_contenders), ("mel", mel_contenders)):
        with tempfile.TemporaryDirectory() as scratch:
            costs[kind] = cost = interleave(contenders(Path(scratch), options), rounds=9)
        for name, seconds in cost.items():
            print(f"{kind:6}{name:26} {seconds * 1e6:9.1f} us an item {seconds / cost[OURS]:7.2f}x")
        fastest = min(cost[name] for name in PEERS)
        targets.at_least(f"{kind}: fastest peer / ours", fastest / cost[OURS], LEAD[kind])
        goals.at_least(f"{kind}, long-term goal: fastest peer / ours", fastest / cost[OURS], 3)
        goal = {"codec": 0.7, "mel": 2}[kind]
        goals.at_most(f"{kind}, long-term goal: ours / plain copy", cost[OURS] / cost[COPY], goal)
    if options.chart:
        draw(costs, options.chart)
    targets.finish()


if __name__ == "__main__":
    main()
