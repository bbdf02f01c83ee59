"""Templates that lay text and codec tokens out as one sequence, for a causal language model."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
