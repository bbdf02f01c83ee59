import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.codec import oracle
from tests.codec.data import configs, random_codes
from torchdata_kit import CodecConfig, ConfigError, DataError
from torchdata_kit.codec import (
    build_sequence,
    infill_prompt,
    loss_mask,
    parse_sequence,
    spans_from_seconds,
)

TWO = CodecConfig(n_codebooks=2)
CODES = [[1, 2, 3], [4, 5, 6]]
_, G, P, E, S, M = range(2048, 2054)
SEQUENCE = [[S, 1, _, M, 3, E, _, M, 2, G, _], [_, S, 4, M, _, 6, E, M, _, 5, G]]


@st.composite
def clips_with_spans(draw):
    config, frames = draw(configs()), draw(st.integers(0, 12))
    count = draw(st.integers(0, config.max_n_spans))
    bounds = sorted(draw(st.lists(st.integers(0, frames), min_size=2 * count, max_size=2 * count)))
    spans = list(zip(bounds[::2], bounds[1::2], strict=True))
    mask_ids = draw(st.permutations(range(config.max_n_spans)))
    return config, random_codes(config, frames), spans, mask_ids


def test_the_worked_example():
    assert build_sequence(CODES, [(1, 2)], TWO).tolist() == SEQUENCE
    assert infill_prompt(CODES, [(1, 2)], TWO).tolist() == [row[:7] for row in SEQUENCE]
    assert build_sequence(CODES, [], TWO).tolist() == [[S, 1, 2, 3, E, _], [_, S, 4, 5, 6, E]]


@given(clips_with_spans())
def test_a_sequence_is_what_a_plain_loop_builds(clip):
    config, codes, spans, _ = clip
    assert build_sequence(codes, spans, config).tolist() == oracle.sequence(codes, spans, config)


@given(clips_with_spans(), st.integers(0, 3))
def test_parsing_a_sequence_gives_back_its_codes_and_spans(clip, padding):
    config, codes, spans, mask_ids = clip
    rows = oracle.sequence(codes, spans, config, mask_ids)
    padded = [row + [config.audio_pad_token] * padding for row in rows]
    parsed_codes, parsed_spans = parse_sequence(padded, config)
    assert (parsed_codes.tolist(), parsed_spans) == (codes.tolist(), spans)


@given(clips_with_spans(), st.data())
def test_a_damaged_sequence_is_refused_or_is_some_other_valid_sequence(clip, data):
    config, codes, spans, _ = clip
    y = build_sequence(codes, spans, config)
    row, column = (data.draw(st.integers(0, size - 1)) for size in y.shape)
    y[row, column] = data.draw(st.sampled_from([-1, config.vocab_size, config.mts, *y[0]]))
    y = y[:, : y.shape[1] - data.draw(st.integers(0, 1))]
    try:
        codes, spans = parse_sequence(y, config)
    except DataError:
        return
    assert oracle.sequence(codes, spans, config) == y.tolist()


def test_a_generated_span_may_have_another_length():
    prompt = infill_prompt(torch.tensor(CODES), [(1, 2)], TWO)
    generated = torch.tensor([[M, 7, 8, 9, G, _], [M, _, 10, 11, 12, G]])
    codes, spans = parse_sequence(torch.hstack([prompt, generated]), TWO)
    assert codes.dtype == torch.int64
    assert (codes.tolist(), spans) == ([[1, 7, 8, 9, 3], [4, 10, 11, 12, 6]], [(1, 4)])


@pytest.mark.parametrize(
    ("row", "column", "token", "message"),
    [
        (1, 9, _, "Row 1, column 9 of the sequence is 2048, where a code belongs"),
        (0, 9, 7, "Row 0, column 9 of the sequence is 7, where the token 2049 belongs"),
        (0, 7, M + 1, "Row 0, column 7 .* 2054, where the token 2053 belongs"),
        (0, 7, 5, r"mask tokens in the columns \[3\]"),
    ],
)
def test_a_malformed_sequence_is_refused_with_its_position(row, column, token, message):
    y = np.array(SEQUENCE)
    y[row, column] = token
    with pytest.raises(DataError, match=message):
        parse_sequence(y, TWO)


