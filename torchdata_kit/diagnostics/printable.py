"""Text from data files, made safe for a terminal."""

import re

# Controls except the newline, the marks that reorder text, and undecodable bytes of file names.
_UNSAFE = re.compile("[\x00-\t\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with its control characters spelled out, as in ``\\x1b``."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
