"""How a pack holds waves: as the array ``wave``, at the ``sample_rate`` in its metadata."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.audio.waves import Wave, as_float
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.format import Header

_FULL_SCALE = 32_768


def has_waves(header: Header) -> bool:
    """Whether a pack has an array ``wave`` ``[N]``, of int16 or of floats."""
    field = header.fields.get("wave")
    return field is not None and field.ndim == 1 and field.dtype.startswith(("int16", "float"))


def check_has_waves(header: Header, where: object) -> None:
    """Refuse a pack of another kind."""
    if not has_waves(header):
        raise DataError(
            f"{where} is not a wave pack: it has the arrays {sorted(header.fields)}, but needs one "
            "named wave, of int16 or floats [N]. Pack the audio with pack_audio."
        )


def stored_rate(header: Header, given: int | None, where: object) -> int:
    """The rate of a pack's waves, which must be the given one if both are known."""
    stored = header.metadata.get("sample_rate", given)
    if stored is None:
        raise ConfigError(f"{where} was not made by pack_audio, so its sample_rate is unknown.")
    if type(stored) is not int or stored < 1:
        raise DataError(f"{where} has the sample_rate {stored!r:.50}, which is no rate in Hz.")
    if given not in (None, stored):
        raise ConfigError(
            f"{where} holds waves at {stored} Hz, but is opened at {given} Hz. Resample it once, "
            f"with pack_audio(pack, dest, sample_rate={given})."
        )
    return stored


def to_int16(wave: Wave) -> tuple[NDArray[np.int16], list[str]]:
    """The nearest 16-bit samples, and a warning if any had to be clipped to full scale."""
    samples = np.rint(wave * np.float32(_FULL_SCALE))
    warnings = []
    if count := np.count_nonzero(np.abs(samples) > _FULL_SCALE):
        peak = np.abs(wave).max()
        clipped = "1 sample was" if count == 1 else f"{count:,} samples were"
        warnings = [f"it peaks at {peak:.5g}, so {clipped} clipped to full scale."]
    return samples.clip(-_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16), warnings


def as_wave(stored: NDArray[Any]) -> Wave:
    """A stored wave as float32. A shard of quiet clips holds its int16 in fewer bytes."""
    return as_float(stored if stored.dtype.kind == "f" else stored.astype(np.int16, copy=False))
