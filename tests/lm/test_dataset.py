import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.codec import data
from tests.codec.data import batch_of, items_of, plain
from tests.lm.oracle import (
    CLONING,
    N_CODES,
    PAD,
    SPEECH,
    make_records,
    packed,
    padded,
    sequence,
    templates,
)
from torchdata_kit import CodecLMDataset, ConfigError, DataError, PackWriter, pack_codec
from torchdata_kit.lm import Codes, Template, Text, Tokens
from torchdata_kit.pack.opening import read_header
from torchdata_kit.storage.location import Location

RECORDS = make_records()
ITEMS = [sequence(SPEECH.parts, record) for record in RECORDS]


@pytest.fixture
def pack(tmp_path):
    return pack_codec(RECORDS, tmp_path / "pack").dest


def damage(pack, item, code):
    """Overwrite an item's first code in its shard, as a bad disk would."""
    count = sum(record["codes"].size for record in RECORDS)
    (shard,) = (m for f in pack.glob("*.npy") if (m := np.load(f, "r+")).size == count)
    shard[sum(record["codes"].size for record in RECORDS[:item])] = code
    shard.flush()


@pytest.mark.filterwarnings("ignore:No part of the template has loss")
@settings(max_examples=60)
@given(st.data(), st.integers(1, 3), st.none() | st.integers(0, 40))
def test_items_lengths_and_batches_equal_a_plain_loop(source, codebooks, spare):
    template, _ = source.draw(templates(codebooks, partners=False))
    records = make_records(6, codebooks, source.draw(st.integers(0, 999)))
    items = [sequence(template.parts, record) for record in records]
    lengths = [len(item["labels"]) for item in items]
    row_length = None if spare is None else max(lengths) + spare
    dataset = CodecLMDataset(records, template=template, row_length=row_length)
    assert (dataset.lengths.tolist(), dataset.row_length) == (lengths, row_length)
    assert items_of(dataset) == items

    indices = source.draw(st.lists(st.integers(0, 5), min_size=1, max_size=9))
    chosen = [items[index] for index in indices]
    expected = padded(chosen) if spare is None else packed(chosen, row_length)
    assert plain(batch_of(dataset, indices)) == expected
    assert plain(dataset.collate([dataset[index] for index in indices])) == expected
    assert plain(dataset.collate(chosen)) == expected


def test_a_pack_its_corpus_and_its_records_give_the_same_batch_and_filter_nothing(tmp_path):
    records = data.make_records(5, 3)
    records[0] |= {"codes": records[0]["codes"][:, :1], "text": ["z"]}
    records[1] |= {"codes": np.tile(records[1]["codes"], 20), "text": ["x"] * 500}
    corpus = data.write_corpus(tmp_path / "corpus", records)
    pack_codec(corpus, tmp_path / "pack")
    records = [each | {"text": [data.VOCAB[s] for s in each["text"]]} for each in records]
    template = Template([Text(), Codes(offset=100, stride=2048, loss=True)], pad_id=PAD)
    items = [sequence(template.parts, record) for record in records]
    for source in (corpus, tmp_path / "pack", iter(records)):
        dataset = CodecLMDataset(source, template=template)
        assert plain(batch_of(dataset)) == padded(items)
        assert dataset.lengths.tolist() == [len(item["labels"]) for item in items]
    assert CodecLMDataset(corpus, template=template).vocab == data.VOCAB


def test_a_batch_comes_through_a_worker_with_its_types_and_columns(pack):
    dataset = CodecLMDataset([pack, RECORDS], template=SPEECH, row_length=40, columns=["speaker"])
    dataset = pickle.loads(pickle.dumps(dataset))
    options = {"batch_sampler": [[13, 0, 2]], "collate_fn": dataset.collate, "num_workers": 1}
    (batch,) = DataLoader(dataset, **options)
    assert batch.pop("speaker") == ["speaker1", "speaker0", "speaker2"]
    assert plain(batch) == packed([ITEMS[1], ITEMS[0], ITEMS[2]], 40)
    assert (batch["labels"].dtype, batch["cu_seq_lens_q"].dtype) == (torch.int64, torch.int32)


