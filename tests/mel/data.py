"""Small mel data, and the batch that a plain loop makes of it."""

import io

import numpy as np
import pandas as pd
import soundfile
import torch

from tests.support.files import put

BANDS = 8


def make_mel(clip, frames=None, bands=BANDS):
    """A clip's mel, which differs from every other clip's."""
    shape = (bands, frames or 10 + clip * 7 % 23)
    return np.random.default_rng(clip).uniform(-5, 1, shape).astype(np.float32)


def make_wave(clip, samples=None):
    """Values that 16-bit files hold exactly."""
    pcm = np.random.default_rng(clip).integers(-9000, 9000, samples or 3000 + 500 * clip)
    return (pcm / 32768).astype(np.float32)


def npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def sound(wave, rate=16_000, format="WAV", **options):
    soundfile.write(file := io.BytesIO(), wave, rate, format=format, **options)
    return file.getvalue()


def tsv(rows):
    return pd.DataFrame(rows).to_csv(sep="\t", index=False).encode()


def make_rows(count=30, clips=12):
    """Row ``i`` is a caption of clip ``i % clips``."""
    return [
        {
            "name": f"clip{row % clips}",
            "ori_cap": f"sound {row}",
            "caption": f"<sound {row}& all>",
            "mel_path": f"mels/clip{row % clips}.npy",
            "duration": make_mel(row % clips).shape[1] / 62.5,
            "speaker": row % 3,
        }
        for row in range(count)
    ]


def write_data(folder, count=30, clips=12):
    """Write the mels of ``make_rows``, and give the path or URL of their manifest."""
    files = {f"mels/clip{clip}.npy": npy(make_mel(clip)) for clip in range(clips)}
    put(folder, {**files, "data.tsv": tsv(make_rows(count, clips))})
    return f"{folder}/data.tsv"


def expected_items(rows, clips=12):
    """What these rows of ``make_rows`` give, in the form of ``plain``."""
    return [
        {
            "mel": make_mel(row % clips).tolist(),
            "caption": f"sound {row}",
            "struct_caption": f"<sound {row}& all>",
            "name": f"clip{row % clips}",
        }
        for row in rows
    ]


def filled(mel, width, pad):
    """Nested lists, padded to ``width``, or tiled if ``pad`` is None."""
    return [
        [band[t % len(band)] if pad is None or t < len(band) else pad for t in range(width)]
        for band in mel
    ]


def expected_batch(items, width=None, pad=-5):
    lengths = [len(item["mel"][0]) for item in items]
    width = width or max(lengths)
    return {
        **{key: [item[key] for item in items] for key in items[0]},
        "mel": [filled(item["mel"], width, pad) for item in items],
        "mel_lens": [min(length, width) for length in lengths],
    }


def plain(item):
    """An item or a batch with lists for its arrays, so that ``==`` compares it."""
    arrays = (torch.Tensor, np.ndarray)
    return {key: v.tolist() if isinstance(v, arrays) else v for key, v in item.items()}


def items_of(dataset, indices=None):
    return list(map(plain, dataset.__getitems__(indices or range(len(dataset)))))


def batch_of(dataset, indices):
    return plain(dataset.collate(dataset.__getitems__(indices)))
