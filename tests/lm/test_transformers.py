import pytest
import torch

from tests.codec.data import batch_of, plain
from tests.lm.oracle import PAD, SPEECH, make_records
from torchdata_kit import CodecLMDataset

transformers = pytest.importorskip("transformers")

RECORDS = make_records(6)


def tiny_model(family, attention):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=140,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=8,
        initializer_range=0.3,
        pad_token_id=PAD,
        bos_token_id=90,
        eos_token_id=92,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval()


def loss_and_gradients(model, batches):
    """The mean over all the labels of these batches."""
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    losses = [model(**batch).loss * n for batch, n in zip(batches, counts, strict=True)]
    loss = sum(losses) / sum(counts)
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


def one_by_one(dataset):
    return [{key: item[key][None] for key in ("input_ids", "labels")} for item in dataset]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("family", "row_length"), [("llama", 48), ("qwen3", 48), ("llama", None)])
def test_a_batch_gives_the_loss_and_gradients_of_its_items(family, row_length, attention):
    dataset = CodecLMDataset(RECORDS, template=SPEECH, row_length=row_length)
    model, batch = tiny_model(family, attention), batch_of(dataset)
    assert len(batch["labels"]) > 1
    expected = loss_and_gradients(model, one_by_one(dataset))
    torch.testing.assert_close(loss_and_gradients(model, [batch]), expected)


def test_without_its_position_ids_a_packed_batch_would_not_pass_that_comparison():
    dataset = CodecLMDataset(RECORDS, template=SPEECH, row_length=48)
    model, batch = tiny_model("llama", "sdpa"), batch_of(dataset)
    joined = loss_and_gradients(model, [{key: batch[key] for key in ("input_ids", "labels")}])
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(joined, loss_and_gradients(model, one_by_one(dataset)))


def test_a_full_row_is_what_the_flattening_collator_gives():
    width = int(CodecLMDataset(RECORDS, template=SPEECH).lengths.sum())
    dataset = CodecLMDataset(RECORDS, template=SPEECH, row_length=width)
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch, expected = batch_of(dataset), flatten(plain(list(dataset)))
    assert batch.pop("use_cache") is False
    assert plain(batch) == plain(expected)
    for key, value in expected.items():
        assert getattr(batch[key], "dtype", type(batch[key])) == getattr(value, "dtype", int)
