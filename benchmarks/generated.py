"""Packs that would take hours to write item by item, made a shard or a column at a time."""

import io
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from torchdata_kit.pack.format import Field, File, Header, ShardFile
from torchdata_kit.pack.index import WrittenArrays, build_index, storage_table

TOKENS = {"codes": ("int16", (4, 500)), "text": ("uint8", (120,))}
SHORT_TOKENS = {"codes": ("int16", (4, 100)), "text": ("uint8", (20,))}
MELS = {"mel": ("float16", (80, 861))}
_ROW_GROUP = 1 << 20


def generated_pack(folder, arrays, shards, items_per_shard, *, distinct_files=True, seed=0):
    """A training split of random items. Each is from half to all of the length in ``arrays``.

    Without ``distinct_files``, all shards name the same files, and the index has made-up checksums,
    so that it is as large as a real one.
    """
    folder.mkdir(parents=True)
    fields = {name: Field.of(dtype, len(shape)) for name, (dtype, shape) in arrays.items()}
    files, waiting, writer = [], [], None
    for shard in range(shards):
        rng = np.random.default_rng(seed + shard)
        if distinct_files or not shard:
            made = {n: _write(folder, rng, *each, items_per_shard) for n, each in arrays.items()}
        files.append({name: file for name, (file, _) in made.items()})
        waiting.append({name: written for name, (_, written) in made.items()})
        if len(waiting) * items_per_shard >= _ROW_GROUP or shard == shards - 1:
            first = shard + 1 - len(waiting)
            rows = _rows(waiting, first, items_per_shard, None if distinct_files else rng)
            writer = writer or pq.ParquetWriter(
                folder / "index.parquet", rows.schema, compression="zstd"
            )
            writer.write_table(rows)
            waiting = []
    writer.close()
    index = File.of((folder / "index.parquet").read_bytes())
    kind = "mel" if "mel" in arrays else "codec"
    (folder / "pack.json").write_bytes(Header(kind, {}, fields, index, tuple(files)).to_bytes())
    return folder


def _write(folder, rng, dtype, shape, count):
    shapes = np.tile(shape, (count, 1))
    shapes[:, -1] = rng.integers(shape[-1] // 2, shape[-1] + 1, count)
    edges = np.append(0, shapes.prod(1).cumsum())
    if np.dtype(dtype).kind == "f":
        values = rng.random(edges[-1], np.float32).astype(dtype)
    else:
        values = rng.integers(40, size=edges[-1], dtype=dtype)
    np.save(npy := io.BytesIO(), values)
    file = ShardFile(**vars(File.of(npy.getbuffer())), dtype=dtype)
    (folder / file.name).write_bytes(npy.getbuffer())
    crcs = np.array([zlib.crc32(values[edges[n] : edges[n + 1]]) for n in range(count)], np.uint32)
    extremes = np.zeros(count, np.int64), np.full(count, 39)
    return file, WrittenArrays(edges[:-1], crcs, *extremes, shapes)


def _rows(shards, first_shard, items_per_shard, rng):
    joined = {
        name: WrittenArrays(*map(np.concatenate, zip(*(s[name] for s in shards), strict=True)))
        for name in shards[0]
    }
    numbers = first_shard * items_per_shard + np.arange(len(shards) * items_per_shard)
    for written in joined.values() if rng else ():
        written.crc32[:] = rng.integers(1 << 32, size=len(numbers))
    storage = storage_table(0, joined).set_column(0, "pack.shard", [numbers // items_per_shard])
    ids = pc.binary_join_element_wise("utt", pa.array(numbers).cast(pa.string()), "")
    rows = pa.table({"id": ids, "split": pa.repeat("train", len(numbers))})
    return build_index(rows, numbers, storage)
