"""The kernel that cuts waves into a batch."""

from torchdata_kit.batching.compiling import kernel
from torchdata_kit.batching.copying import Floats, copy_samples, fill
from torchdata_kit.tensors import Ints


@kernel
def pad_waves(items: Ints, starts: Ints, lengths: Ints, out: Floats) -> None:
    """Write ``item[start : start + length]`` of each item ``[N]`` into ``[B, W]``, then zeros."""
    for number in range(len(out)):
        item, start, length = items[number], starts[number], lengths[number]
        if start < 0 or not 0 < length <= min(out.shape[1], item[-1] - start):
            raise IndexError("A segment does not fit its item or its batch.")
        copy_samples(item, start, out[number, :length])
        fill(out[number, length:], 0.0)
