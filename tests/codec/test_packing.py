import json

import numpy as np
import pytest
import torch

from tests.codec.data import VOCAB, items_of, make_records
from torchdata_kit import (
    CodecConfig,
    CodecMaskDataset,
    ConfigError,
    DataError,
    Pack,
    TextCorpus,
    pack_codec,
    unpack_codec,
)
from torchdata_kit.cli import main

CODES = [[1, 2, 3], [4, 5, 40_000]]


def test_a_pack_keeps_every_item_and_codebook_in_the_narrowest_type(pack, records):
    stored = {item["id"]: item for item in Pack(pack)}
    for record in records:
        item = stored.pop(record["id"])
        assert item["codes"].tolist() == record["codes"].tolist()
        assert item["text"].tolist() == [VOCAB[symbol] for symbol in record["text"]]
        assert item["split"] == record["split"]
    assert not stored
    assert {np.load(file).dtype.name for file in pack.glob("*.npy")} == {"int16", "uint8"}


def test_codes_come_as_lists_arrays_or_tensors_with_columns_and_arrays(tmp_path):
    forms = [CODES, np.array(CODES, np.uint16), torch.tensor([CODES]), np.array(CODES).T.copy().T]
    records = (
        {"id": n, "codes": codes, "snr": torch.tensor(1.5), "words": ["a"], "f0": torch.ones(3)}
        for n, codes in enumerate(forms)
    )
    assert pack_codec(records, tmp_path).splits == {"train": 4}
    for number, item in enumerate(Pack(tmp_path)):
        assert (item.pop("codes").tolist(), item.pop("f0").tolist()) == (CODES, [1, 1, 1])
        assert item.pop("text").size == 0
        assert item == {"id": str(number), "split": "train", "snr": 1.5, "words": ["a"]}


def test_a_generator_may_reuse_its_buffer(tmp_path):
    def records():
        buffer = np.zeros((1, 2), np.int64)
        for number in range(40_000, 40_003):
            buffer[:] = number
            yield {"id": number, "codes": buffer, "text": buffer[0], "extra": buffer}

    pack_codec(records(), tmp_path)
    for item in Pack(tmp_path):
        assert {item["codes"][0, 0], item["text"][0], item["extra"][0, 0]} == {int(item["id"])}


def test_symbols_get_the_ids_of_the_given_vocabulary(tmp_path, corpus):
    record = {"id": "a", "codes": CODES, "text": ["é", "<SIL>", "a", "é"]}
    for vocab, ids in ((VOCAB, [8, 3, 8]), (corpus / "vocab.txt", [8, 3, 8]), (None, [0, 1, 0])):
        pack_codec([record], tmp_path / "pack", vocab=vocab, overwrite=True)
        assert Pack(tmp_path / "pack")[0]["text"].tolist() == ids
    assert Pack(tmp_path / "pack").metadata == {"vocab": {"é": 0, "a": 1}}


def test_a_given_vocabulary_replaces_the_corpuss(tmp_path, corpus, records):
    vocab = {symbol: id + 20 for symbol, id in VOCAB.items()}
    (corpus / "vocab.txt").unlink()
    pack_codec(corpus, tmp_path / "pack", vocab=vocab)
    assert Pack(tmp_path / "pack")[0]["text"].tolist() == [vocab[s] for s in records[0]["text"]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"codes": [[1] * 60, [1] * 59]}, r"ragged.*\[59, 60\]"),
        ({"codes": [[1, -1]]}, "the code -1 is negative"),
        ({"codes": [[1.5]]}, "must be integers"),
        ({"codes": [1, 2]}, r"must be \[codebooks, frames\]"),
        ({"codes": [[], []]}, "empty"),
        ({"codes": None}, "no codes"),
        ({"text": ["a", "QQ"]}, "the symbol 'QQ' is not in the vocabulary"),
        ({"text": "a b"}, "one string"),
        ({"text": ["a", 1]}, "must be integers"),
        ({"text": [-1]}, "negative"),
    ],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, records, change, cause):
    pack_codec(records, tmp_path / "clean", vocab=VOCAB)
    others = items_of(CodecMaskDataset(tmp_path / "clean"), range(1, 20))
    records[0].update(change)
    with pytest.raises(DataError, match=f"'utt0'.*{cause}"):
        pack_codec(records, tmp_path / "pack", vocab=VOCAB)
    assert not (tmp_path / "pack/pack.json").exists()
    assert len(pack_codec(records, tmp_path / "pack", vocab=VOCAB, on_error="skip").skipped) == 1
    assert items_of(CodecMaskDataset(tmp_path / "pack")) == others


