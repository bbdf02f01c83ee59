"""Input past each limit is refused by a process that has too little memory to hold it."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.codec.data import make_records, write_corpus
from tests.images.pairs import make_pairs, picture
from tests.merging.test_splits import SHARDS
from tests.support.files import put

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")


def huge_header():
    header = {"descr": "<f4", "fortran_order": False, "shape": (80, 1 << 23)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


IMAGES, CODEC, MELS = "pack image-pairs . out", "pack codec . out", "pack mels mels.tsv out"
HUGE_JPEG = picture().replace(b"\x08\0\x10\0\x18", b"\x08\x33\0\x33\0")  # 13,056 x 13,056
# The command, the file, its new content (None for 2 GiB), and the limit that it is past.
CASES = [
    ("merge splits .", "split_all_1.json", None, "1 GiB"),
    ("merge splits .", "split_all_1.json", lambda: b"[" * 10**6, "100 levels"),
    (IMAGES, "seeds.json", None, "1 GiB"),
    (IMAGES, "0000000/prompt.json", None, "16 MiB"),
    (IMAGES, "0000000/100_0.jpg", None, "1 GiB"),
    (IMAGES, "0000000/100_1.jpg", lambda: HUGE_JPEG, "100 megapixels"),
    (CODEC, "vocab.txt", None, "16 MiB"),
    (CODEC, "phonemes/utt0.txt", None, "16 MiB"),
    (CODEC, "encodec_codes/utt0.txt", None, "1 GiB"),
    (CODEC, "manifest/train.txt", lambda: b"0\t" + b"a" * (300 << 20), "16 MiB"),
    (MELS, "mels.tsv", lambda: b"mel_path\n" + b"a" * (300 << 20), "16 MiB"),
    (MELS, "clip.npy", None, "1 GiB"),
    (MELS, "clip.npy", huge_header, "1 GiB"),
]


@pytest.mark.parametrize(("arguments", "name", "content", "limit"), CASES)
def test_input_past_a_limit_is_refused_in_little_memory(tmp_path, arguments, name, content, limit):
    make_pairs(tmp_path, 1)
    write_corpus(tmp_path, make_records(2))
    put(tmp_path, {**SHARDS, "mels.tsv": b"mel_path\nclip.npy\n"})
    np.save(tmp_path / "clip.npy", np.zeros((80, 5), np.float32))
    if content:
        (tmp_path / name).write_bytes(content())
    else:
        os.truncate(tmp_path / name, 2 << 30)
    command = f'ulimit -d 400000 && exec "$0" -m torchdata_kit {arguments}'
    done = subprocess.run(
        ["sh", "-c", command, sys.executable],
        cwd=tmp_path,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    (tmp_path / name).unlink()
    assert done.returncode == 1
    assert name in done.stderr
    assert f"the limit of {limit}" in done.stderr
    assert "Traceback" not in done.stderr
