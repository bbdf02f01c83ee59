"""Remember which S3 logins have found their credentials, in this process or in a parent.

A new worker asks the machine's credential server afresh. If that fails, botocore says that there
are no credentials, just as it does where none were ever set up. Only the first is worth a retry.
"""

import os
import zlib

# In the environment, because that reaches spawned workers as well as forked ones.
_WORKING_LOGINS = "_TORCHDATA_KIT_WORKING_LOGINS"


def settings(options: object) -> str:
    """All that chooses a login: the ``storage_options``, and the ``AWS_*`` variables."""
    variables = [(name, os.environ.get(name)) for name in os.environ if name.startswith("AWS_")]
    return repr((options, sorted(variables)))


def has_worked(login: str) -> bool:
    """Whether a request has been signed under these ``settings``."""
    return _tag(login) in os.environ.get(_WORKING_LOGINS, "")


def note_that_it_works(login: str) -> None:
    """Record that a request has been signed under these ``settings``."""
    if not has_worked(login):
        os.environ[_WORKING_LOGINS] = os.environ.get(_WORKING_LOGINS, "") + _tag(login)


def _tag(login: str) -> str:
    """Too short to give away a key."""
    return f"{zlib.crc32(login.encode()):08x},"
