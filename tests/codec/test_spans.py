import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests import reference
from tests.codec import oracle
from tests.codec.data import configs
from torchdata_kit import CodecConfig
from torchdata_kit.batching.keys import item_keys
from torchdata_kit.codec.masking import Masker
from torchdata_kit.codec.span_kernels import most_spans


def draw(config, frames, seed=0):
    masker, keys = Masker.of(config), item_keys(seed, np.arange(len(frames)))
    spans, counts = masker.draw(np.array(frames), keys)
    return [list(map(tuple, own[:n].tolist())) for own, n in zip(spans, counts, strict=True)]


def features(draws):
    return {
        "count": [len(spans) for spans in draws],
        "first start": [spans[0][0] for spans in draws],
        "last start": [spans[-1][0] for spans in draws],
        "first length": [spans[0][1] - spans[0][0] for spans in draws],
        "last length": [spans[-1][1] - spans[-1][0] for spans in draws],
        "last end": [spans[-1][1] for spans in draws],
        "masked": [sum(end - start for start, end in spans) for spans in draws],
    }


def assert_alike(ours, theirs):
    for name, values in features(ours).items():
        assert stats.ks_2samp(values, features(theirs)[name], method="asymp").pvalue > 1e-3, name


@given(configs(), st.integers(0, 99))
def test_spans_keep_every_promise_on_clips_of_any_length(config, seed):
    lengths = [*range(40), 50, 77, 200, 1000] * 3
    most = most_spans(Masker.of(config).rule, np.array(lengths))
    for frames, spans, limit in zip(lengths, draw(config, lengths, seed), most, strict=True):
        assert len(spans) <= limit <= config.max_n_spans
        assert bool(spans) == bool(limit)
        earliest = 0
        for start, end in spans:
            cap = min(config.mask_len_max, config.max_mask_portion * frames / len(spans))
            assert earliest <= start <= end <= frames
            assert config.mask_len_min <= end - start <= cap
            earliest = end + config.min_gap


def test_the_most_spans_that_a_clip_is_said_to_get_does_occur():
    config = CodecConfig(max_n_spans=3, min_gap=2, mask_len_min=2)
    for frames in range(1, 16):
        most = most_spans(Masker.of(config).rule, np.array([frames]))[0]
        assert max(map(len, draw(config, [frames] * 3000))) == most


def test_a_clip_too_short_for_a_span_gets_none():
    assert draw(CodecConfig(mask_len_min=10), [3, 10, 11]) == [[], [], []]


def test_without_a_gap_spans_can_touch():
    draws = draw(CodecConfig(min_gap=0), [12] * 300)
    assert min(spans[1][0] - spans[0][1] for spans in draws if len(spans) > 1) == 0


@pytest.mark.parametrize(
    ("frames", "settings"),
    [
        (400, {}),
        (8, {"min_gap": 0, "max_n_spans": 5, "tts_enhanced": False}),
        (50, {"mask_len_min": 10, "mask_len_max": 14}),
        (200, {"mask_sample_dist": "poisson1.5", "max_n_spans": 4, "max_mask_portion": 0.3}),
    ],
)
def test_spans_are_distributed_as_a_plain_loop_draws_them(frames, settings):
    config, rng = CodecConfig(**settings), np.random.default_rng(0)
    theirs = [oracle.draw_spans(frames, config, rng) for _ in range(6000)]
    assert_alike(draw(config, [frames] * 6000), theirs)


@pytest.mark.parametrize("settings", [{}, {"mask_sample_dist": "poisson1", "tts_enhanced": 0}])
def test_spans_are_distributed_as_the_originals_are(settings):
    import torch

    originals = reference.originals()
    original = object.__new__(originals.load("codec_dataset").dataset)
    original.args = originals.codec_args("", "", **settings)
    random.seed(0)
    torch.manual_seed(0)
    theirs = [original.prepare_mask_intervals(400)[0] for _ in range(6000)]
    assert_alike(draw(CodecConfig(**settings), [400] * 6000), theirs)
