"""One request to remote storage, retried through an outage; and many of them at once."""

import errno
import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from torchdata_kit.errors import ConfigError
from torchdata_kit.storage.location import MAX_REQUESTS, Location

T = TypeVar("T")
R = TypeVar("R")

_logger = logging.getLogger("torchdata_kit")
_FINAL = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError)
_FINAL_CODES = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def request(location: Location, action: Callable[[Any, str], R]) -> R:
    """Call ``action(filesystem, path)``, again and again while the server is unavailable.

    The errors that come out name the location, and are raised without their cause, whose text
    or traceback could hold a key.
    """
    patience = float(os.environ.get("TORCHDATA_KIT_RETRY_SECONDS", 60))
    deadline, pause = time.monotonic() + patience, 0.1
    while True:
        try:
            return action(*location.open_filesystem())
        except ImportError:
            raise
        except Exception as error:
            cause = location.without_secrets(str(error) or type(error).__name__)
            failure = _final_error(error, f"{location}: {cause}")
        if failure is None and time.monotonic() + pause > deadline:
            failure = ConnectionError(f"{location}: no answer in {patience:g} s of trying: {cause}")
        if failure is not None:
            raise failure
        _logger.warning("%s: %s. Trying again.", location, cause)
        time.sleep(pause)
        pause = min(2 * pause, 5)


def concurrently(action: Callable[[T], R], inputs: Sequence[T]) -> list[R]:
    """``[action(each) for each in inputs]``, with the requests in flight together."""
    if len(inputs) < 2:
        return [action(each) for each in inputs]
    with ThreadPoolExecutor(min(len(inputs), MAX_REQUESTS)) as threads:
        return list(threads.map(action, inputs))


def _final_error(error: Exception, message: str) -> Exception | None:
    """The error to raise if trying again cannot help."""
    for kind in _FINAL:
        if isinstance(error, kind):
            return kind(message)
    if isinstance(error, OSError) and error.errno in _FINAL_CODES:
        return OSError(error.errno, message)
    if "Credentials" in type(error).__name__:
        return PermissionError(f"{message}. Set your keys, or pass storage_options.")
    if isinstance(error, (ValueError, TypeError, NotImplementedError)) or (
        type(error).__name__ == "ParamValidationError"
    ):
        return ConfigError(f"{message}. Check the URL and storage_options.")
    return None
