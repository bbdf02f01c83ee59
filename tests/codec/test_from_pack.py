import numpy as np
import pytest

from tests.pack.test_growing import append
from torchdata_kit import (
    CodecConfig,
    CodecMaskDataset,
    ConfigError,
    DataError,
    Pack,
    pack_codec,
    pack_mels,
)

ITEMS = {
    "blip": {"codes": np.full((8, 1), 3), "text": np.array([1])},
    "speech": {"codes": np.full((8, 200), 7), "text": np.arange(9)},
    "lecture": {"codes": np.full((8, 9000), 15), "text": np.ones(900, int)},
}


def sizes(config):
    return config.n_codebooks, config.audio_vocab_size, config.encodec_sr, config.text_vocab_size


def frames(pack, **changes):
    dataset = CodecMaskDataset(pack, "train", CodecConfig.from_pack(pack, **changes))
    assert all(dataset[number]["y_len"] for number in range(len(dataset)))
    return dataset.frames.tolist()


def test_a_config_that_disagrees_with_its_pack_suggests_it(tmp_path):
    pack_codec([{"id": "a", "codes": [[1] * 60] * 4}], tmp_path, encodec_sr=12.5)
    with pytest.raises(ConfigError, match=r"encodec_sr=12.5.*CodecConfig.from_pack"):
        CodecMaskDataset(tmp_path)


def test_it_has_what_the_pack_records_and_loses_no_clip(folder):
    recorded = {"audio_vocab_size": 32, "encodec_sr": 12.5, "text_vocab_size": 12}
    append(folder, ITEMS, "codec", recorded)
    assert sizes(CodecConfig.from_pack(Pack(folder))) == (8, 32, 12.5, 12)
    assert frames(folder) == frames(folder, pad_x=True) == [1, 200, 9000]
    assert frames(folder, audio_min_length=1, audio_max_length=30) == [200]
    changed = CodecConfig.from_pack(folder, n_codebooks=2, cfg_enhanced=True)
    assert (sizes(changed), changed.delays, changed.eog) == ((2, 32, 12.5, 13), (0, 1), 33)


def test_it_fits_a_pack_that_records_nothing(tmp_path):
    records = [{"id": id, **arrays} for id, arrays in ITEMS.items()]
    pack_codec(records, tmp_path / "small")
    assert sizes(CodecConfig.from_pack(tmp_path / "small")) == (8, 2048, 50, 100)
    odd = {"id": "odd", "codes": np.full((6, 80), 4096), "text": [300]}
    pack_codec([*records, odd], tmp_path / "large")
    assert sizes(CodecConfig.from_pack(tmp_path / "large")) == (6, 8192, 50, 301)
    assert frames(tmp_path / "large", cfg_enhanced=True) == [1, 200, 9000, 80]


def test_another_kind_of_pack_and_an_unknown_field_are_refused(tmp_path):
    pack_mels([{"mel": np.zeros((4, 9), np.float32)}], tmp_path)
    with pytest.raises(DataError, match="not a codec pack"):
        CodecConfig.from_pack(tmp_path)
    with pytest.raises(ConfigError, match="no field named 'max_length'"):
        CodecConfig.from_pack(tmp_path, max_length=3)
