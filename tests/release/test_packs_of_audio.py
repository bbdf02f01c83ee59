"""A wave pack, an encoded pack and a grown pack. Every later release must open and extend them.

They were made from ``tiny_corpus``, and are never written again. The grown one got two clips, then
the third with ``append=True``, and then ``quality`` and ``t5`` from ``add_columns``.
"""

import shutil

import pytest

from tests.pack.packs import files_in
from tests.pack.test_frozen import items_of
from tests.release.cases import FROZEN
from tests.release.tiny_corpus import RATE, SAMPLES, FirstAndLast, WordTokenizer, write_corpus
from torchdata_kit import (
    CodecConfig,
    CodecMaskDataset,
    Pack,
    PadCollate,
    WaveDataset,
    pack_audio,
    pack_codec,
)

WAVES, ENCODED, GROWN = (FROZEN / f"{name}_pack_v1" for name in ("wave", "encoded", "grown"))
COLUMNS = {
    "id": ["a.wav", "b.wav", "c.wav"],
    "file_name": ["a.wav", "b.wav", "c.wav"],
    "split": ["train", "validation", "train"],
    "caption": ["a cab", "é", "a bad cab"],
    "speaker": ["Ann", "José", "Ann"],
}
CODES = [[[0, 0], [12, 9]], [[3], [0]], [[15, 4, 9], [1, 5, 14]]]
ENCODER = {
    "encoder": "first and last 1",
    "encoder_name": "FirstAndLast",
    "encodec_sr": 2000,
    "audio_vocab_size": 16,
    "n_codebooks": 2,
}


def items_with(**more):
    columns = COLUMNS | more
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def test_the_wave_pack_gives_the_samples_of_its_files():
    pack, texts = Pack(WAVES), COLUMNS["caption"]
    assert (pack.kind, pack.metadata) == ("wave", {"sample_rate": 8000})
    assert items_of(pack) == items_with(text=texts, struct_caption=texts, wave=SAMPLES.values())

    dataset = WaveDataset(WAVES, "train")
    batch = dataset.collate([dataset[0], dataset[1]])
    assert dataset.sample_rate == 8000
    assert (batch["wave"] * 32768).tolist() == [SAMPLES["a.wav"] + [0] * 4, SAMPLES["c.wav"]]
    assert (batch["wave_lens"].tolist(), batch["caption"]) == ([8, 12], ["a cab", "a bad cab"])


def test_the_encoded_pack_gives_its_codes_its_texts_and_its_config():
    pack = Pack(ENCODED)
    tokenizer = {"tokenizer": "pretrained f568298268a7fe04", "tokenizer_name": "tiny/words"}
    assert pack.kind == "codec"
    assert pack.metadata == ENCODER | tokenizer | {"vocab": {}, "text_vocab_size": 6}
    assert items_of(pack) == items_with(codes=CODES, text=[[1, 3], [0], [1, 2, 3]])

    config = CodecConfig.from_pack(ENCODED, layout="raw")
    sizes = config.n_codebooks, config.audio_vocab_size, config.encodec_sr, config.text_vocab_size
    assert sizes == (2, 16, 2000, 6)
    dataset = CodecMaskDataset(ENCODED, "train", config)
    batch = dataset.collate([dataset[0], dataset[1]])
    assert batch["y"].tolist() == [[[0, 0, 18], [12, 9, 18]], CODES[2]]
    assert batch["x"].tolist() == [[1, 3, 6], [1, 2, 3]]


def test_the_grown_pack_gives_what_each_job_added():
    pack, vocab = Pack(GROWN), {"a": 0, " ": 1, "c": 2, "b": 3, "é": 4, "d": 5}
    tokenizer = {"tokenizer": "characters", "vocab": vocab, "text_vocab_size": 6}
    assert (pack.kind, pack.metadata) == ("codec", ENCODER | tokenizer)
    assert items_of(pack) == items_with(
        codes=CODES,
        text=[[vocab[symbol] for symbol in caption] for caption in COLUMNS["caption"]],
        quality=[4.5, None, 2.25],
        t5=[[[0.5, 1], [2, -3]], [[8], [9]], [[0.25, 0, 1], [-1, -2, -4]]],
    )
    assert pack.index["pack.shard"].tolist() == [0, 0, 1]
    assert pack.index["pack.position"].tolist() == [0, 0, 1]

    columns = {"quality": None, "t5": PadCollate(7)}
    dataset = CodecMaskDataset(GROWN, "train", CodecConfig.from_pack(GROWN), columns=columns)
    batch = dataset.collate([dataset[0], dataset[1]])
    assert batch["quality"].tolist() == [4.5, 2.25]
    assert batch["t5"].tolist() == [[[0.5, 1, 7], [2, -3, 7]], [[0.25, 0, 1], [-1, -2, -4]]]


class NeverCalled(FirstAndLast):
    def encode(self, wave, sample_rate):
        raise AssertionError("The pack has this clip.")


@pytest.mark.parametrize(
    ("frozen", "packer", "settings"),
    [
        (WAVES, pack_audio, {"sample_rate": RATE}),
        (ENCODED, pack_codec, {"encoder": NeverCalled(), "tokenizer": WordTokenizer()}),
        (GROWN, pack_codec, {"encoder": NeverCalled()}),
    ],
)
def test_an_append_still_knows_the_clips_and_the_tokenizer(frozen, packer, settings, tmp_path):
    pack = shutil.copytree(frozen, tmp_path / "pack")
    report = packer(write_corpus(tmp_path / "corpus"), pack, append=True, **settings)
    assert (report.appended, report.already_packed) == (0, 3)
    assert files_in(pack) == files_in(frozen)
