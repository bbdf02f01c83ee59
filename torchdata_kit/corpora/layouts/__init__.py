"""One small reader for each way in which a corpus of audio ships. Each implements ``Part``."""
