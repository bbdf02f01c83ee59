import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.codec.data import plain
from tests.lm.oracle import CLONING, PAD, SPEECH, make_records, sequence, templates
from torchdata_kit import ConfigError, DataError
from torchdata_kit.lm import Codes, Template, Text, Tokens

RECORD = {"codes": [[1, 2, 3], [4, 5, 6]], "text": [7, 0]}


@st.composite
def cases(draw):
    codebooks = draw(st.integers(1, 4))
    template, own = draw(templates(codebooks))
    record, partner = make_records(2, codebooks, draw(st.integers(0, 999)))
    has_partner = any(getattr(part, "partner", False) for part in template.parts)
    return template, own, record, partner if has_partner else None


def test_a_sequence_worked_by_hand():
    item = SPEECH.build(RECORD)
    assert item["input_ids"].tolist() == [90, 10, 3, 91, 101, 120, 102, 121, 103, 122, 92]
    assert item["labels"].tolist() == [-100] * 4 + [101, 120, 102, 121, 103, 122, 92]
    assert item["input_ids"].dtype == item["labels"].dtype == torch.int64
    assert SPEECH.prompt({"text": [7, 0]}).tolist() == [90, 10, 3, 91]
    assert pickle.loads(pickle.dumps(SPEECH)) == SPEECH


@given(cases())
def test_a_sequence_and_its_prompt_equal_a_plain_loop(case):
    template, own, record, partner = case
    assert plain(template.build(record, partner)) == sequence(template.parts, record, partner)
    expected = sequence(template.parts[:own], record, partner)["input_ids"]
    assert template.prompt({"text": record["text"]}, partner).tolist() == expected


@given(cases(), st.integers(0, 2))
def test_parsing_what_follows_the_prompt_gives_back_the_codes(case, padding):
    template, own, record, partner = case
    part, ids = template.parts[own], template.build(record, partner)["input_ids"]
    codes = record["codes"][: part.n_codebooks, : part.max_frames]
    generated = ids[len(template.prompt(record, partner)) :].tolist() + [PAD] * padding
    assert np.array_equal(template.parse(generated, len(codes)), codes)


@pytest.mark.parametrize(
    ("ids", "codes"),
    [
        ([101, 120, 102], [[1], [4]]),
        ([101, 120, 102, 92, 5, 92], [[1], [4]]),
        ([92], [[], []]),
        ([], [[], []]),
    ],
)
def test_parsing_drops_a_partial_frame_and_what_follows_the_closing_token(ids, codes):
    assert SPEECH.parse(ids, 2).tolist() == codes
    assert SPEECH.parse(torch.tensor(ids, dtype=torch.int16), 2).equal(torch.tensor(codes).long())


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([101, 120, 120, 92], "120 at position 2 is no code of codebook 0"),
        ([101, 115], "115 at position 1 is no code of codebook 1"),
        ([101, 132], "132 at position 1"),
        ([101, PAD, 102, 120], "99 at position 1"),
        ([90, 10, 91, 101, 120], "after the prompt"),
        ([[101, 120]], r"one sequence.*\[1, 2\]"),
        ([101.0, 120.0], "float64"),
    ],
)
def test_a_wrong_id_is_named_with_its_position(ids, message):
    with pytest.raises(DataError, match=message):
        SPEECH.parse(ids, 2)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"codes": [[16], [0]]}, "16 in codes does not fit: stride=16"),
        ({"codes": [[0], [-1]]}, "-1 in codes is negative"),
        ({"text": [97]}, "97 in text does not fit.*run into codebook 0 at 100"),
        ({"text": None}, "'text'"),
        ({"text": ["a"]}, "must be integers"),
        ({"codes": [1, 2]}, "codebooks, frames"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(record, message):
    with pytest.raises(DataError, match=message):
        SPEECH.build(RECORD | record)


def test_too_few_codebooks_and_a_partner_with_others_are_refused():
    with pytest.raises(DataError, match="2 rows of codes, but n_codebooks is 3"):
        Template([Codes(offset=1, n_codebooks=3)], pad_id=0).build(RECORD)
    with pytest.raises(DataError, match="1 and 2 codebooks"):
        CLONING.build(RECORD, RECORD | {"codes": [[1]]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Tokens, "at least one id"),
        (lambda: Tokens([1, 2]), "must be an integer"),
        (lambda: Text(offset=-1), "offset must be at least 0"),
        (lambda: Text(loss="no"), "loss must be True or False"),
        (lambda: Codes(offset=1, max_frames=0), "max_frames must be at least 1"),
        (lambda: Template([1, Codes(offset=5)], pad_id=0), "list of Tokens"),
        (lambda: Template(Codes(offset=5), pad_id=0), "list of Tokens"),
        (lambda: Template([Codes(offset=5, partner=True)], pad_id=0), "own codes"),
        (lambda: Template([Codes(offset=5)], pad_id=None), "pad_id must be an integer"),
        (lambda: Template([Codes(offset=5)], pad_id=5), "run into pad_id at 5"),
        (lambda: Template([Text(), Codes(offset=0)], pad_id=9000), "overlap"),
        (lambda: CLONING.build(RECORD), "Pass partner="),
        (lambda: SPEECH.build(RECORD, RECORD), "Leave out partner="),
        (lambda: SPEECH.parse([101]), "Pass n_codebooks"),
        (lambda: Template([Codes(offset=1, n_codebooks=2)], pad_id=0).parse([], 3), "2 in the"),
    ],
)
def test_a_bad_setting_says_what_to_change(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
