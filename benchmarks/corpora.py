"""The text corpus that the codec benchmarks read."""

import subprocess
import sys

import numpy as np

from torchdata_kit import pack_codec, unpack_codec


def generated_records(count, frames=(50, 750), seed=0):
    rng = np.random.default_rng(seed)
    for number, length in enumerate(rng.integers(frames[0], frames[1] + 1, count)):
        yield {
            "id": f"utt{number:07d}",
            "codes": rng.integers(1024, size=(4, length)),
            "text": rng.integers(40, size=max(length // 4, 5)),
        }


def text_corpus(folder, data=None, items=4000):
    """Real EnCodec tokens if the folder of real data is given, and random ones otherwise."""
    if data:
        command = [sys.executable, data / "make_corpus.py", folder, "--items", str(items)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    else:
        pack_codec(generated_records(items), f"{folder}.generated")
        unpack_codec(f"{folder}.generated", folder)
    return folder
