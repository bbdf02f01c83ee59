"""Other libraries, each set up to read and pad the same items as fast as its docs say it can.

Each function stores ``items``, which are dicts of arrays and strings, under ``folder``. It returns
a loader of shuffled batches. All pad with one tight NumPy loop, which beats their own collates.
"""

import os
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader

BATCH_SIZE = 32


def pad(items):
    """Arrays ``[..., T]`` become ``[B, ..., W]``, integers as int64. Strings become lists."""
    batch = {}
    for key, first in items[0].items():
        batch[key] = values = [item[key] for item in items]
        if isinstance(first, np.ndarray):
            lengths = [value.shape[-1] for value in values]
            dtype = np.int64 if first.dtype.kind == "i" else first.dtype
            padded = np.empty((len(values), *first.shape[:-1], max(lengths)), dtype)
            for row, value, length in zip(padded, values, lengths, strict=True):
                row[..., :length] = value
                row[..., length:] = 0
            batch[key], batch[f"{key}_lens"] = torch.from_numpy(padded), torch.tensor(lengths)
    return batch


def hugging_face(folder, items):
    """Memory-mapped Arrow in NumPy format. Arrays are flat, which reads faster than ``Array2D``."""
    import datasets

    datasets.disable_progress_bars()
    leading = {key: value.shape[:-1] for key, value in items[0].items() if _is_array(value)}
    columns = {
        key: [item[key].ravel() if key in leading else item[key] for item in items]
        for key in items[0]
    }
    datasets.Dataset.from_dict(columns).save_to_disk(folder)
    table = datasets.load_from_disk(folder)
    table = table.with_format("numpy", columns=list(leading), output_all_columns=True)

    def collate(rows):
        for row in rows:
            row.update({key: row[key].reshape(*shape, -1) for key, shape in leading.items()})
        return pad(rows)

    return DataLoader(table, BATCH_SIZE, shuffle=True, collate_fn=collate)


def lhotse(folder, items):
    """An eager ``CutSet`` over uncompressed NumPy files, its default storage."""
    from lhotse import CutSet, MonoCut, NumpyFilesWriter
    from lhotse.dataset import SimpleCutSampler

    main, *others = items[0]
    cuts = []
    with NumpyFilesWriter(folder) as writer:
        for number, item in enumerate(items):
            # As in Lhotse's recipes, the text stays in the manifest, and so in memory.
            custom = {key: item[key] for key in others}
            custom[main] = writer.store_array(f"{number:08d}", item[main], 0.02, temporal_dim=1)
            cuts.append(MonoCut(str(number), 0, item[main].shape[1] * 0.02, 0, custom=custom))

    class Batches:
        def __getitem__(self, cuts):
            return pad([{**cut.custom, main: cut.load_custom(main)} for cut in cuts])

    sampler = SimpleCutSampler(CutSet(cuts), max_cuts=BATCH_SIZE, shuffle=True)
    return DataLoader(Batches(), sampler=sampler, batch_size=None)


def web_dataset(folder, items):
    """Uncompressed tar shards, read in order through a shuffle buffer."""
    import webdataset

    folder.mkdir()
    names = {
        key: f"{key}.{'npy' if _is_array(value) else 'txt'}" for key, value in items[0].items()
    }
    with webdataset.ShardWriter(f"{folder}/%04d.tar", maxsize=64e6, verbose=0) as writer:
        for number, item in enumerate(items):
            writer.write({"__key__": str(number), **{names[key]: item[key] for key in item}})

    def collate(samples):
        return pad([{key: sample[name] for key, name in names.items()} for sample in samples])

    shards = sorted(map(str, folder.glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(200).decode()
    return DataLoader(samples.batched(BATCH_SIZE, collate), batch_size=None)


def lit_data(folder, items):
    """Uncompressed chunks of 64 MB, read in place from a local folder."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # It would ask the package index.
    import litdata

    litdata.optimize(
        partial(_item, items),
        list(range(len(items))),
        str(folder),
        chunk_bytes="64MB",
        num_workers=1,
        verbose=False,
    )
    # By default it decodes whole windows of items, again and again once they are shuffled.
    dataset = litdata.StreamingDataset(str(folder), shuffle=True, batch_decode=0)
    return litdata.StreamingDataLoader(dataset, batch_size=BATCH_SIZE, collate_fn=pad)


PEERS = {
    "Hugging Face datasets": hugging_face,
    "Lhotse": lhotse,
    "WebDataset": web_dataset,
    "LitData": lit_data,
}


def _is_array(value):
    return isinstance(value, np.ndarray)


def _item(items, number):
    return items[number]
