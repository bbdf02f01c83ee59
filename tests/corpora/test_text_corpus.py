import contextlib
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.codec.data import VOCAB, items_of
from torchdata_kit import CodecMaskDataset, ConfigError, DataError, Pack, TextCorpus, pack_codec
from torchdata_kit.corpora.text_corpus import read_manifest
from torchdata_kit.corpora.token_files import read_codes, read_phonemes, read_vocab
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import write

CODES, PHONEMES = "encodec_codes/utt1.txt", "phonemes/utt1.txt"

AS_PEOPLE_SAVE = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: f"{text}\n".replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n{text}\n \n".replace("\n", "\n\n").encode(),
    "extra spaces": lambda text: f" {text} ".replace(" ", "  ").replace("\n", " \n ").encode(),
    "spaces by tabs": lambda text: text.replace("\t", " \t ").encode(),
    "commas": lambda text: text.replace("\t", ",").encode(),
    "semicolons": lambda text: text.replace("\t", ";").encode(),
    "quoted cells": lambda text: re.sub(r"(\S+)\t(\S+)\t(\S+)", r'"\1"\t"\2"\t"\3"', text).encode(),
    "floats": lambda text: re.sub(r"\t(\d+)\n", r"\t\1.0\n", text).encode(),
    "trailing tabs": lambda text: f"{text}\n".replace("\n", "\t\n").encode(),
}


@pytest.mark.parametrize("save", AS_PEOPLE_SAVE.values(), ids=AS_PEOPLE_SAVE)
def test_files_as_people_save_them_give_the_clean_files_items(tmp_path, corpus, save):
    clean = items_of(CodecMaskDataset(corpus))
    for file in corpus.rglob("*.txt"):
        file.write_bytes(save(file.read_text("utf-8")))
    pack_codec(corpus, tmp_path / "pack")
    assert items_of(CodecMaskDataset(corpus)) == clean
    assert items_of(CodecMaskDataset(tmp_path / "pack")) == clean


def test_silence_and_noise_symbols_are_dropped(corpus):
    (corpus / PHONEMES).write_text("<SIL> a b <MUSIC> c <NOISE> d <OTHER> e")
    assert CodecMaskDataset(corpus)[1]["x"].tolist() == [VOCAB[symbol] for symbol in "abcde"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (CODES, None, "missing"),
        (CODES, " \n", "is empty"),
        (CODES, "1 " * 60 + "\n" + "1 " * 59, "row 2 has 59 codes, but row 1 has 60"),
        (CODES, "1 2\n3 -1", "line 2: the code '-1' is negative"),
        (CODES, "1 2.0", "the code '2.0' is not an integer"),
        (CODES, "1,2", "the code '1,2' is not an integer"),
        (CODES, "1 \N{ARABIC-INDIC DIGIT THREE}", "is not an integer"),
        (CODES, "1 " + "9" * 30, "more than 18 digits"),
        (CODES, b"1 \xff", "not valid UTF-8"),
        (PHONEMES, None, "missing"),
        (PHONEMES, "", "is empty"),
        (PHONEMES, "a b QQ c d e", "the symbol 'QQ' is not in the vocabulary"),
        (PHONEMES, "a b c\nd e a", "2 lines of symbols"),
    ],
)
def test_a_bad_file_is_named_with_its_cause_or_skipped(tmp_path, corpus, name, content, cause):
    others = items_of(CodecMaskDataset(corpus), [0, *range(2, 20)])
    (corpus / name).unlink()
    if content is not None:
        (corpus / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        CodecMaskDataset(corpus)[1]
    with pytest.raises(DataError, match=f'{name}.*{cause}.*on_error="skip"'):
        pack_codec(corpus, tmp_path / "pack")
    assert not (tmp_path / "pack/pack.json").exists()

    report = pack_codec(corpus, tmp_path / "pack", on_error="skip")
    assert (report.items, len(report.skipped)) == (23, 1)
    assert cause in str(report)
    assert items_of(CodecMaskDataset(tmp_path / "pack")) == others
    assert items_of(CodecMaskDataset(corpus, on_error="skip")) == others


def test_a_code_over_the_vocabulary_is_refused_once_its_size_is_known(tmp_path, corpus):
    (corpus / CODES).write_text("\n".join(["2049 " * 50] * 4))
    message = f"{CODES}: the code 2049 is not below audio_vocab_size=2048"
    with pytest.raises(DataError, match=message):
        CodecMaskDataset(corpus)[1]
    with pytest.raises(DataError, match=message):
        pack_codec(corpus, tmp_path / "pack", audio_vocab_size=2048)
    assert pack_codec(corpus, tmp_path / "pack").items == 24


def test_packing_trusts_the_files_over_the_manifest(tmp_path, corpus, records):
    (corpus / "manifest/train.txt").write_text("0\tutt0\t50\n0\tutt1\t700\n")
    frames = [record["codes"].shape[1] for record in records[:2]]
    assert pack_codec(corpus, tmp_path / "pack").stale_frame_counts == 2
    packed, loose = CodecMaskDataset(tmp_path / "pack"), CodecMaskDataset(corpus)
    assert packed.frames.tolist() == frames
    assert items_of(loose, [1]) == items_of(packed, [1])
    with pytest.raises(DataError, match=f"utt0.txt: there are {frames[0]} frames.*says 50"):
        loose[0]


def test_an_id_that_is_listed_twice_gives_two_items_and_is_stored_once(tmp_path, corpus):
    manifest = corpus / "manifest/train.txt"
    manifest.write_text(manifest.read_text().splitlines(keepends=True)[0] * 2)
    pack_codec(corpus, tmp_path / "pack")
    assert Pack(tmp_path / "pack").index["codes.offset"][:2].tolist() == [0, 0]
    first, second = items_of(CodecMaskDataset(tmp_path / "pack"))
    assert first != second
    assert [first, second] == items_of(CodecMaskDataset(corpus))


@pytest.mark.parametrize("id", ["../encodec_codes/utt0", "/etc/hostname", "a/../../x", "..\\x"])
def test_an_id_cannot_lead_outside_the_corpus(tmp_path, corpus, id):
    (corpus / "manifest/train.txt").write_text(f"0\t{id}\t60")
    dataset = CodecMaskDataset(corpus)
    for use in (lambda: dataset[0], lambda: dataset.text_lengths):
        with pytest.raises(DataError, match="leads outside"):
            use()
    with pytest.raises(DataError, match="leads outside"):
        pack_codec(corpus, tmp_path / "pack")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("manifest/train.txt", "0\tutt0\t60\n\n0\tutt1\tmany", "line 3: .*'many'"),
        ("manifest/train.txt", "0\tutt0\t60\n0\tutt1", "line 2"),
        ("manifest/train.txt", "0 utt0 60", "line 1: expected"),
        ("manifest/train.txt", "0\tutt0\t-60", "line 1"),
        ("manifest/val.txt", "0\tutt0\t60", "two manifests for the split 'validation'"),
        ("vocab.txt", "0 a\nb 1", "line 2: expected"),
        ("vocab.txt", "0 a\n1 a", "line 2: the symbol 'a' already has the id 0"),
        ("vocab.txt", "0 a\n0 b", "line 2: the id 0 already belongs to 'a'"),
        ("vocab.txt", "\n", "vocab.txt is empty"),
    ],
)
def test_a_bad_manifest_or_vocabulary_is_refused_with_its_line(corpus, name, content, message):
    (corpus / name).write_text(content)
    with pytest.raises(DataError, match=message):
        CodecMaskDataset(corpus, on_error="skip")


