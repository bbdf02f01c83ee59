"""Look at data before training on it: ``check``, ``show`` and the demo."""
