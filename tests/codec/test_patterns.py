import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import reference
from torchdata_kit import CoarseFirstPattern, ConfigError, DataError, DelayPattern, UnrolledPattern
from torchdata_kit.codec.patterns import normalise_delays
from torchdata_kit.tensors import is_tensor, like, to_numpy

THREE_ROWS = [
    DelayPattern([2, 0, 1], 0, fill_end=1, empty_initial=1),
    DelayPattern.moshi([0, 2, 1], [1, 0, 0]),
    UnrolledPattern([0, 1, 1], 1),
    CoarseFirstPattern([0, 1], 1, keep_tail=False),
]
every_kind = pytest.mark.parametrize(
    "pattern", THREE_ROWS, ids=["delay", "cut", "unroll", "coarse"]
)
kinds = st.sampled_from([np.asarray, torch.as_tensor])


def clip(*shape):
    """Distinct positive codes, so that they differ from the negative fills drawn below."""
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)


def per_row(fill, rows):
    return [fill] * rows if isinstance(fill, int) else list(fill)


def row_count(pattern):
    if isinstance(pattern, UnrolledPattern):
        return len(pattern.flattening)
    return len(pattern.delays) + isinstance(pattern, CoarseFirstPattern)


def end_fill(pattern):
    fill_end = getattr(pattern, "fill_end", None)
    return per_row(pattern.fill if fill_end is None else fill_end, row_count(pattern))


def by_loop(pattern, codes):
    """The sequence of one clip, token by token."""
    fills, frames, rows = per_row(pattern.fill, len(codes)), codes.shape[1], []
    for k, (tokens, fill) in enumerate(zip(codes.tolist(), fills, strict=True)):
        row = [fill] * pattern.empty_initial
        if isinstance(pattern, UnrolledPattern):
            for token in tokens:
                for group in range(max(pattern.flattening) + 1):
                    row.append(token if group == pattern.flattening[k] else fill)
        elif isinstance(pattern, DelayPattern):
            after = max(pattern.delays) - pattern.delays[k] + pattern.empty_final
            row += [fill] * pattern.delays[k] + tokens + [end_fill(pattern)[k]] * after
        elif k == 0:
            row += tokens + [fill] * (frames + max(pattern.delays))
        else:
            delay = pattern.delays[k - 1]
            row += [fill] * (frames + delay) + tokens + [fill] * (max(pattern.delays) - delay)
        if not getattr(pattern, "keep_tail", True):
            row = row[: len(row) - (max(pattern.delays) - min(pattern.delays))]
        rows.append(row)
    return np.array(rows, int)


def complete_frames(pattern, codes):
    """The frames of which every code is in the sequence."""
    return codes[:, np.isin(codes, by_loop(pattern, codes)).all(0)]


@st.composite
def patterns(draw):
    kind = draw(st.sampled_from([DelayPattern, UnrolledPattern, CoarseFirstPattern]))
    delays = draw(st.lists(st.integers(0, 6), min_size=1, max_size=4))
    rows = len(delays) + (kind is CoarseFirstPattern)
    ids = st.integers(-9, -1)
    fills = ids | st.lists(ids, min_size=rows, max_size=rows)
    options = {"empty_initial": draw(st.integers(0, 2))}
    if kind is not UnrolledPattern:
        options["keep_tail"] = draw(st.booleans())
    if kind is DelayPattern:
        options |= {"fill_end": draw(st.none() | fills), "empty_final": draw(st.integers(0, 3))}
    return kind(delays, draw(fills), **options)