@given(clips_with_spans(), st.booleans(), st.booleans())
def test_the_loss_mask_of_a_padded_batch_is_what_a_plain_loop_marks(clip, mask_tokens, everything):
    config, codes, spans, mask_ids = clip
    rows = oracle.sequence(codes, spans, config, mask_ids)
    marks = [column for column, token in enumerate(rows[0]) if token >= config.mts]
    first = marks[len(spans)] if spans and not everything else 0
    expected = [
        [
            column >= first and token != config.empty_token and (mask_tokens or column not in marks)
            for column, token in enumerate(row)
        ][1:]
        + [False] * 2
        for row in rows
    ]
    batch = torch.tensor([[row + [config.audio_pad_token] * 2 for row in rows]] * 2)
    options = {"predict_mask_token": mask_tokens, "predict_all": everything}
    assert loss_mask(batch, config, **options).tolist() == [expected] * 2
    assert loss_mask(batch[0].numpy(), config, **options).tolist() == expected


def test_the_loss_mask_stays_on_the_batchs_device():
    mask = loss_mask(torch.zeros(3, 2, 9, dtype=torch.int64, device="meta"), TWO)
    assert (mask.device.type, mask.shape, mask.dtype) == ("meta", (3, 2, 8), torch.bool)


def test_the_raw_layout_is_the_codes():
    raw = CodecConfig(n_codebooks=2, layout="raw")
    assert build_sequence(CODES, [], raw).tolist() == CODES
    padded = [[*row, P] for row in CODES]
    assert parse_sequence(padded, raw)[0].tolist() == CODES
    assert loss_mask(padded, raw).tolist() == [[True, True, False]] * 2


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(0, 2), (1, 3)], "must not overlap"),
        ([(2, 1)], "in order"),
        ([(0, 4)], "inside the clip's 3 frames"),
        ([(-1, 1)], "inside"),
        ([(0.5, 1)], "pairs of frames"),
        ((0, 1), "pairs of frames"),
        ([(0, 0)] * 4, "4 spans, but the layout has mask tokens for 3"),
    ],
)
def test_bad_spans_are_refused(spans, message):
    with pytest.raises(DataError, match=message):
        build_sequence(CODES, spans, TWO)


def test_bad_codes_and_a_prompt_without_spans_are_refused():
    with pytest.raises(DataError, match="2048 is not below audio_vocab_size"):
        build_sequence([[2048], [0]], [], TWO)
    with pytest.raises(ConfigError, match=r"\[2, 3\] does not have n_codebooks=4"):
        build_sequence(CODES, [], CodecConfig())
    with pytest.raises(DataError, match="at least one span"):
        infill_prompt(CODES, [], TWO)


@pytest.mark.parametrize(
    ("times", "options", "spans"),
    [
        ([(1.0, 1.5)], {}, [(44, 81)]),
        ([(0.58, 1.1)], {"margin": 0}, [(29, 55)]),
        ([(0.011, 0.021)], {"margin": 0}, [(0, 2)]),
        ([(3.9, 9.0), (0.0, 0.1)], {}, [(0, 11), (189, 200)]),
        ([(1.0, 1.2), (1.6, 1.8)], {}, [(44, 96)]),
        ([(1.0, 1.2), (1.64, 1.8)], {}, [(44, 66), (76, 96)]),
        ([(1.0, 3.0), (1.5, 2.0)], {"margin": 0, "merge_gap": 0}, [(50, 150)]),
        ([(4.0, 4.0)], {"margin": 0}, [(200, 200)]),
        ([], {}, []),
    ],
)
def test_edits_in_seconds_become_spans(times, options, spans):
    assert spans_from_seconds(times, 200, CodecConfig(), **options) == spans


@pytest.mark.parametrize(
    "times", [[(2, 1)], [(9, 10)], [(float("nan"), 1)], [(0, 0), (1, 1), (2, 2), (3, 3)]]
)
def test_edits_that_make_no_valid_spans_are_refused(times):
    with pytest.raises(DataError, match="edit"):
        spans_from_seconds(times, 200, CodecConfig())


def test_the_known_good_layouts():
    for case in reference.cases("masked_layouts"):
        config, spans = CodecConfig.from_args(case["params"]), list(map(tuple, case["spans"]))
        y = build_sequence(torch.tensor(case["codes"]), spans, config)
        assert y.tolist() == case["expected"]
        assert infill_prompt(case["codes"], spans, config).tolist() == case["inference_prefix"]
        assert parse_sequence(y, config)[1] == spans
        for variant in case["loss_mask"]:
            options = {name: variant[name] for name in ("predict_mask_token", "predict_all")}
            assert loss_mask(y, config, **options).tolist() == variant["mask"]
