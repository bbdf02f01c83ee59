"""NumPy arrays and torch tensors behind one face, without importing torch."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch


def is_tensor(x: object) -> TypeGuard["torch.Tensor"]:
    """Whether ``x`` is a torch tensor. None can exist before someone has imported torch."""
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_numpy(x: object) -> NDArray[Any]:
    """An array, a list, or a tensor on any device, as an array that may share its memory.

    Floats that NumPy lacks, such as bfloat16, are widened to float32.
    """
    if not is_tensor(x):
        return np.asarray(x)
    if x.is_floating_point() and x.element_size() < 4 and x.dtype != sys.modules["torch"].float16:
        x = x.float()
    return x.numpy(force=True)


def like(array: NDArray[Any], template: object) -> Any:
    """``array`` as a tensor on the template's device, or as it is if the template is no tensor."""
    if not is_tensor(template):
        return array
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()  # torch can share neither
    return sys.modules["torch"].from_numpy(array).to(template.device)