def pattern_of(case):
    params = case["params"]
    if case["family"] == "parler":
        ids = params["bos_token_id"], params["eos_token_id"]
        return DelayPattern.parler(params["num_codebooks"], *ids)
    if case["family"] == "dia":
        return DelayPattern.dia(params["delay_pattern"], params["bos_value"])
    if case["family"] == "moshi":
        return DelayPattern.moshi(params["delays"], params["initial"])
    rows, special = params["n_q"], params["special_token"]
    keep_tail = not params["keep_only_valid_steps"]
    if params["provider"] == "UnrolledPatternProvider":
        return UnrolledPattern(params.get("flattening", rows), special, empty_initial=1)
    if params["provider"] == "CoarseFirstPattern":
        delays = params.get("delays", [0] * (rows - 1))
        return CoarseFirstPattern(delays, special, empty_initial=1, keep_tail=keep_tail)
    parallel = params["provider"] == "ParallelPatternProvider"
    return DelayPattern.musicgen(
        [0] * rows if parallel else params.get("delays", rows),
        special,
        empty_initial=params.get("empty_initial", 0),
        keep_tail=keep_tail,
    )


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_every_known_good_case_is_reproduced(kind):
    for case in reference.cases("patterns"):
        pattern, codes = pattern_of(case), np.array(case["codes"])
        assert pattern.apply(kind(codes)).tolist() == case["expected"], case["name"]
        if "valid" in case:
            assert pattern.valid(codes.shape[1]).tolist() == case["valid"], case["name"]
        complete = codes[:, np.isin(codes, case["expected"]).all(0)]
        assert pattern.revert(kind(case["expected"])).tolist() == complete.tolist(), case["name"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (DelayPattern(2, 0), [[1, 2, 3, 0], [0, 4, 5, 6]]),
        (DelayPattern.musicgen(2, 9), [[9, 1, 2, 3, 9], [9, 9, 4, 5, 6]]),
        (DelayPattern.parler(2, 8, 9), [[1, 2, 3, 9, 9], [8, 4, 5, 6, 9]]),
        (DelayPattern.dia([0, 2], 8), [[1, 2, 3], [8, 8, 4]]),
        (DelayPattern.moshi([1, 0], [8, 9]), [[8, 8, 1, 2], [9, 4, 5, 6]]),
        (UnrolledPattern(2, 0), [[1, 0, 2, 0, 3, 0], [0, 4, 0, 5, 0, 6]]),
        (CoarseFirstPattern([1], 0), [[1, 2, 3, 0, 0, 0, 0], [0, 0, 0, 0, 4, 5, 6]]),
    ],
)
def test_each_pattern_gives_its_worked_example(pattern, expected):
    assert pattern.apply([[1, 2, 3], [4, 5, 6]]).tolist() == expected


def test_dia_and_moshi_keep_their_width_when_every_row_is_delayed():
    dia, moshi = DelayPattern.dia([1, 2], 9), DelayPattern.moshi([1, 2], 9)
    assert dia.apply(clip(2, 3)).tolist() == [[9, 1, 2], [9, 9, 4]]
    assert moshi.apply(clip(2, 3)).tolist() == [[9, 9, 1, 2], [9, 9, 9, 4]]
    for pattern in dia, moshi:
        assert pattern.revert(pattern.apply(clip(2, 3))).tolist() == [[1], [4]]


def test_parler_takes_a_clip_shorter_than_its_delays():
    sequence = DelayPattern.parler(4, 8, 9).apply(clip(4, 1))
    assert sequence.tolist() == [[1, 9, 9, 9, 9], [8, 2, 9, 9, 9], [8, 8, 3, 9, 9], [8, 8, 8, 4, 9]]


@settings(max_examples=400)
@given(patterns(), st.integers(0, 9), st.lists(st.integers(0, 2), max_size=2), kinds)
def test_every_clip_matches_a_plain_loop_and_reverts(pattern, frames, leading, kind):
    rows = row_count(pattern)
    codes, alone = clip(*leading, rows, frames), by_loop(pattern, clip(rows, frames))
    sequence = pattern.apply(kind(codes))
    reverted = pattern.revert(sequence)

    assert type(sequence) is type(reverted) is type(kind(codes))
    assert sequence.shape == (*leading, *alone.shape)
    assert pattern.sequence_length(frames) == alone.shape[1]
    assert pattern.valid(frames).tolist() == (alone > 0).tolist()
    for item in np.ndindex(*leading):
        assert sequence[item].tolist() == by_loop(pattern, codes[item]).tolist()
        assert reverted[item].tolist() == complete_frames(pattern, codes[item]).tolist()
    if getattr(pattern, "keep_tail", True):
        assert np.array_equal(reverted, codes)


@settings(max_examples=400)
@given(patterns(), st.lists(st.integers(0, 9), min_size=1, max_size=4), st.integers(0, 2), kinds)
def test_an_item_of_a_padded_batch_is_laid_out_as_it_is_alone(pattern, lengths, spare, kind):
    frames = max(lengths) + spare
    codes = clip(len(lengths), row_count(pattern), frames)
    sequence = pattern.apply(kind(codes), lengths=kind(lengths))
    reverted = pattern.revert(sequence, lengths=lengths)
    widths = pattern.sequence_length(kind(lengths))

    assert pattern.valid(frames, lengths=kind(lengths)).tolist() == (sequence > 0).tolist()
    for item, length in enumerate(lengths):
        alone = by_loop(pattern, codes[item, :, :length])
        complete = complete_frames(pattern, codes[item, :, :length])
        assert widths[item] == alone.shape[1]
        assert sequence[item, :, : alone.shape[1]].tolist() == alone.tolist()
        assert (end_fill(pattern) == to_numpy(sequence[item, :, alone.shape[1] :]).T).all()
        assert reverted[item, :, : complete.shape[1]].tolist() == complete.tolist()
        assert not reverted[item, :, complete.shape[1] :].any()


