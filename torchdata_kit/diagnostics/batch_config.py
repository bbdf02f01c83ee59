"""Work out the token ids of a codec batch that comes without its config."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.codec.config import CodecConfig
from torchdata_kit.errors import ConfigError


def with_fitted_config(
    y: NDArray[Any], lengths: NDArray[Any] | None
) -> tuple[NDArray[Any], CodecConfig]:
    """Sequences ``[B, K, S]`` as they can be drawn, and the config that they seem to have.

    A delayed sequence opens with ``sos`` or with fill, which every row of every item then has. So
    a batch is taken for plain codes if some row lacks its first token, and ``lengths`` says where
    the padding is. Otherwise the first token is taken for ``sos``, from which the other default ids
    follow. Drawing checks every token against that guess, and so refuses a wrong one.
    """
    opening = int(y[0, 0, 0])
    if lengths is not None and not (y == opening).any(2).all():
        return as_plain_codes(y, lengths)
    default = CodecConfig(n_codebooks=y.shape[1])
    shift = opening - default.sos
    n_masks = min(int(y.max()) - shift - default.mts + 1, y.shape[2])
    with contextlib.suppress(ConfigError):
        return y, CodecConfig(
            n_codebooks=default.n_codebooks,
            audio_vocab_size=default.audio_vocab_size + shift,
            max_n_spans=max(n_masks, default.max_n_spans),
        )
    return y, default


def as_plain_codes(codes: NDArray[Any], lengths: NDArray[Any]) -> tuple[NDArray[Any], CodecConfig]:
    """Codes ``[B, K, T]`` with the padding of a raw config that takes them, and that config."""
    size = max(int(codes.max()), 0) + 1
    config = CodecConfig(n_codebooks=codes.shape[1], audio_vocab_size=size, layout="raw")
    is_real = np.arange(codes.shape[2]) < lengths[:, None, None]
    return np.where(is_real, codes.astype(np.int64), config.audio_pad_token), config
