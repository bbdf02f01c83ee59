"""Reports and messages, made safe for a terminal."""

import contextlib
import dataclasses
import json
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

from torchdata_kit.diagnostics.printable import printable


def emit(text: str, stream: TextIO) -> None:
    """Print, whatever the stream's encoding, and also if its reader has left, as ``head`` does."""
    encoding = stream.encoding or "utf-8"
    safe = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(safe, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes again at exit.


def as_json(report: object) -> str:
    """A report's fields, less those that its ``repr`` leaves out too."""
    return json.dumps(_plain(report), indent=2, default=str)


@contextlib.contextmanager
def warnings_on_stderr() -> Iterator[None]:
    """Print what is logged or warned of, without the line of source code that Python would add."""
    logger, handler = logging.getLogger("torchdata_kit"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _emit_warning(message)
            yield
    finally:
        logger.removeHandler(handler)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _emit_warning(record.getMessage())


def _emit_warning(message: object) -> None:
    emit(f"torchdata-kit: warning: {message}", sys.stderr)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        shown = (field.name for field in dataclasses.fields(value) if field.repr)
        return {name: _plain(getattr(value, name)) for name in shown}
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