@every_kind
@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_one_length_per_item_serves_logits(pattern, kind):
    # As many classes as items, so that lengths on the wrong axis would go unnoticed by shape.
    logits = kind(clip(2, 2, 3, pattern.sequence_length(6)) / 2)
    reverted = pattern.revert(logits, lengths=[6, 4])
    for label in range(2):
        assert (reverted[:, label] == pattern.revert(logits[:, label], lengths=[6, 4])).all()


@every_kind
@pytest.mark.parametrize("lengths", [None, [4, 3]])
def test_gradients_match_finite_differences(pattern, lengths):
    for step, width in (pattern.apply, 4), (pattern.revert, pattern.sequence_length(4)):
        x = torch.tensor(clip(2, 3, width), dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(step, (x, lengths))


@every_kind
def test_nan_in_padding_reaches_no_result(pattern):
    codes = torch.ones(2, 3, 5)
    codes[1, :, 3:] = torch.nan
    sequence = pattern.apply(codes, lengths=[5, 3])
    assert sequence.isfinite().all()
    sequence[~pattern.valid(5, lengths=torch.tensor([5, 3]))] = torch.nan
    assert pattern.revert(sequence, lengths=[5, 3]).isfinite().all()


DTYPES = ["bool", "uint8", "int16", "uint16", "uint32", "uint64", "float16", "complex64"]


@every_kind
@pytest.mark.parametrize("lengths", [None, [5, 3]])
def test_every_dtype_is_kept(pattern, lengths):
    bits = clip(2, 3, 5) % 2
    sequence = pattern.apply(bits, lengths)
    inputs = [bits.astype(name) for name in DTYPES]
    for name in [*DTYPES, "bfloat16", "float8_e4m3fn"]:
        if hasattr(torch, name):
            inputs.append(torch.tensor(bits).to(getattr(torch, name)))
    for codes in inputs:
        applied = pattern.apply(codes, lengths)
        reverted = pattern.revert(applied, lengths)
        assert applied.dtype == reverted.dtype == codes.dtype
        assert np.array_equal(to_numpy(applied), sequence)
        assert np.array_equal(to_numpy(reverted), pattern.revert(sequence, lengths))


@every_kind
@pytest.mark.parametrize("device", [None, "cpu", "meta"])
def test_results_stay_on_the_device_of_the_input(pattern, device):
    lengths = device and torch.tensor([5, 3], device=device)
    codes = torch.empty(2, 3, 5, device="meta", requires_grad=True)
    sequence = pattern.apply(codes, lengths)
    reverted = pattern.revert(sequence, lengths)
    reverted.sum().backward()
    assert all(x.is_meta for x in (sequence, reverted, codes.grad))
    assert sequence.shape == pattern.apply(clip(2, 3, 5)).shape
    if device:
        assert pattern.valid(5, lengths).device == lengths.device
        assert pattern.sequence_length(lengths).device == lengths.device


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_results_own_their_memory_and_strided_input_is_read_right(kind):
    pattern, codes = DelayPattern([0, 0], 0), kind(clip(5, 2)).T
    for result in pattern.apply(codes), pattern.revert(codes):
        assert result.tolist() == codes.tolist()
        assert not np.shares_memory(to_numpy(result), to_numpy(codes))


@pytest.mark.parametrize("empty_initial", [0, 2])
def test_reverting_goes_by_position_so_a_code_may_equal_the_fill(empty_initial):
    pattern, codes = DelayPattern(2, 0, empty_initial=empty_initial), [[0, 7, 0], [0, 0, 5]]
    assert pattern.revert(pattern.apply(codes)).tolist() == codes
    assert pattern.valid(3).sum() == 6


@every_kind
def test_three_delays_for_four_codebooks_is_an_error_with_both_counts(pattern):
    for step in pattern.apply, pattern.revert:
        with pytest.raises(ConfigError, match=r"for 3 codebooks.* has 4 rows"):
            step(clip(4, 10))
        with pytest.raises(ConfigError, match="no rows"):
            step(clip(3))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("uint8", 256), ("uint8", -1), ("int16", 2**15), ("float16", 2049), ("float16", 2**20)],
)
def test_a_fill_that_the_dtype_would_change_is_refused(dtype, fill):
    for codes in np.zeros((2, 4), dtype), torch.zeros(2, 4, dtype=getattr(torch, dtype)):
        for pattern in DelayPattern(2, [0, fill]), DelayPattern(2, 0, fill_end=fill):
            with pytest.raises(ConfigError, match=f"fill {fill} does not fit .*{dtype}"):
                pattern.apply(codes)
            assert pattern.revert(codes).shape == (2, 3)


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_a_fill_beyond_the_precision_of_floats_is_exact(kind):
    sequence = DelayPattern(2, 2**63 - 1).apply(kind(clip(1, 2, 2)), lengths=[1])
    assert sequence.tolist() == [[[1, 2**63 - 1, 2**63 - 1], [2**63 - 1, 3, 2**63 - 1]]]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([5, 6], "holds 6, but the batch has 5 frames"),
        ([5, -1], "negative"),
        ([5.0, 2.5], "whole numbers"),
        ([True, False], "whole numbers"),
        ([5, 5, 5], r"shape \[3\], but the batch has shape \[2, 3, "),
        ([[5, 5, 5]] * 2, "one length per item"),
    ],
)
def test_bad_lengths_are_named(lengths, message):
    pattern = DelayPattern(3, 0)
    for step, width in (pattern.apply, 5), (pattern.revert, 7):
        with pytest.raises(DataError, match=message):
            step(clip(2, 3, width), lengths=lengths)


