import pytest

from tests.lm.oracle import SPEECH, make_records
from torchdata_kit import CodecLMDataset, ConfigError, DDPIndexBatchSampler, ResumableLoader

RECORDS = make_records(60)


def shorten(record, rng):
    return record | {"codes": record["codes"][:, : rng.integers(1, 11)]}


def sampler_for(dataset, row_length):
    return DDPIndexBatchSampler(lengths=dataset.lengths, max_tokens=120, row_length=row_length)


@pytest.mark.parametrize("transform", [None, shorten])
def test_an_epoch_has_every_item_once_in_batches_that_keep_the_budget(transform):
    options = {"row_length": 40, "columns": ["id"], "transform": transform}
    dataset = CodecLMDataset(RECORDS, template=SPEECH, **options)
    batches = list(ResumableLoader(dataset, batch_sampler=sampler_for(dataset, 40)))
    assert max(batch["input_ids"].shape for batch in batches) == (3, 40)
    assert sorted(id for batch in batches for id in batch["id"]) == sorted(dataset.ids)


@pytest.mark.parametrize(("ours", "samplers"), [(40, 60), (40, None), (None, 40)])
def test_a_sampler_that_plans_other_rows_is_refused(ours, samplers):
    dataset = CodecLMDataset(RECORDS, template=SPEECH, row_length=ours)
    with pytest.raises(ConfigError, match="row_length"):
        ResumableLoader(dataset, batch_sampler=sampler_for(dataset, samplers))
