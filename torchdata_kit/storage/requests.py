"""One request to remote storage, retried through an outage; and many of them at once."""

import errno
import itertools
import logging
import math
import os
import random
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from torchdata_kit.errors import ConfigError
from torchdata_kit.storage.location import MAX_REQUESTS, Location

T = TypeVar("T")
R = TypeVar("R")

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_logger = logging.getLogger("torchdata_kit")
_jitter = random.SystemRandom()  # The global generator belongs to the user's seed.
_FINAL = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError)
_FINAL_STATUSES = {401: PermissionError, 403: PermissionError, 412: FileExistsError}
# What S3 blames on the client, although the network or a restart caused it.
_PASSING_CODES = "RequestTimeout|IncompleteBody|BadDigest|XAmzContentSHA256Mismatch|NoSuchUpload"
_MISTAKES = (ValueError, TypeError, LookupError, AttributeError, NotImplementedError)
_MISTAKE_NAMES = "Validation|Profile|Region|Config|BadZipFile"


class MissingBucketError(FileNotFoundError):
    """The URL is wrong as a whole, so this never counts as one absent file or an empty folder."""


def request(location: Location, action: Callable[[Any, str], R]) -> R:
    """Call ``action(filesystem, path)``, again and again while the server is unavailable.

    The errors that come out name the location, and are raised without their cause, whose text
    or traceback could hold a key. Only "no room" has an ``errno``.
    """
    deadline = math.inf
    for attempt in itertools.count():
        try:
            return action(*location.open_filesystem())
        except ImportError:
            raise
        except Exception as error:
            cause = location.without_secrets(str(error) or type(error).__name__).rstrip(".")
            failure = _final_error(error, location, cause)
        if failure is not None:
            raise failure
        # Counted from the first failure, since a large upload may take longer than all of it.
        deadline = min(deadline, time.monotonic() + _patience())
        if (left := deadline - time.monotonic()) <= 0:
            break
        level = logging.WARNING if attempt == 3 else logging.DEBUG
        _logger.log(level, "%s: %s. Trying again for %.0f s.", location, cause, left)
        time.sleep(min(0.1 * 2 ** min(attempt, 6) * _jitter.uniform(0.5, 1), left))
    raise ConnectionError(f"{location}: still failing after {_patience():g} s of trying: {cause}.")


def concurrently(action: Callable[[T], R], inputs: Sequence[T]) -> list[R]:
    """``[action(each) for each in inputs]``, with the requests in flight together."""
    if len(inputs) < 2:
        return [action(each) for each in inputs]
    with ThreadPoolExecutor(min(len(inputs), MAX_REQUESTS)) as threads:
        return list(threads.map(action, inputs))


def server_answer(error: BaseException | None) -> tuple[int, str]:
    """The HTTP status and S3 error code behind an error, or ``(0, "")``."""
    while error is not None:
        if isinstance(response := getattr(error, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, response.get("Error", {}).get("Code") or ""
        if isinstance(status := getattr(error, "status", None), int):
            return status, ""
        error = error.__cause__
    return 0, ""


def _patience() -> float:
    setting = os.environ.get("TORCHDATA_KIT_RETRY_SECONDS") or "60"
    if not re.fullmatch(r"[0-9]*\.?[0-9]+|inf", setting):
        raise ConfigError(f"TORCHDATA_KIT_RETRY_SECONDS must be a number, but is {setting!r}.")
    return float(setting)


def _final_error(error: Exception, location: Location, cause: str) -> Exception | None:
    """The error to raise if trying again cannot help."""
    status, code = server_answer(error)
    message = f"{location}: {cause}."
    if status == 507 or (isinstance(error, OSError) and error.errno in NO_ROOM):
        return OSError(errno.ENOSPC, f"No room to write {message}")
    if status in (408, 409, 429) or (status >= 500 and status != 501):
        return None
    if re.fullmatch(_PASSING_CODES, code):
        return None
    if code == "NoSuchBucket":
        return MissingBucketError(f"{location}: no such bucket. Check the URL and the endpoint.")
    if isinstance(error, FileNotFoundError) or code == "KeyTooLongError":
        return FileNotFoundError(f"{location}: no such file.")
    kind = _FINAL_STATUSES.get(status) or next((k for k in _FINAL if isinstance(error, k)), None)
    if kind is PermissionError or "Credentials" in type(error).__name__:
        return PermissionError(f"{message} Check your keys, or pass them in storage_options.")
    if kind is FileExistsError:
        return FileExistsError(f"{location} already exists.")
    if kind is not None:
        return kind(message)
    if (
        status >= 300
        or isinstance(error, _MISTAKES)
        or re.search(_MISTAKE_NAMES, type(error).__name__)
        or "CERTIFICATE_VERIFY_FAILED" in cause
    ):
        return ConfigError(f"{message} Check the URL and storage_options.")
    return None
