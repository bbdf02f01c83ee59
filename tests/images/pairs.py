"""Generated InstructPix2Pix data, and a plain reader of shards."""

import base64
import io
import json

import numpy as np
from PIL import Image

from tests.support.files import put


def picture(width=24, height=16, seed=0, mode="RGB", format="JPEG", **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, format, **options)
    return file.getvalue()


def make_pairs(folder, rows, seeds=1, shapes=((24, 16),)):
    """Write a data folder, and give its files."""
    listed = [[f"{row:07d}", [str(100 + seed) for seed in range(seeds)]] for row in range(rows)]
    files = {"seeds.json": json.dumps(listed, indent=1).encode()}
    for row, (name, names) in enumerate(listed):
        prompt = {"input": f"café {row}", "edit": f'make it "{row}"', "url": None}
        files[f"{name}/prompt.json"] = json.dumps(prompt, indent=1, ensure_ascii=False).encode()
        for file in (f"{name}/{seed}_{side}.jpg" for seed in names for side in (0, 1)):
            files[file] = picture(*shapes[row % len(shapes)], seed=len(files))
    put(folder, files)
    return files


def pixels(image):
    image = Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image
    return image.mode, image.size, image.tobytes()


def table(shard):
    """A shard's rows: two prompts, then each image's file."""
    rows = [line.split("\t") for line in shard.decode().splitlines()]
    return [[*row[:2], *map(base64.b64decode, row[2:])] for row in rows]


def pixel_table(shard):
    return [[*row[:2], *map(pixels, row[2:])] for row in table(shard)]
