"""Where a clip is, and how it is decoded, mixed and resampled."""
