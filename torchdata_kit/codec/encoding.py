"""Run an encoder in the tasks of a pack job.

A model's pass takes one thread. So each core can run a pass of its own, and the sums inside a pass
are added in one order, which keeps the codes the same on any executor.
"""

import contextlib
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torchdata_kit.audio import decoding
from torchdata_kit.audio.waves import Wave
from torchdata_kit.codec.encoders import Encoder, encode_clips
from torchdata_kit.codec.pretrained import PretrainedCodec
from torchdata_kit.corpora.parts import Place
from torchdata_kit.corpora.places import files_of, read_places
from torchdata_kit.errors import DataError
from torchdata_kit.jobs.receipts import Fingerprinted
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.pack.tasks import AudioArrays
from torchdata_kit.storage.location import Location
from torchdata_kit.tensors import Ints

_JOBS_REMEMBERED = 4
_in_this_process: dict[str, "SharedEncoder"] = {}
_registering = threading.Lock()


class SharedEncoder(Fingerprinted):
    """One job's encoder. In each process, all its tasks get one copy, which loads its model once.

    Only a ``PretrainedCodec`` is known to be safe in threads. Any other gets one call at a time.
    """

    def __init__(self, encoder: Encoder, job_id: str | None = None) -> None:
        self.fingerprint, self.sample_rate = encoder.fingerprint, int(encoder.sample_rate)
        self._encoder, self._job_id = encoder, job_id or uuid.uuid4().hex
        is_thread_safe = type(encoder) is PretrainedCodec
        self._lock = contextlib.nullcontext() if is_thread_safe else threading.Lock()

    def encode(self, waves: Sequence[Wave], names: Sequence[str]) -> list[Ints | DataError]:
        """See ``encode_clips``."""
        with self._lock, one_torch_thread():
            return encode_clips(self._encoder, waves, names)

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_encoder, (self._encoder, self._job_id)


def _shared_encoder(encoder: Encoder, job_id: str) -> SharedEncoder:
    with _registering:
        shared = _in_this_process.setdefault(job_id, SharedEncoder(encoder, job_id))
        if len(_in_this_process) > _JOBS_REMEMBERED:  # A cluster's worker outlives its jobs.
            del _in_this_process[next(iter(_in_this_process))]
        return shared


@dataclass(frozen=True)
class CodesLoader:
    """The ``CorpusLoader`` that decodes clips and encodes them."""

    encoder: SharedEncoder

    def load(self, clips: Sequence[Place]) -> list[Arrays | DataError]:
        rate = self.encoder.sample_rate
        decoded = read_places(clips, lambda clip, place: decoding.decode(clip, place, rate))
        good = {n: audio for n, audio in enumerate(decoded) if not isinstance(audio, DataError)}
        waves, names = [audio.wave for audio in good.values()], [str(clips[n]) for n in good]
        encoded = iter(self.encoder.encode(waves, names))
        return [a if isinstance(a, DataError) else _arrays(a, next(encoded)) for a in decoded]

    def files(self, clip: Place) -> Iterable[Location]:
        return files_of(clip)

    def name(self, clip: Place) -> str:
        return str(clip)

    def stored_bytes(self, sample: Sequence[Place]) -> int:
        return 0  # Its tasks are divided by seconds.


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """Let torch use only the calling thread inside the block."""
    import torch

    if (before := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if before > 1:
            torch.set_num_threads(before)


def _arrays(audio: decoding.Decoded, codes: Ints | DataError) -> Arrays | DataError:
    if isinstance(codes, DataError):
        return codes
    return AudioArrays({"codes": codes}, audio.seconds, audio.warnings)