@every_kind
@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_a_batch_may_have_no_items(pattern, kind):
    sequence = pattern.apply(kind(clip(0, 3, 5)), lengths=[])
    assert sequence.shape == (0, *by_loop(pattern, clip(3, 5)).shape)
    assert len(pattern.revert(sequence, lengths=[])) == 0


def test_lengths_in_a_narrow_dtype_do_not_overflow():
    pattern, lengths = UnrolledPattern(3, 0), torch.tensor([200], dtype=torch.uint8)
    assert pattern.sequence_length(lengths).tolist() == [600]
    assert pattern.valid(300, lengths).sum() == 600


@pytest.mark.parametrize(
    ("pattern", "width"),
    [(DelayPattern(3, 0), 1), (UnrolledPattern(3, 0), 7), (CoarseFirstPattern([0, 0], 0), 5)],
)
def test_a_width_that_no_clip_gives_is_refused(pattern, width):
    with pytest.raises(DataError, match=f"has {width} columns"):
        pattern.revert(clip(3, width))


@pytest.mark.parametrize("delays", [3, np.int8(3), range(3), np.arange(3), torch.arange(3)])
def test_delays_are_a_count_or_any_sequence(delays):
    assert repr(normalise_delays(delays)) == "(0, 1, 2)"


@pytest.mark.parametrize("delays", [0, -1, [], [0, -1], [0.5], [[0]], True, "01", None, {0, 1}])
def test_other_delays_are_refused(delays):
    with pytest.raises(ConfigError, match="delays"):
        normalise_delays(delays)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DelayPattern(3, [1, 2]), "fill has 2 ids, but the pattern has 3 rows"),
        (lambda: CoarseFirstPattern([0, 0], [1, 2]), "fill has 2 ids, but the pattern has 3 rows"),
        (lambda: DelayPattern(3, 0, fill_end=[1]), "fill_end has 1"),
        (lambda: DelayPattern(3, 0.5), "fill must be an integer"),
        (lambda: DelayPattern(3, 2**63), "fill must fit int64"),
        (lambda: DelayPattern(3, 0, empty_final=-1), "empty_final"),
        (lambda: DelayPattern.musicgen(3, 0, empty_initial=-1), "empty_initial"),
        (lambda: UnrolledPattern([0, -1], 0), r"flattening\[1\]"),
        (lambda: DelayPattern(3, 0).valid(-1), "frames"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize("pattern", [*THREE_ROWS, DelayPattern.dia([1, 2, 3], 0)])
def test_patterns_are_frozen_values(pattern):
    for copy in pickle.loads(pickle.dumps(pattern)), dataclasses.replace(pattern):
        assert {copy} == {pattern}
        assert np.array_equal(copy.apply(clip(3, 4)), pattern.apply(clip(3, 4)))
    assert -7 in dataclasses.replace(pattern, fill=-7).apply(clip(3, 4))
    with pytest.raises(dataclasses.FrozenInstanceError):
        pattern.fill = 3


def test_arrays_need_no_torch():
    script = """
import sys
from torchdata_kit import CoarseFirstPattern
pattern = CoarseFirstPattern([0], 9)
pattern.revert(pattern.apply([[[1], [2]]], lengths=[1]), lengths=[1])
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_conversions_take_what_torch_and_numpy_refuse_of_each_other():
    assert to_numpy(torch.tensor([1.5], dtype=torch.bfloat16, requires_grad=True)).tolist() == [1.5]
    backwards, read_only = np.arange(2)[::-1], np.broadcast_to(1, 2)
    assert like(backwards, torch.empty(0)).tolist() == [1, 0]
    assert like(read_only, torch.empty(0)).add_(1).tolist() == [2, 2]
    assert read_only.tolist() == [1, 1]
    assert not is_tensor(like(backwards, [0]))