def test_collating_a_users_items_keeps_their_sequences_apart():
    collate = CodecLMDataset(RECORDS, template=SPEECH, row_length=4).collate
    item = {"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1, 1]}
    batch = collate([item, item])
    assert batch["labels"].tolist() == [[-100, 2, -100, 2]]
    assert "attention_mask" not in batch
    with pytest.raises(DataError, match="Item 1 of the batch has 2 input_ids, but 1 labels"):
        collate([item, item | {"labels": [1]}])


def test_an_item_longer_than_a_row_is_refused_and_can_be_selected_away():
    dataset = CodecLMDataset(RECORDS, template=SPEECH, row_length=20)
    with pytest.raises(ConfigError, match=r"row_length=20.*select"):
        batch_of(dataset)
    short = [item for item in ITEMS if len(item["labels"]) <= 20]
    assert plain(batch_of(dataset.select(dataset.lengths <= 20))) == packed(short, 20)
    assert (np.diff(dataset.lengths[dataset.ordered_indices()]) >= 0).all()


@pytest.mark.parametrize("stride", [0, N_CODES])
def test_a_damaged_code_never_reaches_the_model(pack, tmp_path, stride):
    damage(tmp_path / "pack", 1, N_CODES)
    template = Template([Codes(offset=100, stride=stride, loss=True)], pad_id=PAD)
    with pytest.raises(DataError, match=r"utt1.*the code 16"):
        batch_of(CodecLMDataset(pack, template=template))
    skipping = CodecLMDataset(pack, template=template, row_length=25, on_error="skip")
    others = [sequence(template.parts, record) for record in RECORDS if record["id"] != "utt1"]
    assert plain(batch_of(skipping)) == packed(others, 25)


def test_a_code_beyond_the_stride_in_a_corpus_is_refused_when_it_is_read(tmp_path):
    records = [each | {"split": "train", "text": ["z"]} for each in make_records(70)]
    records[1]["codes"][0, 0] = N_CODES
    dataset = CodecLMDataset(data.write_corpus(tmp_path, records), template=SPEECH)
    with pytest.raises(DataError, match=r"utt1.*the code 16"):
        dataset[1]


def test_a_stand_in_for_a_bad_item_fits_the_row(tmp_path):
    with PackWriter(tmp_path / "pack") as writer:
        for name, code, frames in (("short", 1, 2), ("bad", -1, 8), ("long", 2, 9)):
            writer.add(name, {"codes": np.full((1, frames), code)})
    template = Template([Codes(offset=100, loss=True)], pad_id=PAD)
    dataset = CodecLMDataset(tmp_path / "pack", template=template, row_length=8, on_error="skip")
    assert dataset[1]["input_ids"].tolist() == [101, 101]


def test_a_transform_may_shorten_an_item_and_the_batch_then_has_fewer_rows():
    def first_frame(record, rng):
        return record | {"codes": record["codes"][:, :1], "text": record["text"][:1]}

    dataset = CodecLMDataset(RECORDS, template=SPEECH, row_length=36, transform=first_frame)
    expected = packed([sequence(SPEECH.parts, first_frame(each, None)) for each in RECORDS], 36)
    assert plain(batch_of(dataset)) == expected
    assert len(expected["labels"]) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": [1] * 7}, "made it longer"),
        ({"codes": np.ones((2, 11), int)}, "made it longer"),
        ({"codes": [[0], [N_CODES]]}, "after the transform, the code 16"),
        ({"text": [97]}, "after the transform, the text id 97"),
    ],
)
def test_a_transform_may_neither_lengthen_an_item_nor_leave_its_ids(pack, change, message):
    with pytest.raises(DataError, match=message):
        CodecLMDataset(pack, template=SPEECH, transform=lambda record, rng: record | change)[0]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([Codes(offset=100, stride=15)], "codes up to 15: stride=15 is too small"),
        ([Codes(offset=100, stride=16), Tokens(131)], "codebook 1 begin at 116.*token at 131"),
        ([Codes(offset=84)], "run into pad_id at 99"),
        ([Text(offset=81), Codes(offset=100)], "text ids go up to 19.*run into the codes at 100"),
        ([Text(offset=115), Codes(offset=100)], "run into the text at 115"),
        ([Codes(offset=100), Codes(offset=110)], "run into the codes at 110"),
        ([Codes(offset=100, stride=16), Codes(offset=116, stride=16)], "overlap"),
        ([Codes(offset=100, n_codebooks=3)], "has 3 codebooks. Lower"),
    ],
)
@pytest.mark.parametrize("in_memory", [False, True])
def test_ids_that_would_overlap_are_refused_at_construction(pack, in_memory, parts, message):
    template = Template([Tokens(0, loss=True), *parts], pad_id=PAD)
    with pytest.raises(ConfigError, match=message):
        CodecLMDataset(RECORDS if in_memory else pack, template=template)