def test_records_in_memory_treat_bad_ones_alike(records):
    others = [item["y"] for item in items_of(CodecMaskDataset(records), range(1, 20))]
    records[0]["codes"] = [[-1]]
    with pytest.raises(DataError, match=r"'utt0'.*negative"):
        CodecMaskDataset(records)
    assert [item["y"] for item in items_of(CodecMaskDataset(records, on_error="skip"))] == others


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ([], DataError, "no items"),
        ([{"codes": CODES}], DataError, 'Record 0 must be a dict with an "id"'),
        ([{"id": "a", "codes": CODES}] * 2, DataError, "repeated: 'a'"),
        ([{"id": "a", "codes": CODES, "audio": object()}], DataError, "column 'audio'"),
        (
            [{"id": n, "codes": CODES, "text": [t]} for n, t in enumerate([1, "a"])],
            ConfigError,
            "vocab=",
        ),
        ({"id": "a", "codes": CODES}, ConfigError, "iterable of records"),
    ],
)
def test_a_source_that_makes_no_pack_is_refused(tmp_path, source, error, message):
    with pytest.raises(error, match=message):
        pack_codec(source, tmp_path, on_error="skip")
    assert not (tmp_path / "pack.json").exists()


def test_unpacking_gives_back_the_corpus(folder, corpus, records):
    (corpus / "phonemes/utt0.txt").write_text("<NOISE>")
    pack_codec(corpus, f"{folder}/pack")
    assert unpack_codec(f"{folder}/pack", f"{folder}/text").items == len(records)
    assert TextCorpus(f"{folder}/text").vocab == VOCAB
    for split in ("train", "validation"):
        ours, theirs = (CodecMaskDataset(source, split) for source in (f"{folder}/text", corpus))
        assert (ours.ids, items_of(ours)) == (theirs.ids, items_of(theirs))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        unpack_codec(f"{folder}/pack", f"{folder}/text")


@pytest.mark.parametrize("text", [None, [7, 0, 7, 3, 2]])
def test_a_pack_without_symbols_unpacks_too(tmp_path, text):
    pack_codec([{**record, "text": text} for record in make_records(3)], tmp_path / "pack")
    unpack_codec(tmp_path / "pack", tmp_path / "text")
    assert items_of(CodecMaskDataset(tmp_path / "text")) == items_of(
        CodecMaskDataset(tmp_path / "pack")
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [({"id": "../x"}, "name of a file"), ({"text": None}, "no text"), ({"text": [" "]}, "blank")],
)
def test_what_a_corpus_cannot_hold_is_refused_before_writing(tmp_path, records, change, message):
    records[3].update(change)
    pack_codec(records, tmp_path / "pack")
    with pytest.raises(DataError, match=message):
        unpack_codec(tmp_path / "pack", tmp_path / "text")
    assert not (tmp_path / "text").exists()


def test_the_command_packs_a_corpus_and_exits_1_on_bad_data(tmp_path, corpus, capsys):
    command = ["pack", "codec", str(corpus), str(tmp_path / "pack"), "--overwrite"]
    assert main([*command, "--encodec_sr", "50", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["splits"] == {"train": 20, "validation": 4}
    (corpus / "phonemes/utt3.txt").unlink()
    assert main(command) == 1
    assert "utt3.txt" in capsys.readouterr().err
    assert len(Pack(tmp_path / "pack")) == 24


@pytest.mark.parametrize("frames", [60, 61])
def test_a_split_is_read_right_from_a_shard_that_it_shares_with_other_shapes(tmp_path, frames):
    other = {"id": "other", "codes": np.ones((3, frames), int), "split": "test"}
    records = make_records(5)
    pack_codec([other, *records, {**other, "id": "last"}], tmp_path / "pack")
    dataset = CodecMaskDataset(tmp_path / "pack", config=CodecConfig(layout="raw"))
    assert [item["y"].tolist() for item in dataset] == [each["codes"].tolist() for each in records]


def test_a_packs_path_is_no_source_and_a_corpus_is_no_destination(tmp_path, corpus, pack):
    with pytest.raises(ConfigError, match="merge_packs"):
        pack_codec(pack, tmp_path / "again")
    pack_codec(Pack(pack), tmp_path / "again")
    assert Pack(tmp_path / "again").metadata == Pack(pack).metadata
    with pytest.raises(ConfigError, match="folder of its own"):
        pack_codec(corpus, corpus)
