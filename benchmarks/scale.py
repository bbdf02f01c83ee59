"""Packing time against corpus size, and the memory of a dataset of a million items."""

import gc
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from torch.utils.data import DataLoader

from benchmarks.corpora import generated_records, text_corpus
from benchmarks.harness import Targets, arguments, interleave
from torchdata_kit import CodecConfig, CodecMaskDataset, DDPIndexBatchSampler, pack_codec

ITEMS = 1_000_000
SHORT_CLIPS = CodecConfig(audio_min_length=0)


def private_bytes():
    """Resident memory that is not a mapped file, as the page cache owns those."""
    gc.collect()
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def open_cost(small_pack, pack):
    """Run in a fresh process. The small pack first loads the libraries."""
    CodecMaskDataset(small_pack)[0]
    before = private_bytes()
    dataset = CodecMaskDataset(pack, config=SHORT_CLIPS)
    dataset[int(np.argmax(dataset.lengths))]
    return (private_bytes() - before) / len(dataset)


class WorkerMemory:
    """A collate that says how much memory its worker has made its own, by copy-on-write too."""

    def __init__(self, collate):
        self.collate, self.calls = collate, 0

    def __call__(self, items):
        self.collate(items)
        self.calls += 1
        if self.calls % 100:
            return None
        maps = psutil.Process().memory_maps()
        return sum(each.private_dirty for each in maps if not each.path.endswith(".npy"))


def worker_growth(pack):
    """Bytes that a worker gains between its 100th batch and the end of an epoch."""
    dataset = CodecMaskDataset(pack, config=SHORT_CLIPS)
    sampler = DDPIndexBatchSampler(lengths=dataset.lengths, batch_size=256)
    collate = WorkerMemory(dataset.collate)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, num_workers=1)
    sizes = [size for size in loader if size is not None]
    return sizes[-1] - sizes[0]


def packing(corpus):
    def work():
        with tempfile.TemporaryDirectory() as dest:
            pack_codec(corpus, dest)
        return 1

    return work


def main():
    options = arguments(__doc__).parse_args()
    targets = Targets()
    with tempfile.TemporaryDirectory() as scratch:
        corpora = {n: text_corpus(Path(scratch, str(n)), options.data, n) for n in (4000, 40_000)}
        work = {items: packing(corpus) for items, corpus in corpora.items()}
        seconds = interleave(work, rounds=3, clock=time.perf_counter)
        print(f"packing: {seconds[4000]:.2f} s for 4,000 items, {seconds[40_000]:.2f} s for 40,000")
        targets.at_most("time for ten times the items", seconds[40_000] / seconds[4000], 12)

        small, pack = Path(scratch, "small"), Path(scratch, "million")
        pack_codec(generated_records(100), small)
        start = time.perf_counter()
        pack_codec(generated_records(ITEMS, frames=(20, 60)), pack)
        print(f"packing {ITEMS:,} short generated records: {time.perf_counter() - start:.0f} s")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            held = fresh.submit(open_cost, small, pack).result()
        targets.at_most("bytes an item in an open dataset", held, 200)
        # One Python object for each item would be 50 bytes or more.
        targets.at_most("bytes an item that a worker grows by", worker_growth(pack) / ITEMS, 1)
    targets.finish()


if __name__ == "__main__":
    main()