def test_ranges_of_ids_may_touch(pack):
    parts = [Text(offset=47), Codes(offset=67, stride=16, loss=True), Tokens(50)]
    template = Template(parts, pad_id=PAD)
    assert items_of(CodecLMDataset(pack, template=template)) == [
        sequence(parts, r) for r in RECORDS
    ]


@pytest.mark.parametrize(
    ("recorded", "message"),
    [
        ({"audio_vocab_size": 17}, "codebooks have 17 codes: stride=16"),
        ({"text_vocab_size": 98}, "text ids go up to 97"),
        ({"text_vocab_size": 97, "audio_vocab_size": 16}, None),
        ({"text_vocab_size": 132}, None),  # A tokenizer that has the codes' ids as its own.
    ],
)
def test_the_sizes_that_a_pack_records_count_too(pack, tmp_path, recorded, message):
    header = replace(read_header(Location.of(pack)), metadata=recorded)
    (tmp_path / "pack/pack.json").write_bytes(header.to_bytes())
    if message is None:
        assert items_of(CodecLMDataset(pack, template=SPEECH)) == ITEMS
    else:
        with pytest.raises(ConfigError, match=message):
            CodecLMDataset(pack, template=SPEECH)


def test_a_packs_frame_rate_gives_its_hours(tmp_path):
    records = [{"id": "a", "codes": np.zeros((1, 900), int), "text": [1]}]
    pack = pack_codec(records, tmp_path / "pack", encodec_sr=0.125).dest
    assert "1 items, 2.00 hours" in repr(CodecLMDataset(pack, template=SPEECH))


WITHOUT_TEXT = [{"id": "a", "codes": [[1], [2]]}]
THREE_CODEBOOKS = [{"id": "b", "codes": [[1], [2], [3]], "text": [1]}]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (RECORDS, {"template": [Text()]}, "must be a torchdata_kit.lm.Template"),
        (RECORDS, {"template": CLONING}, "partner=True.*partner_by="),
        (RECORDS, {"partner_by": "speaker"}, "no part with partner=True"),
        (RECORDS, {"template": CLONING, "partner_by": "voice"}, "'voice'.*'speaker'"),
        (RECORDS, {"row_length": 0}, "row_length must be at least 1"),
        (RECORDS, {"columns": ["attention_mask"]}, "one of a batch's keys"),
        (RECORDS, {"split": None}, "split must be a name"),
        (WITHOUT_TEXT, {}, "has no texts.*Remove that part"),
        (RECORDS + THREE_CODEBOOKS, {}, r"items of .* from 2 to 3 codebooks.*n_codebooks="),
        ([RECORDS, THREE_CODEBOOKS], {}, r"sources have from 2 to 3 codebooks.*n_codebooks="),
    ],
)
def test_a_bad_setting_says_what_to_change(source, options, message):
    with pytest.raises(ConfigError, match=message):
        CodecLMDataset(source, **{"template": SPEECH, **options})


def test_a_text_part_needs_a_pack_with_texts_and_warns_of_items_without(tmp_path):
    with pytest.raises(ConfigError, match="has no texts"):
        CodecLMDataset(pack_codec(WITHOUT_TEXT, tmp_path / "none").dest, template=SPEECH)
    some = pack_codec(WITHOUT_TEXT + RECORDS, tmp_path / "some").dest
    with pytest.warns(UserWarning, match="1 items of .* have no text"):
        assert CodecLMDataset(some, template=SPEECH)[0]["input_ids"].tolist()[:2] == [90, 91]


def test_a_template_without_any_loss_gets_a_warning():
    with pytest.warns(UserWarning, match="loss=True"):
        CodecLMDataset(RECORDS, template=Template([Codes(offset=1)], pad_id=0))
