import pytest

from tests.mel.data import make_wave, sound, tsv
from tests.support.files import put
from torchdata_kit import pack_audio


@pytest.fixture
def corpus(tmp_path):
    """Eight clips at 16 kHz, of 3,000 to 6,500 samples."""
    rows = [{"audio_path": f"c{n}.wav", "text": f"sound {n}", "speaker": n % 3} for n in range(8)]
    files = {f"c{n}.wav": sound(make_wave(n)) for n in range(8)}
    put(tmp_path / "data", {**files, "data.tsv": tsv(rows)})
    return tmp_path / "data/data.tsv"


@pytest.fixture(params=["files", "pack"])
def source(request, corpus, tmp_path):
    """The corpus as it is, and then as a pack."""
    if request.param == "files":
        return corpus
    return pack_audio(corpus, tmp_path / "pack", sample_rate=16_000).dest
