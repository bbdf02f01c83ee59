"""Waveforms, for vocoders, codecs and autoencoders."""
