"""``pack codec``, whose options name a model where the function takes an encoder."""

from typing import Any

from torchdata_kit.codec.packing import pack_codec
from torchdata_kit.codec.pretrained import PretrainedCodec
from torchdata_kit.errors import ConfigError
from torchdata_kit.pack.report import PackReport

_MODEL_OPTIONS = ("n_codebooks", "device", "batch_size")


def pack_codec_by_name(encoder: str | None = None, **options: Any) -> PackReport:
    """``pack_codec``, with a ``PretrainedCodec`` made of ``encoder`` and the model's options."""
    settings = {name: options.pop(name) for name in _MODEL_OPTIONS if name in options}
    if encoder is not None:
        return pack_codec(**options, encoder=PretrainedCodec(encoder, **settings))
    if settings:
        raise ConfigError(f"--{next(iter(settings)).replace('_', '-')} needs --encoder.")
    return pack_codec(**options)
