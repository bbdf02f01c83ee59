"""The same small job for each packer."""

import io
from functools import partial

import numpy as np

from tests.pack.packs import clips, put, write_corpus
from torchdata_kit import pack_codec, pack_mels


def write_mels(root, seed, count):
    """Loose .npy files, and the path of their manifest."""
    rng, files, rows = np.random.default_rng(seed), {}, ["name\tmel_path\tcaption\tsplit"]
    for name in (f"utt{seed}_{number}" for number in range(count)):
        np.save(file := io.BytesIO(), rng.random((8, rng.integers(30, 60)), np.float32))
        files[f"mels/{name}.npy"] = file.getvalue()
        rows.append(f"{name}\tmels/{name}.npy\tthe sound of {name}\ttrain")
    put(root, {**files, "manifest.tsv": "\n".join(rows).encode()})
    return f"{root}/manifest.tsv"


def job_of(kind, root, seed=0, count=18):
    """Write a source under ``root``, and give ``job(dest, **settings)``, which packs it."""
    if kind == "mels":
        return partial(pack_mels, write_mels(root, seed, count))
    if kind == "corpus":
        return partial(pack_codec, write_corpus(root, clips(seed, count)))
    return partial(pack_codec, [{"id": id, **clip} for id, clip in clips(seed, count).items()])
