"""The real Mimi and a real tokenizer, which are downloaded. Run with TORCHDATA_KIT_MIMI=1."""

import os

import numpy as np
import pytest
import transformers

from tests.codec.models import own_pass
from torchdata_kit.codec.pretrained import PretrainedCodec
from torchdata_kit.codec.tokenizing import Tokenizer

pytestmark = [
    pytest.mark.mimi,
    pytest.mark.skipif(os.environ.get("TORCHDATA_KIT_MIMI") != "1", reason="downloads 370 MB"),
]


def hum(pitch, samples):
    phases = 2 * np.pi * pitch * np.arange(samples) / 24000
    return sum(0.1 / n * np.sin(n * phases) for n in range(1, 9)).astype(np.float32)


def test_codes_are_mimis_own_and_decode_to_its_wave():
    codec = PretrainedCodec("kyutai/mimi", n_codebooks=8, device="cpu")
    assert (codec.sample_rate, codec.frame_rate, codec.vocab_size) == (24000, 12.5, 2048)
    assert codec.fingerprint == "mimi 0f50fcc29d030491 x8"
    model = transformers.MimiModel.from_pretrained("kyutai/mimi")
    waves = [hum(120, 20000), hum(210, 31000)]
    for wave, codes in zip(waves, codec.encode_batch(waves, 24000), strict=True):
        own_codes, own_wave = own_pass(model, wave, num_quantizers=8)
        np.testing.assert_array_equal(codes, own_codes)
        np.testing.assert_allclose(codec.decode(codes)[: len(wave)], own_wave, atol=1e-5)


def test_a_hub_tokenizer_gives_its_own_ids():
    tokenizer = Tokenizer("distilbert/distilgpt2")
    assert tokenizer.ids("Hello world", "a").tolist() == [15496, 995]
    assert tokenizer.metadata["text_vocab_size"] == 50257
    assert tokenizer.metadata["tokenizer_name"] == "distilbert/distilgpt2"
