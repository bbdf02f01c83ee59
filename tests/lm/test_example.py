from types import SimpleNamespace

import pytest
import soundfile

from tests.lm.oracle import make_records
from torchdata_kit import pack_codec

pytest.importorskip("transformers")

from examples import train_lm


def test_the_example_learns_a_clip_by_heart_and_writes_its_audio(tmp_path, monkeypatch):
    # A codec whose samples are its codes, so that nothing is downloaded.
    codec = SimpleNamespace(decode=lambda codes: codes.T.ravel().astype("int16"), sample_rate=8000)
    monkeypatch.setattr(train_lm, "load_codec", lambda name, n_codebooks: codec)
    records = make_records(3)
    pack, out = str(pack_codec(records, tmp_path / "pack").dest), str(tmp_path / "spoken.wav")
    losses, share = train_lm.main([pack, "--out", out, "--steps", "40", "--row-length", "40"])
    assert losses[-1] < 0.1 * losses[0]
    assert share == 1
    shortest = min(records, key=lambda record: record["codes"].size + len(record["text"]))
    assert soundfile.read(out, dtype="int16")[0].tolist() == shortest["codes"].T.ravel().tolist()