def test_an_empty_manifest_is_a_split_without_items(tmp_path, corpus):
    (corpus / "manifest/test.txt").write_text("\n")
    assert pack_codec(corpus, tmp_path / "pack").splits == {"train": 20, "validation": 4}
    with pytest.raises(DataError, match="no items"):
        CodecMaskDataset(corpus, "test")


def test_folders_can_have_other_names(corpus):
    clean = items_of(CodecMaskDataset(corpus))
    shutil.copytree(corpus / "encodec_codes", corpus / "encodec_other")
    with pytest.raises(ConfigError, match="several folders of codes: encodec_codes, encodec_other"):
        CodecMaskDataset(corpus)
    (corpus / "phonemes").rename(corpus / "ipa")
    (corpus / "manifest").rename(corpus / "lists")
    with pytest.raises(FileNotFoundError, match="manifest_name"):
        CodecMaskDataset(corpus)
    names = {"manifest_name": "lists", "encodec_folder_name": "encodec_other"}
    with pytest.raises(FileNotFoundError, match="phn_folder_name"):
        CodecMaskDataset(TextCorpus(corpus, **names))
    assert items_of(CodecMaskDataset(TextCorpus(corpus, phn_folder_name="ipa", **names))) == clean


def test_files_past_the_limits_are_refused_unread(corpus):
    for name, size, limit in ((PHONEMES, 17 << 20, "16 MiB"), (CODES, 2 << 30, "1 GiB")):
        with open(corpus / name, "wb") as sparse:
            sparse.truncate(size)
        with pytest.raises(DataError, match=f"{name}.*{limit}"):
            CodecMaskDataset(corpus)[1]


@given(st.lists(st.lists(st.integers(0, 10**17), min_size=3, max_size=3), min_size=1, max_size=4))
def test_codes_read_back_as_written(rows):
    file = Location.of("memory://written/codes.txt")
    write(file, "\n".join(" ".join(map(str, row)) for row in rows).encode())
    assert read_codes(file).tolist() == rows


FRAGMENTS = [b"0", b"12", b"-", b".", b"a", b" ", b"\t", b"\n", b"\r", b"\0", b"\xef\xbb\xbf"]
FRAGMENTS += [b",", b";", b'"']


@given(st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=3), max_size=12).map(b"".join))
def test_any_bytes_give_a_result_or_a_data_error(data):
    file = Location.of("memory://fuzzed/manifest/train.txt")
    write(file, data)
    with contextlib.suppress(DataError):
        assert read_codes(file).min() >= 0
    with contextlib.suppress(DataError):
        assert set(read_phonemes(file, VOCAB)) <= set(VOCAB.values())
    with contextlib.suppress(DataError):
        assert min(read_vocab(file).values()) >= 0
    with contextlib.suppress(DataError):
        assert read_manifest(TextCorpus("memory://fuzzed"), "train").num_columns == 3
