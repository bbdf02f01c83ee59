"""Packing time against corpus size, and the memory of a dataset of a million items (Linux)."""

import ctypes
import gc
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.corpora import generated_records, text_corpus
from benchmarks.harness import Targets, arguments, interleave
from benchmarks.large_packs import in_a_fresh_process, private_bytes
from torchdata_kit import CodecConfig, CodecMaskDataset, pack_codec
from torchdata_kit.batching.indices import epoch_indices

ITEMS = 1_000_000
PR_SET_THP_DISABLE = 41
SHORT_CLIPS = CodecConfig(audio_min_length=0)


def open_cost(small_pack, pack):
    """Bytes an item that opening adds. The small pack first loads the libraries."""
    CodecMaskDataset(small_pack)[0]
    before = private_bytes()
    dataset = CodecMaskDataset(pack, config=SHORT_CLIPS)
    dataset[int(np.argmax(dataset.lengths))]
    return (private_bytes() - before) / len(dataset)


def family_bytes():
    """The heap of a worker and its parent together, in which a page that they share counts once.

    The worker's private memory alone would also grow whenever the parent gave a shared page back.
    The kernel adds up the mappings, since parsing all of them here takes megabytes itself.
    """
    sums = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (os.getpid(), os.getppid())]
    return 1024 * sum(int(text.partition("Pss_Anon:")[2].split()[0]) for text in sums)


def worker_growth(dataset, on_batch=len):
    """Bytes an item that a forked worker adds over an epoch, by copy-on-write too.

    It warms up on the first 2,000 items, since any process's first full garbage collection copies
    the pages of every imported module. Huge pages are off: the kernel copies pages to make them.
    """
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    order = np.random.default_rng(0).permutation(len(dataset))
    batches = order.reshape(-1, 250)  # One array, as a list of them would itself be copied.
    warm_up = batches[:500] % 2000
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def memory_after(batches):
        for batch in batches:
            dataset.collate(dataset.__getitems__(epoch_indices(batch.tolist(), 0)))
            on_batch(batch)
        gc.collect()
        return family_bytes()

    def work():
        torch.set_num_threads(1)
        memory_after([])
        before = memory_after(warm_up)
        sender.send(memory_after(batches) - before)

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    sender.close()
    return receiver.recv() / len(dataset)


def growth_and_control(pack):
    """A worker's growth, and its growth if it also reads each item's id from a Python list."""
    dataset = CodecMaskDataset(pack, config=SHORT_CLIPS)
    growth, ids = worker_growth(dataset), list(dataset.ids)
    return growth, worker_growth(dataset, lambda batch: [ids[index] for index in batch])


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
        held = in_a_fresh_process(open_cost, small, pack)
        targets.at_most("bytes an item in an open dataset", held, 200)
        growth, with_list = in_a_fresh_process(growth_and_control, pack)
        targets.at_most("bytes an item that a worker grows by", growth, 1)
        print(f"the same if it also read the ids from a Python list: {with_list:.1f}")
    targets.finish()


if __name__ == "__main__":
    main()
