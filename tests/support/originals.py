"""The original scripts, as the baseline for results and speed. They are not in this repository."""

import importlib.util
from pathlib import Path


def load_originals(folder):
    """Import ``folder/originals.py``, whose ``load(name)`` imports one of the scripts."""
    spec = importlib.util.spec_from_file_location("originals", Path(folder) / "originals.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
