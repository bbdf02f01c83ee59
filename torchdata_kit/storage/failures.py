"""Tell from a back end's exception what went wrong, and whether trying again can help.

The back ends are optional, so none is imported. Their errors are known by the HTTP status that
they carry and by the names of their classes, as found in the error and in all of its causes.
"""

import errno
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchdata_kit.errors import ConfigError
from torchdata_kit.storage.location import Location

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_CHECK_KEYS = "Check your keys, or pass them in storage_options."
# 409 and 412 say that another writer came between two steps of ours.
_TEMPORARY_STATUSES = (408, 409, 412, 429)
# What S3 blames on the client, although the network or a restart caused it.
_TEMPORARY_CODES = "RequestTimeout|IncompleteBody|BadDigest|XAmzContentSHA256Mismatch|NoSuchUpload"
# The answer to a HEAD has no body, so for an expired token botocore has only the status as a code.
_EXPIRED_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "400")
_MISTAKES = (ValueError, TypeError, LookupError, AttributeError, NotImplementedError)
_MISTAKE_NAMES = "Validation|Profile|Region|Config|BadZipFile|OfflineMode"
_NO_CREDENTIALS = {"NoCredentialsError", "CredentialRetrievalError", "MetadataRetrievalError"}
_LOGIN_FAILURES = {
    *("PartialCredentialsError", "SSOError", "TokenRetrievalError", "LoginError"),  # botocore
    *("DefaultCredentialsError", "RefreshError"),  # google-auth
    "ClientAuthenticationError",  # azure-core
    *("GatedRepoError", "LocalTokenNotFoundError"),  # huggingface_hub
}
_NETWORK_FAILURES = {
    *("ConnectionError", "TimeoutError"),
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    "TransportError",  # google-auth and httpx
}


class MissingBucketError(FileNotFoundError):
    """The URL is wrong as a whole, so this never counts as one absent file or an empty folder."""


class AccessDeniedError(PermissionError):
    """The server has no quarrel with the login, but refuses it this request.

    To a login that may not list a folder, object stores also say this of a file that is not there.
    """


class Answer(NamedTuple):
    """What a server said: the HTTP status, and S3's or Azure's name for the error."""

    status: int = 0
    code: str = ""


def server_answer(error: BaseException) -> Answer:
    """The answer behind an error. Its status is 0 if no server answered."""
    for each in _with_causes(error):
        response = getattr(each, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return Answer(status, response.get("Error", {}).get("Code") or "")
        if type(each) is OSError and str(each).startswith("Forbidden"):  # gcsfs drops the status.
            return Answer(403)
        if type(each).__name__ == "HttpError":  # gcsfs. Other errors' codes are no server's.
            return Answer(int(getattr(each, "code", None) or 0))
        # In turn: aiohttp, Azure and the Hub.
        for owner, name in ((each, "status"), (each, "status_code"), (response, "status_code")):
            if isinstance(status := getattr(owner, name, None), int):
                code = getattr(each, "error_code", None) or ""
                return Answer(status, getattr(code, "value", code))
    return Answer()


def token_has_expired(error: BaseException) -> bool:
    """Whether S3 refused a temporary key, which may since have been renewed."""
    return server_answer(error).code in _EXPIRED_CODES


def found_no_credentials(error: BaseException) -> bool:
    """Whether botocore got no credentials: there are none, or their server failed this once."""
    return not _NO_CREDENTIALS.isdisjoint(_class_names(error))


def describe(error: BaseException, location: Location) -> str:
    """The error's text, without any secret of the location."""
    if isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        error = error.__cause__  # fsspec's web client reports every failure as a missing file.
    return location.without_secrets(str(error) or type(error).__name__).rstrip(".")


def final_error(error: Exception, location: Location) -> Exception | None:
    """The error to raise if trying again cannot help, or ``None`` if it may."""
    status, code = server_answer(error)
    names = _class_names(error)
    message = f"{location}: {describe(error, location)}."
    if status == 507 or (isinstance(error, OSError) and error.errno in NO_ROOM):
        return OSError(errno.ENOSPC, f"No room to write {message}")
    if code in ("PreconditionFailed", "BlobAlreadyExists"):
        return FileExistsError(f"{location} already exists.")
    if status in _TEMPORARY_STATUSES or (status >= 500 and status != 501):
        return None
    if re.fullmatch(_TEMPORARY_CODES, code) or getattr(error, "retryable", False):
        return None
    if "CERTIFICATE_VERIFY_FAILED" in message or re.search(_MISTAKE_NAMES, type(error).__name__):
        return ConfigError(f"{message} Check the URL and storage_options.")
    if not status and not _NETWORK_FAILURES.isdisjoint(names):
        return None

    if code in _EXPIRED_CODES:
        return PermissionError(f"{message} The session token may have expired. {_CHECK_KEYS}")
    if not (_LOGIN_FAILURES | _NO_CREDENTIALS).isdisjoint(names):
        return PermissionError(f"{message} {_CHECK_KEYS}")
    if code in ("NoSuchBucket", "ContainerNotFound") or "BucketNotFoundError" in names:
        return MissingBucketError(f"{location}: no such bucket. Check the URL and the endpoint.")
    if names & {"RepositoryNotFoundError", "RevisionNotFoundError"}:
        return MissingBucketError(
            f"{location}: no such repository or revision, or it is private. Check the URL and "
            "your token."
        )
    if status == 403 and code in ("AccessDenied", "403", ""):
        return AccessDeniedError(
            f"{message} {_CHECK_KEYS} Check the URL too: a login that may not list files gets "
            "this answer for a missing one."
        )
    if status in (401, 403) or isinstance(error, PermissionError):
        return PermissionError(f"{message} {_CHECK_KEYS}")

    if status == 404 or isinstance(error, FileNotFoundError) or code == "KeyTooLongError":
        return FileNotFoundError(f"{location}: no such file.")
    if isinstance(error, FileExistsError):
        return FileExistsError(f"{location} already exists.")
    if isinstance(error, IsADirectoryError):
        return IsADirectoryError(message)
    if status >= 300 or isinstance(error, _MISTAKES):
        return ConfigError(f"{message} Check the URL and storage_options.")
    return None


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for each in _with_causes(error) for kind in type(each).__mro__}
