"""What packed rows and two axes give beyond the promises that all modes share."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

from tests.sampling.cases import (
    all_ranks,
    cases,
    epoch_of,
    flat,
    next_fit,
    speech_lengths,
    with_texts,
)
from tests.sampling.test_resuming import codec_dataset
from torchdata_kit import ConfigError, DDPIndexBatchSampler, ResumableLoader
from torchdata_kit.sampling import drafts

LENGTHS = speech_lengths(10_000)
ROWS = {"lengths": LENGTHS, "max_tokens": 16_384, "row_length": 4096}


@pytest.mark.parametrize("kind", [int, float])
def test_rows_are_almost_full_and_mix_lengths(kind):
    batches = list(DDPIndexBatchSampler(**{**ROWS, "lengths": LENGTHS.astype(kind)}))
    rows = flat(next_fit(LENGTHS[batch], 4096) for batch in batches)
    assert LENGTHS.sum() / (4096 * len(rows)) > 0.995
    assert np.median([max(row) / min(row) for row in rows]) > 3


def test_the_packed_batches_of_a_step_are_close_in_their_sums_of_squares():
    ranks = epoch_of(all_ranks(4, drop_last=True, **ROWS), 0)
    squares = np.array([[(LENGTHS[batch] ** 2).sum() for batch in rank] for rank in ranks])
    assert squares.std(axis=0).mean() < 0.1 * squares.std()


def test_with_rows_drop_last_leaves_out_less_than_one_step():
    batches = flat(epoch_of(all_ranks(4, drop_last=True, **ROWS), 0))
    assert {len(next_fit(LENGTHS[batch], 4096)) for batch in batches} == {4}
    assert 0 < LENGTHS.sum() - LENGTHS[flat(batches)].sum() < 4 * 16_384


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_two_axes_pad_less_than_their_sum_as_one_axis_does(order):
    lengths = with_texts(LENGTHS)[:, order]

    def padding(sampler):
        return (
            sum(len(batch) * lengths[batch].max(axis=0).sum() for batch in sampler) - lengths.sum()
        )

    both, summed = (DDPIndexBatchSampler(None, 16, lengths=n) for n in (lengths, lengths.sum(1)))
    assert padding(both) < 0.4 * padding(summed)


@given(cases().filter(lambda case: not case.fixed))
def test_an_epoch_in_which_no_draft_fits_keeps_the_promises(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafts, "ATTEMPTS", 0)
        samplers = case.samplers()
        ranks = epoch_of(samplers, 3)
    assert list(map(len, ranks)) == list(map(len, samplers))
    assert all(map(case.holds, flat(ranks)))
    whole = replace(case, ranks=1, drop_last=False)
    seen, expected = Counter(flat(flat(ranks))), Counter(flat(epoch_of(whole.samplers(), 3)[0]))
    assert seen <= expected if case.drop_last else seen >= expected


@pytest.mark.parametrize(("built", "planned"), [(512, 1024), (512, None), (None, 512)])
def test_the_loader_refuses_a_dataset_with_other_rows(built, planned):
    dataset = codec_dataset()
    sampler = DDPIndexBatchSampler(lengths=dataset.lengths, max_tokens=1024, row_length=planned)
    ResumableLoader(dataset, batch_sampler=sampler)
    dataset.row_length = planned
    ResumableLoader(dataset, batch_sampler=sampler)
    dataset.row_length = built
    with pytest.raises(ConfigError, match=f"row_length={built}, but .* row_length={planned}"):
        ResumableLoader(dataset, batch_sampler=sampler)
